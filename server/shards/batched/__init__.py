"""Shards that are one natively batched simulator."""

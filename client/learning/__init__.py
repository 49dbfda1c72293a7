"""Helpers for learners, built on a batch's public members."""

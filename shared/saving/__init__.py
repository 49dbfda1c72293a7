"""Saved states and checkpoints: their formats, and the requests that carry them."""

"""The hot path's shared memory."""

"""A shard's part of shared memory. The coordinator reads it too."""

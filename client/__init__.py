"""What runs in the learner: the pool, its batches and the adapters."""

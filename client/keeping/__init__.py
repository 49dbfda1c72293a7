"""What lets batches and rollouts keep their values while the pool reuses its shared memory."""

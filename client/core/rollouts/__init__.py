"""What carries out a rollout. ``actor`` and ``copies`` run in the workers."""

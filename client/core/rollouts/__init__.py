"""What carries out a rollout. ``actor`` runs in the workers, and ``policies`` on both sides."""

"""What a pool stands on. Adapters and tools may use it too."""

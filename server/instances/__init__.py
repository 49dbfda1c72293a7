"""One live env: building it, calling it and restoring it."""

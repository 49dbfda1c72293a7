"""Records of faults. Nothing here handles a process."""

"""What runs in the coordinator. It builds and steps no env."""

"""What runs in the template and the workers."""

"""What an env's values look like: spaces, masks and actions."""

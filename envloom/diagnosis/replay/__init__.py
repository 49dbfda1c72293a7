"""Making a reported fault happen again."""

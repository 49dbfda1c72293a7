"""Finding out what went wrong with an env: replay, shrinking, emitted tests and checks."""

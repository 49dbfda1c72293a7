"""The forms in which the state of an env travels between processes and into files."""

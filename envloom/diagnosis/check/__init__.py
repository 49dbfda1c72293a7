"""``envloom check``: whether an env is deterministic and replayable."""

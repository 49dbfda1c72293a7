"""What the learner and the server of an async pool share."""

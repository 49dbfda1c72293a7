"""How envs go on after their worker has died, without harm to anything outside."""

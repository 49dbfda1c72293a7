"""Taking the states of a shard's envs, and checking them, for all shard kinds alike."""

"""The async pool: envs that an event loop drives one by one, each in a process of its own."""

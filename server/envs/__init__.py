"""Envs that ship with envloom, for demos, benchmarks and stress runs."""

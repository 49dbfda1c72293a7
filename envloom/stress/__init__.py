"""``envloom stress``: a pool under seeded faults, with each row checked against a reference.

``trial`` runs the pool, ``saboteur`` signals its workers, ``checker`` judges rows and panics, and
``leaks`` looks for what is left behind.
"""

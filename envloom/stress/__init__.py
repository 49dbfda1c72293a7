"""``envloom stress``: a pool under seeded faults, with each row checked against a reference.

``run`` runs the pool, ``signaller`` signals its workers, ``oracle`` judges rows and panics, and
``leaks`` looks for what is left behind.
"""

"""``envloom stress``: pools under seeded faults, with each row checked against a reference.

``setups`` chooses the pools, ``run`` runs them with a ``player``, and ``signaller`` signals their
processes. ``oracle`` judges rows against the twins and panics against the ``ledger``, and ``leaks``
looks for what is left behind. The ``outside_`` modules have the envs that hold files and the like,
the view of those from outside, and their own player.
"""

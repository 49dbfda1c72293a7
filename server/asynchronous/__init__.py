"""The server of an async pool, in which each env is a worker by itself.

    learner ── Spawn, End, Panics ──► coordinator ── Spawn ──► template
       │ ▲ ◄─────── Ended ───────────────┘ │ ▲ ◄──── Died ──────┘ │ forks
       │ │                                 │ reads markers        ▼
       └─┴──── a request, its reply ───────┴───────────────────► worker ── forks ──► branch

A branch is forked as its source's sibling, so the template is the parent of every worker.
"""

"""The harness behind ``envloom bench``.

A machine's speed drifts, so rates from separate runs cannot be compared. Every figure here is a
ratio to a reference that is alive at the same time, and is timed just before or after::

    workloads -> contestants -> a driver process each -> timing -> results, plot
"""

"""These handlers know the libraries that keep an env's state outside Python.

Emitted tests carry a copy of ``ale`` and ``mujoco``, so those two import nothing of envloom.
"""

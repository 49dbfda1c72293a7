"""A sample's mean, and how far to trust it."""

import math

import numpy as np

_CONFIDENCE = 0.95


def mean_and_margin(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the first axis. The margin is half of Student's 95% interval for the mean."""
    count, shape = len(values), values.shape[1:]
    if not count:
        return np.full(shape, np.nan), np.full(shape, np.nan)
    if count == 1:
        return values[0].copy(), np.full(shape, np.inf)
    error = values.std(axis=0, ddof=1) / math.sqrt(count)
    return values.mean(axis=0), _critical_t(count - 1) * error


def _critical_t(degrees: int) -> float:
    """With t = sqrt(degrees) * tan(angle), the density is cos(angle) ** (degrees - 1).

    Summing that gives six digits, and spares every user a dependency on SciPy.
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))

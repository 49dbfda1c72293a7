"""A sample's mean, and how far to trust it."""

import math
from collections.abc import Callable

import numpy as np

_CONFIDENCE = 0.95
_CRITICAL_Z = 1.959963984540054
Interval = tuple[np.ndarray, np.ndarray]


def students(values: np.ndarray) -> Interval:
    """Student's 95% interval for the mean along the first axis."""
    count, mean = len(values), values.mean(axis=0)
    if count == 1:
        return mean - np.inf, mean + np.inf
    margin = _critical_t(count - 1) * values.std(axis=0, ddof=1) / math.sqrt(count)
    return mean - margin, mean + margin


def wilsons(values: np.ndarray) -> Interval:
    """Wilson's 95% interval for the share of booleans that are true."""
    share, weight = values.mean(axis=0), _CRITICAL_Z**2 / len(values)
    middle = (share + weight / 2) / (1 + weight)
    margin = np.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return np.clip(middle - margin, 0, share), np.clip(middle + margin, share, 1)


def interval_of(
    values: np.ndarray, faulted: np.ndarray, of_numbers: Callable[[np.ndarray], Interval] = students
) -> Interval:
    """The 95% interval for the mean of a value of each episode, of which some faulted.

    Those might have come to any value that was seen, or of booleans to either. So the interval
    covers that of the values as they are, and those with the lowest and the highest in their place.
    """
    if values.dtype == bool:
        method, ends = wilsons, (False, True)
    elif faulted.all():
        return np.full(values.shape[1:], -np.inf), np.full(values.shape[1:], np.inf)
    else:
        method, ends = of_numbers, (values.min(axis=0), values.max(axis=0))  # type: ignore[assignment]
    marked = faulted.reshape(-1, *[1] * (values.ndim - 1))
    cases = [values, *(np.where(marked, end, values) for end in ends if faulted.any())]
    lows, highs = zip(*map(method, cases), strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def _critical_t(degrees: int) -> float:
    """With t = sqrt(degrees) * tan(angle), the density is cos(angle) ** (degrees - 1).

    Summing that gives six digits, and spares every user a dependency on SciPy.
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))

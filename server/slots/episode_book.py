"""What each env's ended episodes came to, for ``stats``. ``count_episodes`` writes the rows.

Every env keeps as many of its latest. The pool's latest would favour envs with short episodes.
"""

from collections.abc import Sequence

import numpy as np

from envloom.shared.protocol.stats import EpisodeSums

_COUNT, _RETURN, _LENGTH, _RECENT = 0, 2, 3, 4


def sums_by_task(book: np.ndarray, tasks: Sequence[str]) -> dict[str, EpisodeSums]:
    """``tasks`` has one entry for all envs, or one for each."""
    recent = book[:, _RECENT:].reshape(len(book), -1, 2)
    counts = book[:, _COUNT]
    each = np.column_stack(
        [
            *(np.ones(len(book)), counts, book[:, _RETURN], book[:, _LENGTH]),
            *(np.minimum(counts, recent.shape[1]), recent.sum(axis=1)),
        ]
    )
    numbers = {task: k for k, task in enumerate(dict.fromkeys(tasks))}
    sums = np.zeros((len(numbers), each.shape[1]))
    np.add.at(sums, np.broadcast_to([numbers[task] for task in tasks], len(book)), each)
    return {task: EpisodeSums(*row) for task, row in zip(numbers, sums.tolist(), strict=True)}

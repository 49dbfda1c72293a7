"""The book says what each env's episodes came to, for ``stats``. ``count_episodes`` writes it.

Every env keeps as many of its latest. The pool's latest would favour envs with short episodes.
"""

from collections.abc import Sequence

import numpy as np

from envloom.shared.memory.layout import RECENT_EPISODES
from envloom.shared.protocol.stats import EpisodeSums

_COUNT, _RETURN, _LENGTH, _RECENT = 0, 2, 3, 4


def sums_by_task(
    book: np.ndarray, tasks: Sequence[str], since: np.ndarray
) -> dict[str, EpisodeSums]:
    """Sums the book up by task, of which there is one, or one for each env.

    ``since`` is the book less an earlier copy.
    """
    ring = book[:, _RECENT:].reshape(len(book), -1, 2)
    latest = np.minimum(since[:, _COUNT], min(ring.shape[1], -(-RECENT_EPISODES // len(book))))
    ages = (book[:, _COUNT, None] - 1 - np.arange(ring.shape[1])) % ring.shape[1]
    recent = ring.sum(axis=1, where=(ages < latest[:, None])[..., None])
    sums_since = since[:, [_COUNT, _RETURN, _LENGTH]]
    each = np.column_stack([np.ones(len(book)), sums_since, latest, recent])
    numbers = {task: k for k, task in enumerate(dict.fromkeys(tasks))}
    sums = np.zeros((len(numbers), each.shape[1]))
    np.add.at(sums, np.broadcast_to([numbers[task] for task in tasks], len(book)), each)
    return {task: EpisodeSums(*row) for task, row in zip(numbers, sums.tolist(), strict=True)}

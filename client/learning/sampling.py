"""Drawing a legal action for every row at once."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envloom.client.batch import Batch, frame_of
from envloom.shared.checks import Integer
from envloom.shared.spaces.leaves import array_leaves, assemble, leaves_of
from envloom.shared.spaces.masks import MaskShape


def sample_legal(
    masks: Any,
    space: spaces.Space | None = None,
    *,
    logits: Any = None,
    rng: np.random.Generator | Integer | None = None,
) -> Any:
    """Draw one legal action per row, uniformly or from a policy's logits.

    Each branch of a ``MultiDiscrete`` or hybrid space is drawn by itself. One with no legal
    action, as in an ended game or a dead agent's row, gets its first action and log-probability
    0. Parts that have no mask, such as a ``Box``, are drawn as ``Space.sample`` draws them, and
    are left out of the logits and log-probabilities.

    Args:
        masks: A bool array ``[n, actions]``, or a ``Batch`` in any mask format. A batch without
            masks allows every action.
        space: One row's action space. The default is the batch's, or else ``Discrete(actions)``.
        logits: Unnormalised log-probabilities ``[n, actions]``, laid out like the masks. Those
            of illegal actions are ignored.
        rng: A NumPy generator, or a seed for a new one.

    Returns:
        The actions, as ``Pool.step`` takes them. With ``logits``, ``(actions, log_probs)``,
        where ``log_probs`` is float32 ``[n]``, summed over the branches.

    >>> sample_legal([[False, True, False], [False, False, True]])
    array([1, 2])
    """
    legal, space, shape = _masks_and_space(masks, space)
    leaves = array_leaves(space)
    if logits is not None:
        logits = _checked_logits(logits, legal)
    rng = np.random.default_rng(rng)
    rows = len(legal)

    choices = np.empty((rows, len(shape.sizes)), np.int64)
    log_probs = np.zeros(rows)
    for branch, (offset, size) in enumerate(zip(shape.offsets, shape.sizes, strict=True)):
        span = np.s_[:, offset : offset + size]
        if logits is None:
            choices[:, branch] = _draw_uniform(legal[span], rng)
        else:
            choices[:, branch], log_prob = _draw_weighted(legal[span], logits[span], rng)
            log_probs += log_prob
    choices += np.array(shape.starts, np.int64)

    columns = []
    for leaf in leaves:
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            own, choices = np.hsplit(choices, [math.prod(leaf.shape)])
            columns.append(own.reshape(rows, *leaf.shape).astype(leaf.dtype))
        else:
            batched = batch_space(leaf.space, max(rows, 1))
            batched.seed(int(rng.integers(2**63)))
            columns.append(batched.sample()[:rows])
    actions = assemble(space, columns)
    return actions if logits is None else (actions, log_probs.astype(np.float32))


class RandomPolicy:
    """Random actions for any pool, legal ones where it has masks."""

    def __init__(self, space: spaces.Space, seed: int | None) -> None:
        self._space = copy.deepcopy(space)
        self._space.seed(seed)
        self._leaves = leaves_of(self._space)
        self._rng = np.random.default_rng(seed)

    def __call__(self, batch: Batch) -> Any:
        if frame_of(batch).dense_masks() is not None:
            return sample_legal(batch, rng=self._rng)
        return assemble(self._space, [self._draw(x.space, len(batch)) for x in self._leaves])

    def _draw(self, space: spaces.Space, rows: int) -> Any:
        if isinstance(space, spaces.Discrete):
            return self._rng.integers(space.n, size=rows) + space.start
        if isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded():
            share = self._rng.random((rows, *space.shape))
            return space.low * (1 - share) + space.high * share
        return [space.sample() for _ in range(rows)]


def _masks_and_space(
    masks: Any, space: spaces.Space | None
) -> tuple[np.ndarray, spaces.Space, MaskShape]:
    if space is not None and not isinstance(space, spaces.Space):
        raise TypeError(f"expected a Gymnasium space but received {type(space).__name__}")
    if isinstance(masks, Batch):
        frame = frame_of(masks)
        space = frame.layout.spec.action_space if space is None else space
        masks = frame.dense_masks()
        if masks is None:
            masks = np.ones((frame.num_rows, MaskShape(space).width), bool)
    legal = np.asarray(masks)
    # Bit words would pass for a narrow dense mask, and give illegal actions.
    if legal.dtype.kind not in "biu" or legal.dtype == np.uint64:
        received = legal.dtype if legal.ndim else type(masks).__name__
        raise TypeError(f"expected a Batch or dense bool masks but received {received}")
    if legal.ndim != 2 or (space is None and not legal.shape[1]):
        raise ValueError(f"expected masks of shape (n, actions) but received {legal.shape}")
    if space is None:
        space = spaces.Discrete(legal.shape[1])
    shape = MaskShape(space)
    if legal.shape[1] != shape.width:
        raise ValueError(f"expected masks of {shape.width} actions but received {legal.shape[1]}")
    return legal.astype(bool, copy=False), space, shape


def _checked_logits(logits: Any, legal: np.ndarray) -> np.ndarray:
    array = np.asarray(logits)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"expected logits that are real numbers but received {array.dtype}")
    if array.shape != legal.shape:
        raise ValueError(f"expected logits of shape {legal.shape} but received {array.shape}")
    return array.astype(np.float64, copy=False)


def _draw_uniform(legal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    # Masks are mostly sparse, so pick among the legal positions and not along whole rows.
    rows, width = legal.shape
    positions = np.flatnonzero(legal)
    bounds = np.searchsorted(positions, np.arange(rows + 1) * width)
    counts = np.diff(bounds)
    picks = bounds[:-1] + rng.integers(np.maximum(counts, 1))
    choices = np.zeros(rows, np.int64)
    choices[counts > 0] = positions[picks[counts > 0]] % width
    return choices


def _draw_weighted(
    legal: np.ndarray, logits: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    scores = np.where(legal, logits, -np.inf)
    scores[~legal.any(axis=1), 0] = 0.0
    best = scores.max(axis=1, keepdims=True)
    if not np.isfinite(best).all():
        row = np.flatnonzero(~np.isfinite(best))[0]
        raise ValueError(
            f"expected the best legal logit to be finite but received {best[row, 0]} in row {row}"
        )
    scores -= best
    cumulative = np.exp(scores).cumsum(axis=1)
    totals = cumulative[:, -1]
    # The threshold is in (0, total], so the first entry to reach it has a weight above zero.
    thresholds = (1.0 - rng.random(len(scores))) * totals
    choices = (cumulative >= thresholds[:, None]).argmax(axis=1)
    return choices, scores[np.arange(len(scores)), choices] - np.log(totals)

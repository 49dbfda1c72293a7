"""What a run's envs showed at each step, in little room, and where two runs first differ."""

import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envloom.client.batch import Batch, frame_of
from envloom.client.frames import Frame
from envloom.client.learning.sampling import RandomPolicy
from envloom.client.pool import Pool
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.text import one_line

_KEPT_BYTES = 512  # a larger value is kept as its hash
_FLAGS = ("engine_status", "terminated", "truncated", "agent.terminated", "agent.truncated")
_REWARDS = ("agent.rewards64", "vector.rewards64", "seat_rewards", "rewards64")
_DECISION = ("masks", "actor", "needs_action", "decision_kind", "decision_id")
_FINGERPRINTS = ("mask_fingerprint", "events_fingerprint", "state_fingerprint")

Moment = list[dict[str, Any]]  # each env's fields after one reset or step


@dataclass
class Stretch:
    """A reset and the steps after it."""

    moments: list[Moment] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Divergence:
    """``step`` counts the run's steps, and is 0 for its reset."""

    env_id: int
    step: int
    field: str
    values: str  # the two, in words; empty if they were too large to keep

    def __str__(self) -> str:
        values = f": {self.values}" if self.values else ""
        return f"env {self.env_id}, step {self.step}, field {self.field}{values}"


@dataclass(frozen=True)
class Finding:
    """The answer to one question. ``ok`` is None if an earlier trouble kept it from being asked."""

    ok: bool | None
    detail: str
    advice: str | None = None
    divergence: Divergence | None = None


class Stopped(Exception):
    """Random play could not go on."""


def play(pool: Pool, batch: Batch, policy: RandomPolicy, steps: int) -> tuple[Stretch, Batch]:
    stretch = Stretch([moment_of(frame_of(batch))])
    for _ in range(steps):
        try:
            stretch.actions.append(policy(batch))
        except ValueError as error:
            raise Stopped(f"no action could be drawn: {error}") from None
        batch = pool.step(stretch.actions[-1])
        if batch.engine_status.any():
            raise Stopped("a fault came first")
        stretch.moments.append(moment_of(frame_of(batch)))
    return stretch, batch


def follow(
    pool: Pool, batch: Batch | None, stretch: Stretch, first_step: int = 0
) -> Divergence | None:
    """Take a stretch's actions in this pool. ``batch``, if any, is compared with its start."""
    for step, moment in enumerate(stretch.moments):
        if step:
            batch = pool.step(stretch.actions[step - 1])
        if batch is None:
            continue
        if found := first_divergence(moment, moment_of(frame_of(batch)), first_step + step):
            return found
    return None


def moment_of(frame: Frame) -> Moment:
    """The fields in the order in which a cause comes before its effects."""
    layout = frame.layout
    leaves = list(enumerate(layout.spec.obs_leaves))
    # The state fingerprint falls back on the observation's pickle, which equal values can vary.
    fingerprints = _FINGERPRINTS[:-1] if any(x.opaque for _, x in leaves) else _FINGERPRINTS
    labels = {
        **{name: name for name in _FLAGS},
        **{f"final_obs.{k}": leaf.label("final_obs") for k, leaf in leaves},
        **{f"obs.{k}": leaf.label("obs") for k, leaf in leaves},
        **{name: name for name in (*_REWARDS, *_DECISION, *fingerprints)},
    }
    ended = frame.per_env("terminated") | frame.per_env("truncated")
    return [
        {
            label: _kept(frame.per_env(name)[env])
            for name, label in labels.items()
            if name in layout.slot_fields and (ended[env] or not name.startswith("final_"))
        }
        for env in range(frame.size)
    ]


def first_divergence(one: Moment, other: Moment, step: int) -> Divergence | None:
    for env, (fields, others) in enumerate(zip(one, other, strict=True)):
        for label, value in fields.items():
            if not _same(value, others[label]):
                name = (
                    label.removeprefix("agent.")
                    .removeprefix("vector.")
                    .replace("rewards64", "rewards")
                )
                return Divergence(env, step, name, _contrast(value, others[label]))
    return None


def _kept(value: Any) -> Any:
    if isinstance(value, bytes):
        return value
    array = np.array(value)
    return array if array.nbytes <= _KEPT_BYTES else hash_bytes(array.tobytes())


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return one.tobytes() == other.tobytes()
    if isinstance(one, bytes) and one and other and one != other:
        return data_equivalence(pickle.loads(one), pickle.loads(other), exact=True)
    return bool(one == other)


def _contrast(one: Any, other: Any) -> str:
    if isinstance(one, bytes):
        return " against ".join(one_line(repr(x and pickle.loads(x)), 60) for x in (one, other))
    if not isinstance(one, np.ndarray):
        return ""
    index = next(i for i in np.ndindex(one.shape) if one[i].tobytes() != other[i].tobytes())
    return f"{one[index]} against {other[index]}" + (f" at {list(index)}" if index else "")

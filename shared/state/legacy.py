"""Reads the forms in which earlier releases stored an env's state, and makes today's of them."""

from __future__ import annotations

import pickle
from typing import Any

import msgspec
import numpy as np

from envloom.shared.faults.episode import RecordedCall
from envloom.shared.state.env_state import EnvState, Omission, Reason
from envloom.shared.state.recording import Checksum, Recording, Reset, Stretch, from_plain

# Those releases gave their reasons in words. A constructor starts each of these again.
_RESOURCES = {
    *("Thread", "Timer", "Event", "ThreadPoolExecutor", "Popen", "Process", "socket"),
    *("Connection", "TemporaryDirectory"),
}


def recordings_of_anchor(anchor: bytes) -> list[Recording]:
    """Reads the anchor of a report of any version."""
    stored = pickle.loads(anchor)
    if isinstance(stored, list):
        return list(map(from_plain, stored))
    return [_single(stored)] if isinstance(stored, tuple) else _shard(stored)


def saved_fields(old: dict[str, Any]) -> dict[str, Any]:
    """Gives the fields of a saved state of version 1 today's names. It unpickles nothing."""
    group = old["bond"] if old["bond"] and "one simulator" in old["bond"]["why"] else None
    return old | {"recording": old["way"], "group": group, "version": 1}


def recording_of_state(
    way: bytes, layers: tuple[str, ...], row: dict[str, bytes], calls: list[RecordedCall]
) -> Recording:
    """Reads the way to its point that a saved state of version 1 has."""
    seed = int.from_bytes(row["episode_seed"], "little")
    if layers == ("EnvPool",):
        recording = _game(seed, np.frombuffer(way, np.int64))
    elif not way:  # the first of a vector env's rows has it all
        recording = Recording()
    elif len(stored := pickle.loads(way)) == 2:
        recording = _shard(stored[1])[0] if stored[1] else Recording(_env_state(stored[0]))
    else:
        state, anchor, steps, actions, digests, skipped, events = stored
        recording = _single(pickle.loads(anchor)) if anchor else Recording(row=row)
        *earlier, last = recording.stretches
        stretches = [*earlier, Stretch(last.reset, steps, actions, digests)]
        recording = recording.but(state=_env_state(state), stretches=stretches, skipped=skipped)
        checksum = int.from_bytes(row["checksum"], "little")
        recording = recording.but(checksum=Checksum(recording.moves, checksum, events))
    return recording.but(calls=calls, episode=int.from_bytes(row["episode_index"], "little"))


def _single(anchor: tuple[Any, ...]) -> Recording:
    *reset, state, lead_in, midway = anchor + (None,) * (7 - len(anchor))
    earlier = [Stretch(Reset(seed, options), *played) for seed, options, *played in lead_in or ()]
    last = Stretch(None if midway else Reset(*reset))
    return Recording(_env_state(state), [*earlier, last], row=midway)


def _game(seed: int, moves: np.ndarray) -> Recording:
    return Recording(stretches=[Stretch(Reset(seed), len(moves), [moves])])


def _shard(history: dict[str, Any]) -> list[Recording]:
    steps, actions, rows = history["steps"], history["actions"], history["book"]
    stored: Any = pickle.loads(history["anchors"][0]) if history["anchors"] else (0,)
    if isinstance(stored[0], int):  # the seed of one of an engine's games
        seeds, (moves,) = rows["episode_seed"].tolist(), actions
        games = [_game(seeds[i], moves[len(moves) - x :, i]) for i, x in enumerate(steps)]
        return [games[0].but(shard_rows=rows), *games[1:]]
    anchor, pickled, state, _, loaded = stored + (None,) * (5 - len(stored))
    earlier, obs = loaded or (None, [])
    first = Stretch(Reset(*pickle.loads(anchor)[:4]) if anchor else None)
    start = _shard(earlier)[0] if earlier else Recording(_env_state(state), [first])
    return [
        start.but(
            stretches=[start.stretches[0].followed_by(Stretch(None, steps[0], actions))],
            shard_rows=rows | {f"obs.{k}": leaf for k, leaf in enumerate(obs)},
            pickled_env=pickled,
        )
    ]


def _env_state(packed: bytes | None) -> EnvState | None:
    """Reads a captured state of version 1."""
    if packed is None:
        return None
    old = msgspec.msgpack.decode(packed)
    names = tuple(layer["name"] for layer in old["layers"])
    omissions = tuple(
        Omission((names[k], *x["attribute"].split(".")), *_reason(x), k, k == len(names) - 1)
        for k, layer in enumerate(old["layers"])
        for x in layer["left_out"]
    )
    return EnvState(names, old["data"], omissions, changes_only=old["changes_only"])


def _reason(omission: dict[str, Any]) -> tuple[Reason, str]:
    words = omission["reason"].removeprefix("cannot be pickled: ")
    if omission["kind"] == "too large":
        return Reason.TOO_LARGE if omission["is_loss"] else Reason.UNCHANGED, words.split()[3]
    if not omission["is_loss"]:
        return Reason.STATELESS, "handle"
    if " b2" in words:
        return Reason.BOX2D, ""
    kind = words.removeprefix("a ")
    return (Reason.RESOURCE, kind) if kind in _RESOURCES else (Reason.UNPICKLABLE, words)

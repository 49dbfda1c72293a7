"""Saving one single env, and bringing another to the same point.

Where its core can be captured, that is all. Otherwise it is the state before its last reset, and
the actions since.
"""

import dataclasses
import pickle
import re
from typing import NamedTuple

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import apply_calls
from envloom.server.shards.base import CURE, Way
from envloom.server.shards.restore import STARTED_ANEW
from envloom.server.shards.single.envs import SingleEnvs
from envloom.server.slots.journal import Loaded, NotJournalled, Origin, shifted
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import saved_row
from envloom.shared.env_state import EnvState
from envloom.shared.errors import StateError
from envloom.shared.events import Event
from envloom.shared.faults.call_log import as_settings
from envloom.shared.faults.episode import Anchor, Episode, RecordedCall, Reset
from envloom.shared.memory.fields import Phase, Values
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.saving.saved_env import SavedEnv

_BOX2D = re.compile(r"\bb2[A-Z]")  # a reset may keep the world, but puts new bodies into it


class _Stored(NamedTuple):
    """Saved states hold this, as a plain tuple."""

    state: bytes | None
    anchor: bytes | None  # without the state; None if no reset follows that
    steps: int
    actions: list[Values]
    digests: list[Values]
    skipped: int  # the episode's steps before the first of these
    events: list[Event]


def way_to(shard: SingleEnvs, rows: Rows, i: int, *, by_replay: bool) -> Way:
    handle = shard.envs[i]
    state, episode_index = handle.whole_state(), rows.episode_index[i]
    lost, calls = _lost_of_core(state), shard.envs.log.of(i, episode_index)
    begins_anew = rows.phase[i] >= Phase.BROKEN or i in shard.pending
    doubts = {} if any(map(_BOX2D.search, lost.values())) else lost
    if begins_anew or not (lost or by_replay):
        skipped = rows.steps_into_episode(i)
        stored = _Stored(state.pack(), None, 0, [], [], skipped, handle.latest_events)
        return Way(pickle.dumps(tuple(stored), 5), as_settings(calls), False, doubts)
    try:
        if shard.envs.log.overflowed.get(i) == episode_index:
            raise NotJournalled("its episode has had more calls than the journal keeps")
        episode = shard.journal.episode(rows, i, [], in_flight=False)
        anchor = Anchor.unpack(episode.anchor)
        if anchor.state is None and not handle.is_bare:
            raise NotJournalled("its wrappers were not captured before its last reset")
    except NotJournalled as error:
        what = next((f"{state.names[-1]}.{x} {why}" for x, why in lost.items()), "")
        raise StateError(
            f"{what or 'a capture misses something'}, so its episode has to be played again, but "
            f"{error}. Raise journal_size. Or: {CURE}"
        ) from None
    skipped = rows.steps_into_episode(i) - episode.steps
    parts = anchor.state, anchor._replace(state=None).pack(), episode.steps
    stored = _Stored(*parts, episode.actions, episode.digests, skipped, handle.latest_events)
    return Way(pickle.dumps(tuple(stored), 5), calls, True, doubts)


def _lost_of_core(state: EnvState) -> dict[str, str]:
    """Raises if a wrapper lacks something, which no reset would bring back."""
    for layer in state.layers[:-1]:
        for x in layer.left_out:
            if x.is_loss and x.reason not in STARTED_ANEW:
                raise StateError(f"{layer.name}.{x.attribute} {x.reason}. {CURE}")
    return {x.attribute: x.reason for x in state.layers[-1].left_out if x.is_loss}


def load(shard: SingleEnvs, before: Rows, out: Rows, i: int, saved: SavedEnv) -> None:
    """The row is in ``out`` already."""
    stored = _Stored(*pickle.loads(saved.way))
    if stored.anchor is None:
        anchor = Anchor(None, None, midway=saved_row(shard.layout, out, i))
    else:
        anchor = Anchor.unpack(stored.anchor)
    episode = Episode(b"", stored.steps, stored.actions, stored.digests)
    if shard.anchors:
        loaded = Loaded(episode, stored.skipped, bool(saved.pending))
        place = out.own_steps(i), saved.episode_index, anchor.pack(), stored.state
        shard.anchors.put(before, out, i, Origin(*place, out.checksum[i], stored.events, loaded))
    handle = shard.envs.for_reset(i)
    settings = [x.call for x in as_settings(shard.envs.log.of(i, saved.episode_index))]
    earlier = [x.call for x in saved.calls if x.episode < saved.episode_index]
    calls = saved.calls[len(earlier) * (earlier == settings) :]
    episode = dataclasses.replace(episode, calls=shifted(calls, stored.skipped))
    _play(shard, handle, out, i, anchor._replace(state=stored.state), episode)
    handle.drain_events()
    handle.latest_events = stored.events
    shard.envs.calls[i] = [x for x in saved.calls if x.persistent]
    if saved.crashed:
        shard.envs.crashed.add(i)


def _play(
    shard: SingleEnvs,
    handle: EnvHandle,
    out: Rows,
    i: int,
    anchor: Anchor,
    episode: Episode,
) -> None:
    obs = None
    for item in episode.script(shard.layout.spec.action_space, out.episode_index[i]):
        shard.context.beat[0] += 1
        if isinstance(item, RecordedCall):
            apply_calls(handle, [item])
        elif isinstance(item, Reset):
            handle.lead_up_to(anchor, out.episode_seed[i], shard.context.beat)
            if anchor.midway is None:
                obs, _ = handle.reset(anchor.seed, anchor.options)
        else:
            obs, *_ = handle.env.step(item.action)
    if obs is not None:
        expected = _shown(out, i)
        shard.writer.store(out.obs, i, obs)
        if _shown(out, i) != expected:
            raise StateError("its episode was played again, and did not come to the same point")


def _shown(out: Rows, i: int) -> list[bytes]:
    return [x[i].tobytes() for x in out.obs if not isinstance(x, Mailboxes)]

"""Without a standby: bringing a new env to a dead one's point, from its captured state."""

import contextlib

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import apply_calls
from envloom.server.shards.base import Shard
from envloom.server.shards.restore import Deadline, NotRestored, differences, diverged, shown_fields
from envloom.server.slots.rows import Rows
from envloom.shared.env_state import EnvState
from envloom.shared.faults.episode import Anchor, RecordedCall, Reset
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Lifetime, Phase
from envloom.shared.memory.mailbox import Mailboxes


class Restorer:
    def __init__(self, shard: Shard) -> None:
        self._journal, self._layout, self._writer = shard.journal, shard.layout, shard.writer
        self._deadline = Deadline(shard.options.restore_timeout, shard.context.beat)
        scratch = Buffers.scratch(shard.layout)
        self._rows = Rows(scratch, 0, shard.context.worker)
        self._extras = type(shard.extras)(scratch, filter(None, shard.envs.handles))
        self._compared = [*shown_fields(shard.layout, Lifetime.DECISION), "checksum"]
        self._compared.remove("decision_id")  # the checksum has it, if the env gives it
        self._applied: int | None = None  # how many of the episode's calls; None before the load
        self.remarks: set[str] = set()

    def restore(
        self, handle: EnvHandle, rows: Rows, i: int, calls: list[RecordedCall], *, leaks: bool
    ) -> None:
        """Load the state, and play the episodes since, checking all that they showed.

        With ``leaks``, an attribute that was too large to capture is what had to go.
        """
        journal, out, extras = self._journal, self._rows, self._extras
        origin, episodes = journal.episodes(rows, i, calls)
        self._judge(handle, origin.state, leaks=leaks)
        out.checksum[i] = origin.checksum
        digesters = journal.digesters(
            [x if isinstance(x, Mailboxes) else x[i : i + 1] for x in out.obs]
        )
        faulted = rows.phase[i] in (Phase.BROKEN, Phase.RETIRED)
        ended, self._applied = False, 0
        for number, (episode, rewards) in enumerate(episodes):
            is_last, total = number == len(episodes) - 1, 0.0
            for item in episode.script(self._layout.spec.action_space, rows.episode_index[i]):
                self._deadline.check()
                if isinstance(item, RecordedCall):
                    if item.episode >= rows.episode_index[i]:  # it was built with the others
                        apply_calls(handle, [item])
                        self._applied += 1
                    continue
                events = []
                if isinstance(item, Reset):
                    if number and not ended:
                        raise NotRestored(diverged("phase"))
                    events = (
                        handle.latest_events * self._layout.same_step if number else origin.events
                    )
                    seed, options, *_ = Anchor.unpack(item.anchor)
                    obs, info = (
                        handle.reset(seed, options)
                        if number
                        else handle.reset_from(item.anchor, rows.episode_seed[i])
                    )
                    ended = False
                else:
                    digests = zip(digesters, episode.digests, strict=True)
                    if ended or any(dot(by)[0] != then[item.number] for (dot, by), then in digests):
                        raise NotRestored(diverged("phase" if ended else "obs"))
                    if faulted and is_last and item.number == episode.steps - 1:
                        return
                    obs, out.reward[i], terminated, truncated, info = handle.env.step(item.action)
                    total, ended = total + out.reward[i], bool(terminated or truncated)
                    if rewards[item.number] not in (None, out.reward[i]):
                        raise NotRestored(diverged("rewards"))
                self._writer.store(out.obs, i, obs)
                if isinstance(item, Reset):
                    extras.after_reset(out, i, handle, info or {}, stepped=False)
                else:
                    extras.after_step(out, out, i, handle, info or {})
                handle.latest_events = events + handle.latest_events
                if ended:
                    out.episode_return[i], out.terminated[i] = total, bool(terminated)
                    out.check_ending(i)
        if rows.steps_into_episode(i) and total != rows.episode_return[i]:
            raise NotRestored(diverged("rewards"))
        if ended != (rows.phase[i] == Phase.ENDED):
            raise NotRestored(diverged("phase"))
        for why in differences(out, rows, self._compared, range(i, i + 1)).values():
            raise NotRestored(why)

    def load(
        self, handle: EnvHandle, rows: Rows, i: int, state: bytes, calls: list[RecordedCall]
    ) -> None:
        """A state of this very moment, which needs no replay and allows no check."""
        self._judge(handle, state, leaks=True)
        handle.reset(rows.episode_seed[i], None)
        apply_calls(
            handle, [x for x in calls if x.persistent and x.episode >= rows.episode_index[i]]
        )
        handle.load(state)

    def salvage(self, handle: EnvHandle, rows: Rows, i: int, calls: list[RecordedCall]) -> None:
        """For an env that begins anew: its wrappers' last captured state, and its settings."""
        if self._applied is None:
            with contextlib.suppress(Exception):
                if (origin := self._journal.origin(rows, i)) and origin.state:
                    handle.load(origin.state, core=False)
        within = [call for call in calls if call.episode >= rows.episode_index[i]]
        apply_calls(handle, [call for call in within[self._applied :] if call.persistent])

    def next_env(self) -> None:
        self._applied = None

    def _judge(self, handle: EnvHandle, packed: bytes | None, *, leaks: bool) -> None:
        """A reset makes a core's parts anew, and a replay shows it. Not so a wrapper's."""
        if packed is None:
            if not handle.is_bare:
                raise NotRestored("its wrappers' state could not be captured")
            return
        state = EnvState.unpack(packed)
        for layer in state.layers:
            for omission in layer.left_out:
                what = f"{layer.name}.{omission.attribute} {omission.reason}"
                is_large = omission.reason.startswith("is larger")
                is_resource = omission.reason.startswith("cannot be pickled: a ")
                if not omission.is_loss:
                    continue
                if (
                    (is_large and leaks)
                    or (layer is state.layers[-1] and not is_large)
                    or is_resource
                ):
                    self.remarks.add(f"an env was restored without {what}")
                else:
                    raise NotRestored(f"its state was not captured whole: {what}")

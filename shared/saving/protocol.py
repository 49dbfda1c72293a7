"""A learner and a served pool take and give states by these same steps.

To save, an aside has each env ``Take`` its state. To load, an aside asks whether each ``Put`` would
fit, and only then does a LOAD command give them. Envs are named by their positions in the pool.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from envloom.shared.errors import StateError
from envloom.shared.memory.control import Requests
from envloom.shared.memory.mailbox import MAX_MESSAGE
from envloom.shared.saving.saved_env import OWN, Misfit, Put, SavedEnv, Take, Unfit
from envloom.shared.text import printable

Answer = bytes | Unfit | None


def states_in(answers: Sequence[Answer]) -> list[bytes]:
    """Returns the answers to ``Take``. Raises StateError if one is no state."""
    states = []
    for answer in answers:
        if not isinstance(answer, bytes):
            raise StateError(printable(answer.why if answer else "no state came"))
        states.append(answer)
    return states


def not_whole(states: Sequence[bytes]) -> list[str]:
    """Returns a warning for each reason why a checkpoint of these states is partial."""
    reasons = dict.fromkeys(SavedEnv.unpack(state).not_whole for state in states if state)
    return [f"some envs will begin new episodes when loaded: {printable(x)}" for x in reasons if x]


@dataclass(frozen=True)
class Envs:
    """These are some workers' envs, and the way to give those workers an aside."""

    ids: range
    shards: Sequence[range]
    aside: Callable[[Requests], Sequence[Answer]]
    fitting: set[tuple[int, object]] = field(default_factory=set)  # sorts of states, by env

    def requests(self, parts: Mapping[int, Take | Put]) -> dict[int, dict[int, Take | Put]]:
        """Gives every worker its envs' parts, by their index within its shard."""
        requests: dict[int, dict[int, Take | Put]] = {k: {} for k in range(len(self.shards))}
        worker = 0
        for env in sorted(parts):
            while env >= self.shards[worker].stop:
                worker += 1
            requests[worker][env - self.shards[worker].start] = parts[env]
        return requests

    def ask(self, parts: Mapping[int, Take | Put]) -> dict[int, Answer]:
        requests = {worker: x for worker, x in self.requests(parts).items() if x}
        return dict(zip(sorted(parts), self.aside(requests) if parts else [], strict=True))

    def check(
        self, puts: Mapping[int, Put], widen: Callable[[dict[int, Put]], dict[int, Put]] = dict
    ) -> tuple[dict[int, SavedEnv], dict[int, Unfit]]:
        """Returns the states that can be read, and why any does not fit. It changes nothing.

        ``widen`` adds the states of envs that have to be loaded along with these.
        """
        saved, unfit = {}, {}
        for env, put in puts.items():
            if not isinstance(put.state, bytes):
                raise TypeError(
                    f"states: expected bytes from get_state but received {put.state!r:.80}"
                )
            try:
                saved[env] = SavedEnv.unpack(put.state)
            except StateError as error:
                unfit[env] = Unfit(str(error))
        readable = widen({env: puts[env] for env in saved})
        for request in self.requests(readable).values():
            size = sum(len(x.state) + 64 for x in request.values() if isinstance(x, Put))
            if size > MAX_MESSAGE:
                raise StateError(
                    f"expected at most {MAX_MESSAGE:,} bytes of states for one worker but received "
                    f"{size:,}. Use more workers."
                )
        sorts = {env: (env, x.sort) for env, x in saved.items()}
        if self.fitting.issuperset(sorts.values()):  # which spares a tree search a round trip
            return saved, unfit
        answers = self.ask(readable).items()
        self.fitting.update(sorts[env] for env, x in answers if x == OWN and env in sorts)
        return saved, unfit | {k: x for k, x in answers if isinstance(x, Unfit) and k in puts}

    def begin_anew(self, puts: dict[int, Put], unfit: dict[int, Unfit]) -> list[str]:
        """Have a checkpoint's envs whose states are not whole begin new episodes, which does fit.

        It changes both arguments, and returns the warnings.
        """
        partial = {k: unfit.pop(k) for k, x in list(unfit.items()) if x.misfit is Misfit.NOT_WHOLE}
        for env in partial:
            puts[env] = puts[env]._replace(anew=True)
        return self.describe(partial, "begin new episodes, as COLLATERAL")

    def describe(self, unfit: Mapping[int, Unfit], outcome: str) -> list[str]:
        alike: dict[str, list[int]] = {}
        for env in sorted(unfit):
            alike.setdefault(unfit[env].why, []).append(self.ids[env])
        return [f"envs {ids!r:.200} {outcome}: {printable(why)}" for why, ids in alike.items()]

    def refuse(self, unfit: Mapping[int, Unfit]) -> None:
        for env in sorted(unfit):
            why = printable(unfit[env].why)
            raise StateError(f"the state for env {self.ids[env]} does not fit: {why}")

    def confirm(
        self, puts: Mapping[int, Put], saved: Mapping[int, SavedEnv], episodes: Mapping[int, int]
    ) -> None:
        """Raises if a LOAD of these failed. ``episodes`` has each env id's episode index."""
        for env, put in puts.items():
            if not put.anew and episodes[self.ids[env]] != saved[env].episode_index:
                raise StateError(
                    f"env {self.ids[env]} failed as it took its state, and has begun a new "
                    "episode: see panics(). The other envs have theirs."
                )

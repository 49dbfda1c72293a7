"""Whether an env's state goes on exactly in another process, and under which options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envloom.client.learning.sampling import RandomPolicy
from envloom.client.pool import Pool
from envloom.diagnosis.check.traces import Finding, Stopped, follow, play
from envloom.shared.errors import Refused, StateError

_EARLIER_EPISODES = 3  # a load repeats the seeded reset, which can make up for just one
Opener = Callable[..., Pool]  # takes a number that sets its seed apart, and options


@dataclass(frozen=True)
class States:
    """These are the answers, and ``options`` are what ``make`` needs beyond those it was given."""

    given: Finding  # under the options as they are
    replay: Finding
    options: dict[str, Any]


def check_states(open_pool: Opener, steps: int, *, seeding: str) -> States:
    """A capture is never forced with ``state_by="capture"``: it may hold a pid or a descriptor."""
    given = _try(open_pool, steps)
    options = {"state_by": "replay"}
    replay = _try(open_pool, steps, **options)
    if replay.ok is False and seeding != "episode":  # a simulator's own generator may run on
        seeded = _try(open_pool, steps, **options, seeding="episode")
        if seeded.ok:
            replay = Finding(True, f"with seeding='episode', {seeded.detail}")
            options["seeding"] = "episode"
    return States(given, replay, options if replay.ok and not given.ok else {})


def _try(open_pool: Opener, steps: int, **options: Any) -> Finding:
    """Take the states in a later episode, and compare its rest and the next one in a new pool."""
    try:
        with open_pool(0, **options) as source:
            policy = RandomPolicy(source.single_action_space, 0)
            for _ in range(_EARLIER_EPISODES):
                play(source, source.reset(), policy, steps // 4 // _EARLIER_EPISODES)
            _, batch = play(source, source.reset(), policy, -(-steps // 4))
            states = source.get_state()
            rest, _ = play(source, batch, policy, -(-steps // 4))
            following, _ = play(source, source.reset(), policy, steps // 4)
        with open_pool(3, **options) as target:
            target.set_state(states)
            found = follow(target, None, rest)
            found = found or follow(target, target.reset(), following, len(rest.moments))
    except (StateError, Refused) as error:
        return Finding(False, str(error))
    except Stopped as error:
        return Finding(None, str(error))
    if found:
        return Finding(
            False, f"new envs that were given states first differ at {found}", None, found
        )
    return Finding(True, "new envs that were given states in mid-episode went on exactly")

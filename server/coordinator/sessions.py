"""The server's clients: learners, which lease workers, and watchers, which only ask."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from envloom.server.coordinator.events import Link
from envloom.server.coordinator.stats import Scope
from envloom.shared.errors import Refused
from envloom.shared.faults.panic import Alert

MAX_SESSIONS = 256
MAX_ALERTS = 4096
_OFFERS = 20  # sizes of a lease, in a refusal


@dataclass(eq=False)
class Session:
    link: Link
    pid: int | None
    # A learner's forks keep its socket open, so its death is watched for by itself.
    death: int | None
    owner: bool = False
    greeted: bool = False
    workers: range = range(0)
    scope: Scope | None = None  # of the statistics of a named server's learner
    alerts: deque[Alert] = field(default_factory=lambda: deque(maxlen=MAX_ALERTS))


def lease(shards: list[range], taken: set[int], num_envs: int | None) -> range:
    """The first run of free workers that has exactly ``num_envs`` envs; all of them for None."""
    wanted, starts = shards[-1].stop if num_envs is None else num_envs, dict[int, int]()
    sizes = set()
    for worker, envs in enumerate(shards):
        if worker in taken:
            starts.clear()
            continue
        starts[envs.start] = worker
        if (first := starts.get(envs.stop - wanted)) is not None:
            return range(first, worker + 1)
        sizes |= {envs.stop - start for start in itertools.islice(reversed(starts), _OFFERS)}
    if not sizes:
        cure = "Wait for one to close, or serve more envs."
        raise Refused(f"all {shards[-1].stop} envs are leased to other learners. {cure}")
    offer = ", ".join(map(str, sorted(sizes)[:_OFFERS]))
    raise Refused(
        f"a learner leases whole workers, and {len(taken)} of {len(shards)} are taken: expected "
        f"num_envs to be one of {offer} but received {num_envs}"
    )

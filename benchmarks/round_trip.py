"""A step of do-nothing envs, one per worker, against a bare blocking eventfd round trip."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from figures import duel, race_parser, show

from envloom.bench.contestants.ours import native
from envloom.bench.timing import Play, timed
from envloom.bench.workloads import Workload
from envloom.shared.system import usable_cores


def echo(request: int, reply: int, core: int | None) -> None:
    if core is not None:
        os.sched_setaffinity(0, {core})
    while True:
        os.eventfd_read(request)
        os.eventfd_write(reply, 1)


@contextmanager
def doorbells(workers: int, pinned: bool) -> Iterator[Play]:
    """The driver ends the echoing processes along with its group."""
    cores = sorted(os.sched_getaffinity(0))
    requests, replies = ([os.eventfd(0) for _ in range(workers)] for _ in range(2))
    for request, reply, core in zip(requests, replies, cores, strict=False):
        arguments = request, reply, core if pinned else None
        multiprocessing.get_context("fork").Process(target=echo, args=arguments).start()

    def step() -> int:
        for request in requests:
            os.eventfd_write(request, 1)
        for reply in replies:
            os.eventfd_read(reply)
        return workers

    yield partial(timed, step)


def main() -> None:
    args = race_parser(__doc__).parse_args()
    workers = usable_cores()
    pool = partial(native, Workload("idle", "envloom.server.envs.idle:IdleEnv", workers))
    # Pinning makes the bare trip faster on some machines and slower on others, so show both.
    for pinned in (True, False):
        score, bare_rate = duel(partial(doorbells, workers, pinned), pool, args.rounds)
        low, high = score.quartiles
        measured = (
            f"{1 / score.ratio:.2f} round trips ({1 / high:.2f} to {1 / low:.2f}), "
            f"{1e6 * workers / score.steps_per_second:.1f} us "
            f"against {1e6 * workers / bare_rate:.1f} us"
        )
        what = f"{workers} workers, bare ones {'pinned' if pinned else 'not pinned'}"
        show(what, measured, "2 at most", score.ratio >= 0.5)


if __name__ == "__main__":
    main()

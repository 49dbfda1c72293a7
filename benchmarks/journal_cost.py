"""What fault protection costs: the defaults against no journal and no timeouts."""

from functools import partial

from figures import duel, installed, race_parser, show

from envloom.bench.contestants.ours import native
from envloom.bench.workloads import WORKLOADS

UNPROTECTED = {
    "journal_size": 0,
    "step_timeout": None,
    "reset_timeout": None,
    "start_timeout": None,
}


def main() -> None:
    args = race_parser(__doc__, WORKLOADS).parse_args()
    for workload in installed(args.workload or WORKLOADS):
        unprotected = partial(native, workload, **UNPROTECTED)
        score, _ = duel(unprotected, partial(native, workload), args.rounds)
        cost, (low, high) = 1 - score.ratio, score.quartiles
        goal = 0.05 if workload.env == "CartPole-v1" else 0.02
        measured = f"{cost:.1%} of throughput ({1 - high:.1%} to {1 - low:.1%})"
        show(workload.name, measured, f"under {goal:.0%}", cost < goal)


if __name__ == "__main__":
    main()

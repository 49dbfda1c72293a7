"""What all fault protection costs: the defaults against no standby and no journal."""

from functools import partial

from figures import NO_STANDBY, chosen, compare, positive, print_table, race_parser

from envloom.bench.contestants.ours import native
from envloom.bench.workloads import WORKLOADS

NAMES = ("cartpole-16", "cartpole-64", "hopper-16", "atari-16")
UNPROTECTED = {**NO_STANDBY, "journal_size": 0}


def main() -> None:
    parser = race_parser(__doc__, WORKLOADS)
    parser.add_argument("--turn-ms", type=positive, default=150)
    args = parser.parse_args()
    rows = []
    for workload in chosen(args, NAMES):
        protected, bare = partial(native, workload), partial(native, workload, **UNPROTECTED)
        (lead,) = compare(protected, [bare], args.rounds, args.turn_ms / 1000, workload.busy)
        low, high = lead.score.quartiles
        median = f"{1 - lead.score.ratio:.1%} ({1 - high:.1%} to {1 - low:.1%})"
        # A standby is renewed in few turns, so the median can miss its cost. The total cannot.
        total = f"{1 - sum(lead.ours) / sum(lead.theirs):.1%}"
        rows.append([workload.name, median, total, *lead.cells[1:]])
    without = ", ".join(f"{name}={value}" for name, value in UNPROTECTED.items())
    print_table(["workload", "median cost", "over all turns", "defaults, steps/s", without], rows)


if __name__ == "__main__":
    main()

"""envloom against a few rivals and nobody else: the quick race, for tuning the pool."""

import argparse
import json
from functools import partial

from figures import chosen, compare, positive, print_table, race_parser, resized

from envloom.bench.contestants import BASELINE, ENTRANTS, PEERS
from envloom.bench.contestants.bare_loop import limit
from envloom.bench.contestants.ours import native
from envloom.bench.driver import Build
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.shared.system import usable_cores

NAMES = ("cartpole-4", "cartpole-16", "cartpole-64")


def option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=JSON, got {text!r}") from None


def candidates(name: str, workload: Workload) -> dict[str, Build] | str:
    """A rival's settings to try, or the reason that there are none."""
    cores = usable_cores()
    if name == "limit":
        return {"bare loops": partial(limit, workload, workload.processes(cores))}
    return ENTRANTS[name].enter(workload, cores) if ENTRANTS[name].installed else "missing"


def main() -> None:
    parser = race_parser(__doc__, WORKLOADS)
    parser.add_argument(
        "--rival",
        action="extend",
        nargs="+",
        choices=["limit", *PEERS],
        help="default: polling, or the limit for a batched workload",
    )
    parser.add_argument("--num-envs", type=positive, help="in place of the workload's own")
    parser.add_argument(
        "--option", action="append", type=option, default=[], help="of make, as in infos=false"
    )
    args = parser.parse_args()
    rows = []
    for workload in (resized(each, args.num_envs) for each in chosen(args, NAMES)):
        rivals = {}
        for name in args.rival or ["limit" if workload.batched else BASELINE]:
            found = candidates(name, workload)
            if isinstance(found, str):
                rows.append([workload.name, name, "", "", "", found])
            else:
                rivals |= {(name, settings): build for settings, build in found.items()}
        pool = partial(native, workload, **dict(args.option))
        leads = (
            compare(pool, list(rivals.values()), args.rounds, busy=workload.busy) if rivals else []
        )
        for (name, settings), lead in zip(rivals, leads, strict=True):
            rows.append([workload.name, name, *lead.cells, settings])
    print_table(
        ["workload", "rival", "envloom over it", "envloom, steps/s", "it", "settings"], rows
    )


if __name__ == "__main__":
    main()

"""Native engines in a pool with its defaults, against the same engines alone."""

from functools import partial

from figures import chosen, compare, print_table, race_parser

from envloom.bench.contestants import peers
from envloom.bench.contestants.ours import native
from envloom.bench.driver import Build
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.shared.system import usable_cores

USUAL = ("cartpole-1024", "cheetah-64", "atari-16", "cartpole-32768-batched")


def pair(workload: Workload) -> tuple[Build, Build, str]:
    """Returns the pool, the engine alone, and what that is. Both step all envs together."""
    if workload.batched:
        return partial(native, workload), partial(peers.own_vector_env, workload), "one process"
    alone = partial(peers.envpool, workload, usable_cores(), workload.num_envs)
    return partial(native, workload.in_envpool()), alone, "EnvPool, a thread per core"


def main() -> None:
    args = race_parser(__doc__, [x.name for x in WORKLOADS.values() if x.envpool]).parse_args()
    rows = []
    for workload in chosen(args, USUAL):
        pooled, alone, name = pair(workload)
        rows.append([workload.name, name, *compare(pooled, [alone], args.rounds)[0].cells])
    print_table(["workload", "alone", "envloom over it", "envloom, steps/s", "it"], rows)


if __name__ == "__main__":
    main()

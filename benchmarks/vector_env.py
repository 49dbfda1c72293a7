"""``envloom.VectorEnv`` and an inline pool against ``SyncVectorEnv``, all with their defaults."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from figures import Lead, chosen, compare, print_table, race_parser
from gymnasium.vector import SyncVectorEnv, VectorEnv

import envloom
from envloom.bench.contestants.ours import native
from envloom.bench.contestants.peers import vector_env_step
from envloom.bench.timing import Play, timed
from envloom.bench.workloads import WORKLOADS, Workload


@contextmanager
def vector_env(kind: Callable[..., VectorEnv], workload: Workload) -> Iterator[Play]:
    with closing(kind([workload.make_env] * workload.num_envs)) as envs:
        yield partial(timed, vector_env_step(envs, envs.single_action_space, seed=0))


def main() -> None:
    args = race_parser(__doc__, [x.name for x in WORKLOADS.values() if not x.batched]).parse_args()
    rows = []
    for workload in chosen(args, ("cartpole-4", "cartpole-16")):
        ours, sync = (partial(vector_env, x, workload) for x in (envloom.VectorEnv, SyncVectorEnv))
        inline = partial(native, workload, start_method="inline")
        leads = compare(sync, [ours, inline], args.rounds, busy=workload.busy)
        for name, lead in zip(("VectorEnv", "inline"), leads, strict=True):
            rows.append([workload.name, name, *Lead(lead.theirs, lead.ours).cells])
    print_table(["workload", "envloom as", "over sync", "envloom, steps/s", "sync"], rows)


if __name__ == "__main__":
    main()

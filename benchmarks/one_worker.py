"""envloom against PufferLib when each has one worker, so that its learner has a core to spin on."""

from functools import partial

from figures import chosen, duel, race_parser, show

from envloom.bench.contestants import ENTRANTS
from envloom.bench.contestants.ours import native
from envloom.bench.contestants.peers import pufferlib
from envloom.bench.results import format_ratio
from envloom.shared.system import usable_cores

NAMES = ("cartpole-64", "cartpole-1024", "cheetah-64", "minigrid-64")


def main() -> None:
    args = race_parser(__doc__, NAMES).parse_args()
    if not ENTRANTS["pufferlib"].installed:
        raise SystemExit("PufferLib is missing: see benchmarks/README.md")
    if usable_cores() < 2:
        raise SystemExit("this needs two cores: one for the worker and one for the learner")
    for workload in chosen(args, NAMES):
        theirs = partial(pufferlib, workload, num_workers=1, batch_size=workload.num_envs)
        score, _ = duel(theirs, partial(native, workload, num_workers=1), args.rounds)
        show(workload.name, f"{format_ratio(score)} of PufferLib", "over 1", score.ratio > 1)


if __name__ == "__main__":
    main()

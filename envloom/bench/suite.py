"""Running one standard workload: every entrant, at its best settings, against the limit."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal

from envloom.bench.busy import busy_process
from envloom.bench.contestants import BASELINE, ENTRANTS
from envloom.bench.contestants.bare_loop import limit
from envloom.bench.driver import Driver, wait_built
from envloom.bench.timing import PLAY_SECONDS, ROUNDS, Score, race
from envloom.bench.workloads import Workload
from envloom.shared.system import usable_cores

_HEAT_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    """How one entrant did. ``detail`` holds its settings, or the reason that it has no score."""

    status: Literal["ok", "missing", "not run", "failed"]
    detail: str
    score: Score | None = None


@dataclass(frozen=True)
class Result:
    workload: str
    limit_steps_per_second: float
    outcomes: dict[str, Outcome]
    #: envloom's rate over the polling baseline's, where both ran.
    over_baseline: Score | None = None


def run_workload(
    workload: Workload,
    names: Sequence[str],
    rounds: int = ROUNDS,
    seconds: float = PLAY_SECONDS,
    on_round: Callable[[], object] = lambda: None,
) -> Result:
    """Race the entrants called ``names``.

    Raises ``ContestantFailed`` only if the limit or the busy process fails.
    """
    cores = usable_cores()
    outcomes: dict[str, Outcome] = {}
    heats: dict[str, dict[str, Driver]] = {}
    with ExitStack() as stack:
        reference = stack.enter_context(Driver(partial(limit, workload, workload.processes(cores))))
        for name in names:
            entrant = ENTRANTS[name]
            candidates = entrant.enter(workload, cores)
            if not entrant.installed:
                outcomes[name] = Outcome("missing", f"{entrant.module} is not installed")
            elif isinstance(candidates, str):
                outcomes[name] = Outcome("not run", candidates)
            else:
                heats[name] = {
                    settings: stack.enter_context(Driver(build))
                    for settings, build in candidates.items()
                }
        wait_built([reference, *(driver for heat in heats.values() for driver in heat.values())])
        if workload.busy:
            stack.enter_context(busy_process())
        best = {name: _run_heat(heat, seconds) for name, heat in heats.items()}
        plays = {name: heats[name][settings].play for name, settings in best.items()}
        result = race(reference.play, plays, rounds, seconds, on_round)
    for name, score in result.scores.items():
        outcomes[name] = Outcome("ok", best[name], score)
    for name, message in result.failures.items():
        outcomes[name] = Outcome("failed", message)
    in_order = {name: outcomes[name] for name in names}
    return Result(
        workload.name, result.reference_rate, in_order, result.between("envloom", BASELINE)
    )


def _run_heat(candidates: Mapping[str, Driver], seconds: float) -> str:
    """Keep the fastest of an entrant's settings, and close the rest."""
    plays = {settings: driver.play for settings, driver in candidates.items()}
    # Against a constant, a ratio is a rate. If all fail, the race proper reports the error.
    scores = race(lambda _: 1.0, plays, _HEAT_ROUNDS, seconds).scores if len(plays) > 1 else {}
    best = max(plays, key=lambda settings: scores[settings].ratio if settings in scores else 0)
    for settings in plays.keys() - {best}:
        candidates[settings].close()
    return best

from dataclasses import replace

import pytest

from envloom.bench.natives import NativeVersion
from envloom.bench.timing import Score
from envloom.bench.tuning import Run, make_call, plan, recommend
from envloom.bench.workloads import Workload


def run(ratio, low=None, **options):
    return Run(options, Score(1.0, ratio, (low or ratio, ratio)))


@pytest.mark.parametrize("cores", [1, 2, 6, 128])
@pytest.mark.parametrize("num_envs", [1, 3, 16, 1000])
def test_every_planned_run_is_a_valid_pool_and_tried_once(num_envs, cores):
    runs = [options for group in plan(num_envs, cores) for options in group]
    assert len({str(options) for options in runs}) == len(runs)
    for options in runs:
        assert options
        assert all(1 <= value <= num_envs for value in options.values())


def test_the_defaults_stand_unless_clearly_beaten():
    runs = [
        run(1.0),
        run(1.03, num_workers=4),
        run(1.3, low=0.9, num_workers=8),
        Run({"num_workers": 16}, None, "port in use"),
    ]
    assert recommend(runs) == (runs[0], None, None)


def test_ready_first_is_advised_only_if_it_beats_the_best_plain_stepping():
    runs = [run(1.0), run(2.0, num_workers=8), run(1.5, batch_size=4)]
    assert recommend(runs) == (runs[1], None, None)
    runs.append(run(3.0, num_workers=8, batch_size=2))
    assert recommend(runs) == (runs[1], runs[3], None)
    runs.append(run(4.0, groups=2))
    assert recommend(runs) == (runs[1], runs[4], None)


def test_a_native_version_is_advised_apart_and_in_groups_only_for_a_clear_gain():
    def native(ratio, **options):
        return replace(run(ratio, **options), native=NativeVersion("envpool/A-v0", ""))

    runs = [run(1.0), run(2.0, groups=2), native(1.5)]
    assert recommend(runs).best is runs[1]
    runs += [native(3.0), native(3.1, groups=2)]
    assert recommend(runs) == (runs[0], runs[1], runs[3])
    runs.append(native(4.0, groups=2))
    call = make_call(Workload("", "A-v0", 6, ("a:B",)), recommend(runs).best)
    assert call == "envloom.make('envpool/A-v0', num_envs=6, groups=2)"


def test_the_printed_call_is_python_that_builds_the_measured_pool():
    class envloom:
        def make(*args, **kwargs):
            return args, kwargs

    workload = Workload("", "it's:Env", 6, ("a:B",), {"hard": True, "map": None})
    assert eval(make_call(workload, run(1.0, num_workers=3)), {"envloom": envloom}) == (
        ("it's:Env",),
        {
            "num_envs": 6,
            "env_kwargs": {"hard": True, "map": None},
            "wrappers": ["a:B"],
            "num_workers": 3,
        },
    )

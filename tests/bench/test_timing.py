import itertools

import pytest

from envloom.bench.timing import ContestantFailed, Score, race, timed


def test_a_score_is_the_median_of_ratios_not_the_ratio_of_medians():
    score = Score.of([10, 20, 90, 40, 500], [100, 100, 300, 100, 1000])
    assert score.ratio == pytest.approx(0.3)
    assert score.quartiles == pytest.approx((0.2, 0.4))
    assert score.steps_per_second == 40


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_every_timed_play_adjoins_one_of_the_references(count):
    order = []

    def player(name):
        return lambda seconds: order.append(name) or 1.0

    names = [str(index) for index in range(count)]
    race(player("limit"), {name: player(name) for name in names}, rounds=4)
    plays = order[count + 1 :]
    assert [plays.count(name) for name in names] == [4] * count
    for at, name in enumerate(plays):
        assert "limit" in plays[max(at - 1, 0) : at + 2], name


def test_a_steady_drift_in_the_machines_speed_cancels_out():
    clock = itertools.count()

    def player(share):
        return lambda seconds: share * 1.02 ** next(clock)

    result = race(player(1), {"half": player(0.5), "tenth": player(0.1)}, rounds=16)
    assert result.scores["half"].ratio == pytest.approx(0.5, rel=0.001)
    assert result.scores["tenth"].ratio == pytest.approx(0.1, rel=0.001)


def test_two_contestants_are_compared_round_by_round():
    def player(*rates):
        rest = iter([1.0, *rates])
        return lambda seconds: next(rest)

    result = race(lambda _: 7.0, {"a": player(1, 20, 90), "b": player(10, 100, 100)}, rounds=3)
    assert result.between("a", "b").ratio == pytest.approx(0.2)
    assert result.between("a", "b").quartiles == pytest.approx((0.15, 0.55))
    assert result.between("a", "absent") is None


def test_the_warm_up_is_not_scored():
    rates = iter([1.0, 50.0])
    result = race(lambda seconds: 100.0, {"cold": lambda seconds: next(rates)}, rounds=1)
    assert result.scores["cold"] == Score(50.0, 0.5, (0.5, 0.5))


def test_a_contestant_that_fails_midway_gets_no_score_and_the_rest_carry_on():
    calls = itertools.count()

    def flaky(seconds):
        if next(calls) == 2:
            raise ContestantFailed("boom")
        return 1.0

    result = race(lambda seconds: 2.0, {"flaky": flaky, "sound": lambda seconds: 1.0}, rounds=4)
    assert result.failures == {"flaky": "boom"}
    assert result.scores == {"sound": Score(1.0, 0.5, (0.5, 0.5))}


def test_steps_finished_before_a_play_are_not_counted_in_it(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("envloom.bench.timing.perf_counter", lambda: next(ticks))
    steps = itertools.chain([1000], itertools.repeat(4))
    assert timed(lambda: next(steps), seconds=12) == 4

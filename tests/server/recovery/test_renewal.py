"""When a worker renews its standby."""

import itertools

import pytest

from envloom.server.recovery.renewal import Renewals

MS, SECOND, ROOM = 1_000_000, 1_000_000_000, 1 << 30


def schedule(fork_ns=MS):
    renewals = Renewals()
    for _ in range(5):
        renewals.renewed(0, 0, fork_ns)
    return renewals


def renewing_steps(step_ns, first, last):
    """Lists the steps after which a worker renews, if it last did after ``first``."""
    renewals, found = schedule(), []
    renewals.renewed(first, first * step_ns, MS)
    for step in range(first + 1, last):
        if renewals.steps_left(step, step * step_ns, ROOM) <= 0:
            renewals.renewed(step, step * step_ns, MS)
            found.append(step)
    return found


@pytest.mark.parametrize("fork_ns", [MS // 10, MS, 4 * MS, 100 * MS])
@pytest.mark.parametrize("rehearses", [False, True])
def test_forking_is_cheap_and_a_takeover_under_two_seconds_if_both_can_be(fork_ns, rehearses):
    renewals = schedule(fork_ns)
    renewals.rehearses = rehearses
    period = renewals.period_ns
    assert period >= 400 * fork_ns
    assert period * (1 + rehearses) < 2 * SECOND or period == 400 * fork_ns


def test_one_slow_fork_does_not_put_off_the_next():
    renewals = schedule(MS // 4)
    renewals.renewed(11, 7, SECOND)
    assert renewals.period_ns == schedule(MS // 4).period_ns


@pytest.mark.parametrize("step_ns", [MS, 3 * MS, 50 * MS])
def test_renewals_are_between_half_a_period_and_a_whole_one_apart(step_ns):
    period, steps = schedule().period_ns, renewing_steps(step_ns, 7, 10_000)
    gaps = [(later - earlier) * step_ns for earlier, later in itertools.pairwise(steps)]
    assert period // 2 <= min(gaps) <= max(gaps) <= period


def test_workers_of_unlike_speeds_and_pasts_come_to_renew_after_the_same_steps():
    slow, quick, quickest = (
        {step for step in renewing_steps(step_ns, first, 20_000) if step > 5000}
        for step_ns, first in ((1_700_000, 0), (1_100_000, 333), (600_000, 1001))
    )
    assert slow == quick > quickest != set()


def test_it_renews_before_the_journal_is_full_and_after_long_calls():
    renewals = schedule()
    assert renewals.steps_left(5, 0, 3) == 3
    assert renewals.steps_left(5, 2 * renewals.period_ns, ROOM) == 0


def test_a_few_renewals_out_of_turn_are_free_and_constant_ones_take_a_small_share():
    renewals, start = schedule(), 1000 * SECOND
    assert sum(renewals.take_extra(start) for _ in range(50)) == 8
    granted = sum(renewals.take_extra(start + now) for now in range(0, 100 * SECOND, 10 * MS))
    assert 0 < granted * MS <= 100 * SECOND / 400

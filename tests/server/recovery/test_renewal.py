"""When a worker renews its standby."""

import pytest

from envloom.server.recovery.renewal import Decision, Renewals

MS, SECOND, ROOM = 1_000_000, 1_000_000_000, 100


def schedule(fork_ns=MS):
    renewals = Renewals()
    for _ in range(5):
        renewals.renewed(10, 0, fork_ns)
    return renewals


@pytest.mark.parametrize("fork_ns", [MS // 10, MS, 4 * MS, 100 * MS])
@pytest.mark.parametrize("rehearses", [False, True])
def test_forking_is_cheap_and_a_takeover_under_two_seconds_if_both_can_be(fork_ns, rehearses):
    renewals = schedule(fork_ns)
    renewals.rehearses = rehearses
    period = renewals.period_ns
    assert period >= 200 * fork_ns
    assert period * (1 + rehearses) < 2 * SECOND or period == 200 * fork_ns


def test_one_slow_fork_does_not_put_off_the_next():
    renewals = schedule(MS // 2)
    renewals.renewed(11, 7, SECOND)
    assert renewals.due_ns == 7 + schedule(MS // 2).period_ns


@pytest.mark.parametrize(
    ("word", "periods", "room", "asked", "expected"),
    [
        (20, 0.5, ROOM, 0, Decision.WAIT),
        (20, 1.0, ROOM, 0, Decision.ASK_ALL),
        (20, 1.0, ROOM, 20, Decision.WAIT_ONE),
        (21, 1.0, ROOM, 20, Decision.RENEW),
        (21, 0.5, ROOM, 20, Decision.RENEW),  # along with the one that asked
        (21, 0.1, ROOM, 20, Decision.WAIT),  # it has only just renewed
        (21, 0.5, ROOM, 9, Decision.WAIT),  # it has answered that
        (21, 2.5, ROOM, 99, Decision.RENEW),  # another lease counts its commands by itself
        (20, 0.0, 0, 0, Decision.RENEW),
        (10, 0.0, 0, 0, Decision.WAIT),  # nothing has happened since the fork
    ],
)
def test_it_decides(word, periods, room, asked, expected):
    renewals = schedule()
    busy = int(periods * renewals.period_ns)
    assert renewals.decide(word, busy, room=room, asked=asked) is expected


def test_an_urgent_renewal_follows_the_next_command():
    renewals = schedule()
    renewals.is_urgent = True
    assert renewals.decide(10, 0, room=ROOM, asked=0) is Decision.WAIT_ONE
    assert renewals.decide(11, 0, room=ROOM, asked=0) is Decision.RENEW
    renewals.renewed(11, 0, MS)
    assert renewals.decide(12, 0, room=ROOM, asked=0) is Decision.WAIT


def test_a_few_renewals_out_of_turn_are_free_and_constant_ones_take_a_small_share():
    renewals, start = schedule(), 1000 * SECOND
    assert sum(renewals.take_extra(start) for _ in range(50)) == 8
    granted = sum(renewals.take_extra(start + now) for now in range(0, 100 * SECOND, 10 * MS))
    assert 0 < granted * MS <= 100 * SECOND / 400

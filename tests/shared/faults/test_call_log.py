"""The coordinator keeps what a rebuilt env needs of `set_attr` and `call`, in bounded room."""

from envloom.shared.faults.call_log import MAX_CALL_BYTES, MAX_CALLS, MAX_REPEATS, CallLog
from envloom.shared.faults.episode import RecordedCall


def setting(episode, value, name="difficulty", step=0):
    return RecordedCall(episode, step, "set", name, value, True)


def call(episode, value, *, persistent, step=0):
    return RecordedCall(episode, step, "call", "poke", value, persistent)


def published(*each):
    log = CallLog()
    for command, entry in enumerate(each, 1):
        log.propose(command, [(7, entry)])
    log.commit()
    return log


def test_the_record_of_a_call_that_was_never_published_are_dropped():
    log = CallLog()
    log.propose(1, [(7, setting(0, b"kept"))])
    log.propose(2, [(7, setting(0, b"dropped"))])
    log.commit(unpublished=2)
    log.commit()
    assert log.of(7, 0) == [setting(0, b"kept")]


def test_a_published_call_is_kept_when_the_worker_dies_in_the_next_command():
    log = CallLog()
    log.propose(1, [(7, setting(0, b"a"))])
    log.commit(unpublished=2)
    assert log.of(7, 0) == [setting(0, b"a")]


def test_the_current_episode_keeps_everything_and_earlier_ones_only_their_settings():
    each = [
        setting(0, b"1"),
        call(0, b"asked", persistent=False),
        call(0, b"done", persistent=True),
        setting(0, b"2", step=4),
    ]
    assert published(*each).of(7, 0) == each
    assert published(*each).of(7, 1) == each[2:]
    assert published(*each, setting(1, b"3")).of(7, 1) == [*each[2:], setting(1, b"3")]


def test_a_setting_outlasts_any_number_of_other_calls():
    first = setting(0, b"once", name="level")
    chatter = [call(0, b"%d" % k, persistent=k % 2 == 0, step=k) for k in range(10 * MAX_CALLS)]
    log = published(first, *chatter)
    assert log.of(7, 0)[0] == first
    assert len(log.of(7, 0)) <= 2 * MAX_CALLS
    assert log.of(7, 1) == [first, *chatter[::2][-MAX_REPEATS:]]


def test_large_values_take_bounded_room():
    value = bytes(1 << 20)
    kept = published(*(setting(0, value, step=k) for k in range(200))).of(7, 0)
    assert kept[-1].step == 199
    assert sum(len(entry.payload) for entry in kept) <= MAX_CALL_BYTES + 2 * len(value)

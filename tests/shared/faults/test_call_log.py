"""The coordinator keeps what a rebuilt env needs of `set_attr` and `call`, in bounded room."""

from envloom.shared.faults.call_log import MAX_NOTE_BYTES, MAX_NOTES, MAX_REPEATS, CallLog
from envloom.shared.faults.episode import RecordedCall


def setting(episode, value, name="difficulty", step=0):
    return RecordedCall(episode, step, "set", name, value, True)


def call(episode, value, *, persistent, step=0):
    return RecordedCall(episode, step, "call", "poke", value, persistent)


def published(*each):
    notes = CallLog()
    for command, note in enumerate(each):
        notes.propose(0, command, [(7, note)])
    notes.settle(0, None)
    return notes


def test_the_notes_of_a_call_that_was_never_published_are_dropped():
    notes = CallLog()
    notes.propose(0, 1, [(7, setting(0, b"kept"))])
    notes.propose(0, 2, [(7, setting(0, b"dropped"))])
    notes.settle(0, unpublished=2)
    notes.settle(0, None)
    assert notes.of(7, 0) == [setting(0, b"kept")]


def test_a_published_call_is_kept_when_the_worker_dies_in_the_next_command():
    notes = CallLog()
    notes.propose(0, 1, [(7, setting(0, b"a"))])
    notes.propose(1, 2, [(8, setting(0, b"b"))])
    notes.settle(0, unpublished=2)
    notes.settle(1, unpublished=2)
    assert (notes.of(7, 0), notes.of(8, 0)) == ([setting(0, b"a")], [])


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


def test_a_setting_outlasts_any_number_of_other_notes():
    first = setting(0, b"once", name="level")
    chatter = [call(0, b"%d" % k, persistent=k % 2 == 0, step=k) for k in range(10 * MAX_NOTES)]
    notes = published(first, *chatter)
    assert notes.of(7, 0)[0] == first
    assert len(notes.of(7, 0)) <= 2 * MAX_NOTES
    assert notes.of(7, 1) == [first, *chatter[::2][-MAX_REPEATS:]]


def test_large_values_take_bounded_room():
    value = bytes(1 << 20)
    kept = published(*(setting(0, value, step=k) for k in range(200))).of(7, 0)
    assert kept[-1].step == 199
    assert sum(len(note.payload) for note in kept) <= MAX_NOTE_BYTES + 2 * len(value)

import dataclasses
import enum
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from envloom.shared.events import (
    MAX_EVENT_BYTES,
    MAX_EVENTS,
    EventLog,
    events_fingerprint,
    seen_by,
)
from envloom.shared.fingerprints import hash_bytes

arrays = npst.arrays(
    st.sampled_from(["u1", "f8", "i2", "f4", "?"]), npst.array_shapes(min_dims=0, min_side=0)
)
entries = st.tuples(
    st.text(max_size=4),
    st.lists(st.text(max_size=4) | st.binary(max_size=4) | arrays, max_size=3),
    st.none() | st.integers(0, 2),
)


def logged(*entries):
    log = EventLog()
    for name, payloads, viewer in entries:
        log.add(name, *payloads, viewer=viewer)
    return log.export()


def plain(name, payloads, viewer):
    values = [(p.dtype, p.shape, p.tobytes()) if isinstance(p, np.ndarray) else p for p in payloads]
    return name, values, viewer


@given(st.lists(entries | st.just("clear"), max_size=12))
def test_a_log_behaves_like_a_list(operations):
    log, model = EventLog(), []
    for operation in operations:
        if operation == "clear":
            log.clear()
            model.clear()
        else:
            name, payloads, viewer = operation
            log.add(name, *payloads, viewer=viewer)
            model.append(plain(*operation))
        assert len(log) == len(model)
        assert [plain(e.name, e.payloads, e.viewer) for e in log.export()] == model
        assert all(e.type_id == hash_bytes(e.name.encode()) % 2**32 for e in log.export())


@given(st.lists(entries, max_size=6), st.integers(-1, 2))
def test_a_seat_sees_only_public_events_and_its_own(entries, seat):
    events = logged(*entries)
    (redacted,) = logged(("redacted", [], None))
    expected = [e if e.viewer is None or e.viewer == max(seat, 0) else redacted for e in events]
    assert seen_by(events, seat) == expected


@given(st.lists(entries, max_size=4))
def test_events_survive_pickling(entries):
    events = logged(*entries)
    copies = pickle.loads(pickle.dumps(events))
    assert copies == events
    assert set(copies) == set(events)
    assert events_fingerprint(copies) == events_fingerprint(events)


def test_an_event_cannot_change_after_it_is_added():
    array = np.arange(4.0)
    (event,) = logged(("moved", [array], None))
    array[:] = 0
    assert event.payloads[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        event.payloads[0][0] = 9
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.name = "other"


def test_an_envs_own_string_types_become_plain_strings():
    class Card(str, enum.Enum):
        QUEEN = "queen"

    (event,) = pickle.loads(pickle.dumps(logged((Card.QUEEN, [Card.QUEEN], None))))
    assert (event.name, event.payloads) == ("queen", ("queen",))


@pytest.mark.parametrize(
    ("arguments", "viewer", "error", "message"),
    [
        ((7,), None, TypeError, "expected a str .* but received int"),
        (("a", "fine", 1.5), None, TypeError, "str, bytes or a numeric array .* received float"),
        (("a", [1]), None, TypeError, "received list"),
        (("a", np.array([None])), None, TypeError, "received an array of object"),
        (("a" * 257,), None, ValueError, "at most 256 bytes"),
        (("a", np.broadcast_to(np.uint8(0), MAX_EVENT_BYTES + 1)), None, ValueError, "at most"),
        (("a",), "north", TypeError, "seat number"),
        (("a",), True, TypeError, "seat number"),
        (("a",), -1, ValueError, "from 0 to 127"),
    ],
)
def test_a_refused_event_adds_nothing(arguments, viewer, error, message):
    log = EventLog()
    with pytest.raises(error, match=message):
        log.add(*arguments, viewer=viewer)
    assert (len(log), log.dropped) == (0, 0)


def test_a_log_that_nobody_clears_keeps_the_latest_and_counts_the_rest():
    log = EventLog()
    for _ in range(MAX_EVENTS + 1):
        log.add("old")
    log.add("new")
    assert (len(log), log.dropped, log.export()[-1].name) == (MAX_EVENTS, 2, "new")
    log.clear()
    assert log.dropped == 0


def test_fingerprints_tell_near_misses_apart():
    payloads = [[], [""], ["ab"], [b"ab"], ["a", "b"], [np.frombuffer(b"ab", "u1")]]
    payloads += [[np.zeros(2, "i1")], [np.zeros(2, "u1")], [np.zeros((2, 1), "u1")]]
    a, b = ("a", [], None), ("b", [], None)
    logs = [[("a", p, None)] for p in payloads] + [[], [b], [("a", [], 0)], [a, b], [b, a]]
    assert len({events_fingerprint(logged(*log)) for log in logs}) == len(logs)


def test_fingerprints_are_fixed_whatever_the_memory_layout():
    array = np.arange(6.0).reshape(2, 3)
    for same in array, np.asfortranarray(array), array.astype(">f8"):
        assert events_fingerprint(logged(("deal", ["q", b"k", same], 1))) == 0x881A65809CD79DF8

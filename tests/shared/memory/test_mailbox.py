import pickle
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envloom.shared.memory.mailbox import (
    HEADER,
    MAX_MESSAGE,
    Mailboxes,
    SpillFile,
    dumps,
    dumps_by_value,
)

CELLS, INLINE = 4, 8


def columns(count):
    spill = SpillFile(SpillFile.create(count * CELLS), count * CELLS)
    memories = [memoryview(bytearray(CELLS * (HEADER + INLINE))) for _ in range(count)]
    return [Mailboxes(memory, INLINE, spill, k * CELLS) for k, memory in enumerate(memories)]


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, CELLS - 1), st.binary(max_size=20))))
def test_cells_that_share_a_spill_file_behave_as_lists_of_bytes(writes):
    boxes, model = columns(2), [[b""] * CELLS for _ in range(2)]
    for column, cell, data in writes:
        boxes[column].part(range(cell, CELLS))[0] = model[column][cell] = data
        assert list(map(list, boxes)) == model


def test_a_message_past_the_limit_is_refused_and_the_cell_keeps_its_last():
    (boxes,) = columns(1)
    boxes[0] = b"the last message"
    with pytest.raises(ValueError, match=f"expected at most {MAX_MESSAGE:,} bytes"):
        boxes[0] = bytes(MAX_MESSAGE + 1)
    assert boxes[0] == b"the last message"


@pytest.mark.parametrize("dump", [dumps, dumps_by_value])
def test_a_local_class_travels_by_value(dump):
    class Local:
        answer = 42

    assert pickle.loads(dump(Local())).answer == 42


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"lock.* cannot be sent to the workers"):
        dumps_by_value(threading.Lock())

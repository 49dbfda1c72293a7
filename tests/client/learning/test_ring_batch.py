import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envloom.client.learning.ring_batch import RingBatch, tree_leaves


def as_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


SHAPES = {
    "array": lambda a: a,
    "dict": lambda a: {"x": a, "y": a.astype(np.float32)},
    "nested": lambda a: {"x": (a, {"y": a.astype(np.int16)})},
    "tensor": as_tensor,
}


@pytest.mark.parametrize("shape", SHAPES)
@given(
    st.integers(1, 6), st.lists(st.tuples(st.integers(-9, 20), st.sampled_from([0, 1, 2, 7, 13])))
)
def test_a_ring_behaves_like_a_list_written_row_by_row(shape, capacity, pushes):
    ring, model, values = RingBatch(capacity), [0] * capacity, itertools.count(1)
    for index, count in pushes:
        rows = list(itertools.islice(values, count))
        ring.push(index, SHAPES[shape](np.array(rows, np.int64)))
        for offset, value in enumerate(rows):
            model[(index + offset) % capacity] = value
        if any(model):
            for leaf in tree_leaves(ring.sample(range(-capacity, 2 * capacity))):
                assert leaf.tolist() == model * 3
        else:
            assert ring.storage is None


@pytest.mark.parametrize("shape", SHAPES)
def test_rings_copies_and_samples_share_no_memory(shape):
    source = np.array([1, 2])
    ring = RingBatch.from_array(SHAPES[shape](source))
    source[:] = 7
    twin, rows, row = ring.copy(), ring.sample([0, 1]), ring.sample(1)
    ring.push(0, SHAPES[shape](source))
    assert twin.capacity == 2
    assert all(leaf.tolist() == [1, 2] for leaf in tree_leaves((twin.storage, rows)))
    assert all(leaf.tolist() == 2 for leaf in tree_leaves(row))


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (ONES, np.ones((2, 1)), r"shape \(3,\) but received float64 rows of shape \(1,\)"),
        (ONES, ONES.astype("f4"), "expected float64 .* but received float32"),
        (ONES, {"a": ONES}, "but received a dict"),
        (ONES, [[1, 1, 1]], "but received list"),
        (ONES, np.array(1.0), "but received a scalar"),
        ({"a": ONES}, {"b": ONES}, r"keys \['a'\] but received a dict with keys \['b'\]"),
        ({"a": ONES}, {"a": ONES, "b": ONES}, "but received a dict with keys"),
        ({"a": ONES, "b": ONES}, {"a": ONES, "b": ONES[:, :1]}, r"at \['b'\]"),
        ({"a": ONES, "b": ONES}, {"a": ONES, "b": ONES[:1]}, r"lengths \[1, 2\]"),
        ((ONES, ONES), (ONES,), "a tuple of 2 but received a tuple of 1"),
    ],
)
def test_a_mismatch_is_refused_and_writes_nothing(first, later, message):
    ring = RingBatch(4)
    ring.push(0, first)
    with pytest.raises((ValueError, TypeError), match=message):
        ring.push(2, later)
    assert not any(leaf.any() for leaf in tree_leaves(ring.sample([2, 3])))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: RingBatch(0),
        lambda: RingBatch(2**40),
        lambda: RingBatch(2.0),
        lambda: RingBatch(2).sample([0]),
        lambda: RingBatch.from_array(ONES).push(0.0, ONES),
        lambda: RingBatch.from_array(ONES).sample([0.5]),
        lambda: RingBatch.from_array(ONES).sample([True, False]),
    ],
)
def test_bad_arguments_say_what_was_expected(misuse):
    with pytest.raises((ValueError, TypeError), match=r"expected .* but received"):
        misuse()


def test_tensors_are_kept_without_their_gradients():
    ring = RingBatch.from_array(as_tensor(ONES).requires_grad_() * 2)
    assert not ring.sample(as_tensor(np.array([1]))).requires_grad
    with pytest.raises(ValueError, match=r"expected torch\.float64 .* but received float64"):
        ring.push(0, ONES)


def test_arrays_become_tensors_on_another_device():
    pytest.importorskip("torch")
    ring = RingBatch(3, device="meta")
    for index in 0, 2:
        ring.push(index, {"a": ONES[::-1]})
    rows = ring.copy().sample([0])["a"]
    assert (rows.device.type, rows.shape) == ("meta", (1, 3))
    with pytest.raises(ValueError, match="expected a usable torch device"):
        RingBatch(3, device="abacus")


def test_arrays_alone_never_import_torch():
    code = (
        "import sys, numpy; from envloom.client.learning.ring_batch import RingBatch;"
        "RingBatch.from_array(numpy.ones(2)).sample([0]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_push_of_the_rings_own_rows_writes_what_they_were(kind):
    count = pytest.importorskip(kind).arange
    ring = RingBatch.from_array(count(4))
    ring.push(3, ring.storage[2:4])
    assert ring.storage.tolist() == [3, 1, 2, 2]
    for rows in slice(0, 2), None:
        ring = RingBatch.from_array({"a": count(4), "b": count(4) + 10})
        for expected in [10, 0], [0, 10]:  # the second push is of a shape that has been checked
            a, b = (x if rows is None else x[rows] for x in ring.storage.values())
            ring.push(0, {"a": b, "b": a})
            assert [int(x[0]) for x in ring.storage.values()] == expected

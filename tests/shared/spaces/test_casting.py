import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype

from envloom.shared.spaces.casting import exact_array

WHOLE = [np.dtype(code) for code in "?bBhHiIqQ"]
FLOATS = [np.dtype(code) for code in "efd"]
EDGES = [
    sign * 2**bits + step
    for sign in (1, -1)
    for bits in (0, 7, 8, 31, 53, 63, 64)
    for step in (-1, 0, 1)
]


def holds(dtype, number):
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


def assert_exact_or_refused(value, number, dtype):
    if holds(dtype, number):
        stored = np.empty(1, dtype)
        stored[:] = exact_array(value, dtype, (1,), "x")
        assert stored.item() == number
    else:
        with pytest.raises(ValueError, match=f"x: expected values that {dtype} can hold"):
            exact_array(value, dtype, (1,), "x")


@settings(max_examples=300)
@given(st.sampled_from(WHOLE + FLOATS), st.sampled_from(WHOLE), st.data())
def test_a_whole_dtype_takes_exactly_the_values_that_it_can_hold(source, target, data):
    array = np.array([data.draw(from_dtype(source))], source)
    assert_exact_or_refused(array, array.item(), target)


@pytest.mark.parametrize("dtype", WHOLE, ids=str)
def test_python_numbers_at_the_edges_are_exact_or_refused(dtype):
    for number in (*EDGES, *map(float, EDGES)):
        assert_exact_or_refused([number], number, dtype)


def test_floats_may_round_and_keep_infinities_but_not_overflow():
    cast = exact_array([0.1, np.inf, np.nan], np.dtype("f2"), (3,), "x")
    np.testing.assert_array_equal(cast, np.array([0.1, np.inf, np.nan], "f2"))
    for too_large in ([1e5], [100_000], [10**400]):
        with pytest.raises(ValueError, match="float16 can hold"):
            exact_array(too_large, np.dtype("f2"), (1,), "x")


@pytest.mark.parametrize("value", [1, [1], [[1, 1]], [[1], [1]], []])
def test_nothing_is_broadcast_or_reshaped(value):
    with pytest.raises(ValueError, match=r"x: expected shape \(2,\) but received"):
        exact_array(value, np.dtype(int), (2,), "x")


@pytest.mark.parametrize("value", [["1"], [None], [1j], [{}], np.array([1], "datetime64[s]")])
def test_what_is_not_a_real_number_is_a_type_error(value):
    with pytest.raises(TypeError, match="x: expected numbers"):
        exact_array(value, np.dtype(float), (1,), "x")


def test_a_bfloat16_tensor_is_taken():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([0.5], dtype=torch.bfloat16)
    assert exact_array(tensor, np.dtype("f4"), (1,), "x").tolist() == [0.5]

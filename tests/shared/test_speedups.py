"""Each compiled loop against its twin in Python."""

import copy
import os
import struct

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype

from envloom.server.instances.env_handle import EnvHandle
from envloom.shared import speedups
from envloom.shared.memory.info_codec import NUMBERS, InfoEncoder
from envloom.shared.speedups import InfoTable

pytestmark = pytest.mark.skipif(not speedups.COMPILED, reason="nothing is compiled")


def as_bytes(value):
    if isinstance(value, np.ndarray):
        return (
            np.where(value != value, np.nan, value).tobytes()
            if value.dtype.kind == "f"
            else value.tobytes()
        )
    return [as_bytes(x) for x in value] if isinstance(value, (list, tuple)) else value


def both(name, *arguments):
    """What each twin returns, and what it has made of its own copy of the arguments."""
    own = [copy.deepcopy(arguments) for _ in range(2)]
    results = getattr(speedups, name)(*own[0]), speedups.IN_PYTHON[name](*own[1])
    return results, [as_bytes(x) for x in own]


@given(st.data(), st.sampled_from(["u1", "u2", "u4", "u8"]), st.integers(1, 4), st.integers(1, 40))
def test_digests_are_equal(data, dtype, rows, width):
    words, weights = data.draw(arrays(dtype, (rows, width))), data.draw(arrays(dtype, width))
    _, (compiled, python) = both("digest", words, weights, np.zeros(rows, dtype))
    assert compiled == python


@given(
    st.data(),
    st.sampled_from([(3,), (3, 2), (3, 0), (3, 2, 5)]),
    st.sampled_from(["u1", "i2", "i4"]),
)
def test_rows_are_copied_or_cleared(data, shape, dtype):
    first, second, source = (data.draw(arrays(dtype, shape)) for _ in range(3))
    one = st.integers(0, 2)
    row = data.draw(one | arrays(np.intp, one, elements=one))
    _, (compiled, python) = both("copy_row", [(first, source), (second, None)], row)
    assert compiled == python


@given(
    st.data(),
    st.sampled_from([(9,), (9, 2), (9, 4), (2, 7), (2, 9), (3, 2, 2)]),
    st.tuples(*[st.sampled_from(["?", "i2", "i4", ">i4", "i8", "f4", "f8"])] * 2),
    st.sampled_from([np.ascontiguousarray, np.asfortranarray, np.flip, np.transpose, list]),
)
def test_an_array_is_stored_exactly_or_not_at_all(data, shape, dtypes, arrange):
    values = arrange(data.draw(arrays(dtypes[0], shape)))
    for store in (speedups.store_array, speedups.IN_PYTHON["store_array"]):
        if store(target := np.zeros(shape, dtypes[1]), values):
            assert np.array_equal(target, values, equal_nan=True)
        else:
            assert not target.any()


@given(st.data(), st.sampled_from([(9, 2), (9, 4), (2, 7)]), st.sampled_from(["i4", "i8"]))
def test_a_transposed_table_is_stored_by_rows(data, shape, dtype):
    values, target = np.asfortranarray(data.draw(arrays(dtype, shape))), np.zeros(shape, dtype)
    assert speedups.store_array(target, values) and np.array_equal(target, values)


@given(arrays("u1", (2, 70), elements=st.integers(0, 5)), st.integers(1, 2))
def test_the_same_rows_are_found(flags, least):
    (compiled, python), _ = both("find_rows", *flags, least, np.empty(70, np.intp))
    assert compiled.tolist() == python.tolist()


@given(st.data(), st.sampled_from([(1,), (2,), (1, 3), (2, 3, 5)]), st.integers(0, 2))
def test_a_step_is_copied_into_its_own_rows_only(data, shape, step):
    source, whole = data.draw(arrays("i2", shape)), np.full((3, 4, *shape[1:]), 7, "i2")
    expected, rows = whole.copy(), slice(1, 1 + len(source))
    speedups.copy_step([(whole[:, rows], source)], step)
    speedups.IN_PYTHON["copy_step"]([(expected[:, rows], source)], step)
    assert np.array_equal(whole, expected)


@given(st.data(), st.sampled_from([(4, 1), (4, 3), (2, 3, 2)]), st.integers(5, 20))
def test_a_rings_last_entry_is_shared_out(data, shape, steps):
    held = data.draw(arrays("i8", shape[1], elements=st.integers(0, 5)))
    _, (compiled, python) = both("share_out", [data.draw(arrays("i2", shape))], held, steps)
    assert compiled == python


@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 2))), max_size=12))
def test_episodes_are_counted_alike_and_once_in_a_step(steps):
    state = np.arange(3) / 4, np.arange(3, dtype="u4") + 1, np.zeros(10), np.zeros((3, 8))
    totals, entered = state[2], set()
    for is_new, ended in [(True, set()), *steps]:
        totals[1] += is_new
        rows = min(ended) if len(ended) == 1 else np.array(sorted(ended), np.intp)
        _, (compiled, python) = both("count_episodes", state, rows)
        assert compiled == python
        speedups.count_episodes(state, rows)
        entered |= {(totals[1], row) for row in ended}
    assert state[3][:, 0].sum() == len(entered)


@given(st.data(), st.integers(1, 20), st.sampled_from(["f2", "f4", "f8", ">f4"]))
def test_counts_are_equal_and_no_bad_number_is_missed(data, rows, obs_dtype):
    def some(dtype, **more):
        return data.draw(arrays(dtype, rows, **more))

    before = some("u1", elements=st.integers(0, 3)), some("f8"), some("u4"), some("u4")
    out = some("f8"), *(np.zeros(rows, dtype) for dtype in ("f8", "u4", "u4", "f4"))
    obs = some(obs_dtype)
    suspects, (compiled, python) = both("account", before, out, [obs])
    assert compiled == python
    if np.isnan(obs).any() or not (abs(out[0]) <= np.finfo("f4").max.item()).all():
        assert all(suspects)
    elif obs_dtype in ("f4", "f8") and abs(out[0]).max() < 1e30:
        assert not any(suspects)


@given(arrays(st.sampled_from(["f4", "f8", "i4"]), st.sampled_from([(2, 3), (3, 2), (6,), ()])))
def test_only_a_clean_observation_of_the_rows_own_kind_passes(obs):
    clean = obs.dtype == "f4" and obs.shape == (2, 3) and not np.isnan(obs).any()
    for store_clean in (speedups.store_clean, speedups.IN_PYTHON["store_clean"]):
        row = np.zeros((2, 3), "f4")
        assert store_clean(row, obs) == clean
        assert not clean or row.tobytes() == obs.tobytes()


def test_an_observation_in_another_memory_order_is_never_copied_raw():
    obs, row = np.arange(6, dtype="f4").reshape(3, 2).T, np.zeros((2, 3), "f4")
    assert not speedups.store_clean(row, obs) or np.array_equal(row, obs)


VALUES = st.one_of(
    st.integers(), st.booleans(), st.none(), st.floats(allow_nan=False),
    *(from_dtype(np.dtype(code), allow_nan=False) for code in "?bBhHiIlLfd"),
)  # fmt: skip


@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES, min_size=1), min_size=1))
def test_info_tables_hold_the_same_values(infos):
    head = {key: x for key, x in infos[0].items() if type(x) in NUMBERS}
    keys, types = tuple(head), tuple(map(type, head.values()))
    codes = "".join(NUMBERS[kind] for kind in types)
    table, others = speedups.pack_rows(dict(enumerate(infos)), InfoTable(keys, types, codes, b""))
    rows = {i: values for i, *values in struct.iter_unpack(f"=I{codes}", table)}
    taken = dict.fromkeys(rows, len(keys)) | dict(others)
    for i, info in enumerate(infos):
        assert rows.get(i, []) == list(info.values())[: taken[i]]
        assert (i in dict(others)) == (taken[i] < len(info))


@pytest.mark.parametrize("put", [speedups.put_table, speedups.IN_PYTHON["put_table"]])
def test_a_whole_table_goes_into_its_cell_as_the_encoder_would_have_it(put):
    infos, encoder = (
        {0: {"a": 1.5, "b": np.uint8(3)}, 2: {"a": 2.0, "b": np.uint8(4)}},
        InfoEncoder(),
    )
    message, cell = encoder.encode(infos), memoryview(bytearray(400))
    for unlike in {"a": 1.0}, {"a": 1, "b": np.uint8(3)}, infos[0] | {"c": 1}:
        assert not put(infos | {1: unlike}, encoder.table, cell) and not any(cell[:8])
    assert not put(infos, encoder.table, cell[: len(message) + 7])
    assert put(infos, encoder.table, cell)
    assert cell[8 : 8 + cell.cast("Q")[0]] == message


@pytest.mark.parametrize("sleep", [speedups.sleep_on_word, speedups.IN_PYTHON["sleep_on_word"]])
def test_a_sleep_ends_with_its_word_or_a_silent_or_dead_bell_but_not_with_a_ring(sleep):
    word, flag, (bell, button) = np.full(1, 7, "u8").data, np.zeros(1, "u1").data, os.pipe()
    assert sleep(word, 6, flag, bell, -1)
    os.write(button, b"ring")
    assert not sleep(word, 7, flag, bell, 0)
    os.close(button)
    assert os.read(bell, 1) == b""
    assert not sleep(word, 7, flag, bell, -1) and not flag[0]
    os.close(bell)


def test_an_array_is_stored_whichever_object_its_dtype_is_but_not_in_another_byte_order():
    row, copied = np.zeros(2, "i4"), copy.deepcopy(np.dtype("i4").newbyteorder("<"))
    assert copied is not row.dtype and speedups.store_clean(row, np.array([1, 2], copied))
    assert not any(speedups.store_clean(row, np.ones(2, x)) for x in (">i4", "u4", "f4"))
    assert row.tolist() == [1, 2]


def test_the_inlined_time_limit_is_gymnasiums():
    plain, inlined = (gymnasium.make("Pendulum-v1", max_episode_steps=3) for _ in range(2))
    plain.reset(seed=0), inlined.reset(seed=0)
    stepper, action = EnvHandle(inlined).stepper(), np.ones(1, "f4")
    assert stepper.time_limit is not None
    row, reward, flags = np.zeros(3, "f4"), np.zeros(1), np.zeros((2, 1), bool)
    for _ in range(4):
        ended, marker = [], np.zeros(1, "u8").data
        out = [row], reward, *flags
        speedups.step_envs([0], [stepper], [action], marker, out, ended, {}, None, None)
        obs, *expected, _ = plain.step(action)
        assert [row.tolist(), reward[0], *flags[:, 0]] == [obs.tolist(), *expected]
        assert ended == [0] * expected[2]
    assert flags[1, 0]
    assert inlined._elapsed_steps == plain._elapsed_steps


@given(st.lists(st.binary(max_size=3) | st.just(bytes(9))))
def test_one_set_bit_is_seen(parts):
    views = list(map(memoryview, parts))
    expected = not any(map(any, parts))
    assert speedups.all_zero(views) == speedups.IN_PYTHON["all_zero"](views) == expected


@pytest.mark.parametrize("flags", [b"\0\0\0", b"\0\0\1"])
def test_a_word_reaches_everyone_and_a_sleeper_is_seen(flags):
    for publish in (speedups.publish, speedups.IN_PYTHON["publish"]):
        words = np.zeros(5, "u8")
        assert publish(words[1:4].data, 1 << 40, memoryview(flags)) == any(flags)
        assert words.tolist() == [0, 1 << 40, 1 << 40, 1 << 40, 0]

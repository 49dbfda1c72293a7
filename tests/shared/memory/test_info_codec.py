import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype

from envloom.shared.memory.info_codec import InfoEncoder, decode_infos, decode_tables

KINDS = [
    *(st.integers(), st.floats(), st.booleans(), st.none(), st.text(max_size=3)),
    *(from_dtype(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
]
KEYS = st.sampled_from(["a", "b", "c", 1, True])
INDICES = st.integers(0, 5)
RAGGED = st.dictionaries(INDICES, st.dictionaries(KEYS, st.one_of(KINDS), min_size=1, max_size=3))
REGULAR = st.dictionaries(KEYS, st.sampled_from(KINDS), min_size=1, max_size=3).flatmap(
    lambda row: st.lists(st.dictionaries(INDICES, st.fixed_dictionaries(row)), max_size=3)
)


def spelt_out(infos):
    """The repr tells 1 from 1.0 and True, and 0.0 from -0.0, and has NaN equal to itself."""
    return {
        i: [(repr(key), np.asarray(value).dtype, repr(value)) for key, value in info.items()]
        for i, info in infos.items()
    }


@given(st.lists(REGULAR | st.lists(RAGGED, max_size=2), max_size=4))
def test_one_encoder_carries_any_run_of_infos_with_their_types(runs):
    encoder = InfoEncoder()
    for infos in (infos for run in runs for infos in run):
        assert spelt_out(decode_infos(encoder.encode(infos))) == spelt_out(infos)


def test_dicts_of_like_numbers_travel_as_a_table_that_reads_by_column():
    infos = {0: {"x": np.float32(0.5), "n": 1}, 3: {"x": np.float32(2), "n": -7}}
    ((indices, columns, rest),) = decode_tables(InfoEncoder().encode(infos))
    assert (indices.tolist(), rest) == ([0, 3], {})
    assert [(key, kind, column.tolist()) for key, kind, column in columns] == [
        ("x", np.float32, [0.5, 2]),
        ("n", int, [1, -7]),
    ]


def test_the_same_keys_shared_out_differently_are_not_taken_for_the_last_table():
    encoder = InfoEncoder()
    for infos in ({0: {"a": 1}, 1: {"a": 2}}, {0: {"a": 1, "b": 2}, 1: {"c": 3, "a": 4}}):
        assert decode_infos(encoder.encode(infos)) == infos
    assert encoder.encode({}) == b""

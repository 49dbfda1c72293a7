import pytest
from hypothesis import given
from hypothesis import strategies as st

from envloom import hash_bytes, panic_fingerprint
from envloom.shared.fingerprints import episode_seed, seed_after_a_fault
from envloom.shared.options import MAX_ENVS

PANIC_WIDTHS = (4, 4, 8, 4, 1)


@pytest.mark.parametrize(
    ("data", "digest"), [(b"", "af1349b9f5f9a1a6"), (b"\0", "2d3adedff11b61f1")]
)
def test_hash_bytes_is_the_start_of_blake3s_test_vectors_read_little_endian(data, digest):
    assert hash_bytes(data).to_bytes(8, "little").hex() == digest


@given(st.tuples(*(st.integers(0, 256**width - 1) for width in PANIC_WIDTHS)))
def test_a_panic_fingerprint_hashes_21_little_endian_bytes(fields):
    pieces = (x.to_bytes(width, "little") for x, width in zip(fields, PANIC_WIDTHS, strict=True))
    assert panic_fingerprint(*fields) == hash_bytes(b"".join(pieces))


@pytest.mark.parametrize(
    "fields", [(-1, 0, 0, 0, 0), (0, 0, 2**64, 0, 0), (0, 0, 0, 0, 256), (0.5, 0, 0, 0, 0)]
)
def test_a_field_that_does_not_fit_is_refused(fields):
    with pytest.raises(ValueError, match="expected integers that fit"):
        panic_fingerprint(*fields)


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_an_episode_seed_is_the_low_32_bits_of_a_hash_of_its_three_parts(seed, env, index):
    data = seed.to_bytes(8, "little") + env.to_bytes(4, "little") + index.to_bytes(4, "little")
    assert episode_seed(seed, env, index) == hash_bytes(data) % 2**32


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1))
def test_the_seed_after_a_fault_fits_a_c_int_for_every_env_of_a_vector_env(seed, index):
    assert 0 <= seed_after_a_fault(seed, 0, index) <= 2**31 - MAX_ENVS

"""Which workers a learner is leased."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envloom.server.coordinator.sessions import lease
from envloom.shared.errors import Refused
from envloom.shared.options import shard_ranges


@given(st.integers(1, 40), st.integers(0, 50), st.sets(st.integers(0, 39)), st.integers(1, 60))
def test_it_is_the_first_free_run_that_fits_or_else_the_sizes_are_named(count, more, taken, wanted):
    shards, taken = shard_ranges(count + more, count), taken & {*range(count)}
    runs = [range(a, b + 1) for a in range(count) for b in range(a, count)]
    sizes = {x: sum(len(shards[k]) for k in x) for x in runs if taken.isdisjoint(x)}
    if fitting := [run for run, size in sizes.items() if size == wanted]:
        assert lease(shards, taken, wanted) == fitting[0]
        return
    offer = ", ".join(map(str, sorted({*sizes.values()})[:20]))
    with pytest.raises(Refused, match=f"one of {offer} but" if sizes else "leased to other"):
        lease(shards, taken, wanted)

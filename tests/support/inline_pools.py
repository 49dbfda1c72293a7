"""For modules that open many inline pools. Import the fixture along with `inline`."""

import pytest

import envloom

_opened = []


def inline(env, num_envs, **options):
    """With no journal, since capturing states would be most of the work."""
    _opened.append(envloom.make(env, num_envs, start_method="inline", journal_size=0, **options))
    return _opened[-1]


@pytest.fixture(autouse=True)
def closing_inline_pools():
    yield
    while _opened:
        _opened.pop().close()

import functools

import pytest

from tests.diagnosis.faulting import lock_report


@pytest.fixture(scope="session")
def report_of(tmp_path_factory):
    """The report of a `Lock` that fails in the given way, in its third episode."""

    @functools.cache
    def make(how):
        folder = tmp_path_factory.mktemp(how)
        timeout = 1.0 if how == "hang" else 60.0
        return lock_report(folder, env_kwargs={"how": how}, step_timeout=timeout)

    return make

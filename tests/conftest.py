import contextlib
import gc
import os
import signal
import tempfile
from fnmatch import fnmatchcase

import pytest
from hypothesis import HealthCheck, settings

from tests.support.warm_servers import WarmServers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A background job ignores these, and so would every process that the tests start and signal.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
_servers = WarmServers()
_LONGEST = (
    *("tests/client/cluster/", "tests/stress/"),
    *("tests/test_examples.py", "tests/test_project.py"),
)
_SHORTEST = "tests/conformance/"


def pytest_itemcollected(item):
    for mark in item.iter_markers("thorough_cases"):
        if any(fnmatchcase(item.callspec.id, pattern) for pattern in mark.args):
            item.add_marker("thorough")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, one process runs all of a file, or of a group, so that they share their pools.

    The longest go first, and the conformance suite's many short groups fill up the end.
    """
    if not config.getoption("loadgroup", False):
        return
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    items.sort(key=lambda x: (not x.nodeid.startswith(_LONGEST), x.nodeid.startswith(_SHORTEST)))


def pytest_runtest_setup():
    _servers.prepare()
    gc.freeze()  # an inline pool's close collects garbage, which with torch takes a quarter second


def pytest_runtest_teardown():
    gc.unfreeze()


def pytest_unconfigure():
    _servers.close()


@contextlib.contextmanager
def _own_folders():
    with (
        tempfile.TemporaryDirectory(prefix="envloom-test-", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("ENVLOOM_RUNTIME_DIR", f"{folder}/run")
        patch.setenv("XDG_STATE_HOME", f"{folder}/state")
        yield


@pytest.fixture(autouse=True, scope="session")
def session_folders():
    """Keep the sockets and reports of pools that tests share away from the user's own."""
    with _own_folders():
        yield


@pytest.fixture(autouse=True)
def private_folders():
    """And each test's away from the others'."""
    with _own_folders():
        yield

"""Tests run case by case, so that one pool at a time serves all the tests of its case."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.conformance.lockstep import CORE, Lockstep
from tests.conformance.table import CASES


def case_of(item):
    return item.callspec.params.get("case") if hasattr(item, "callspec") else None


def pytest_itemcollected(item):
    """The cases on Ray are one group, since they share a cluster."""
    if (case := case_of(item)) and item.config.getoption("loadgroup", False):
        item.add_marker(pytest.mark.xdist_group("ray" if case.transport.has_nodes else str(case)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def position(item):
        case = case_of(item)
        return (not case.transport.has_nodes, CASES.index(case)) if case else (False, -1)

    places = [k for k, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    for k, item in zip(places, sorted((items[k] for k in places), key=position), strict=True):
        items[k] = item


class Pools:
    def __init__(self, folder, exits):
        self.folder, self.exits = folder, exits
        self.transport = self.maker = self.case = self.pool = None

    def make(self, case, **more):
        if case.transport != self.transport:  # an idle Ray cluster would slow the cases after it
            self.close()
            self.exits.close()
            self.transport = None
        with pytest.MonkeyPatch.context() as patch:  # a test's own folders go before the pool does
            patch.setenv("ENVLOOM_RUNTIME_DIR", f"{self.folder}/run")
            if case.transport != self.transport:
                self.maker = self.exits.enter_context(case.transport.open())
                self.transport = case.transport
            options = case.options | {"report_dir": f"{self.folder}/reports"} | more
            if not case.transport.has_workers:  # and so no process to rehearse a state in
                options.setdefault("state_by", "capture")
            env = case.kind.env(case.seats, case.mode)
            return self.maker(env, case.num_envs, **options)

    def close(self):
        if self.pool is not None:
            self.pool.close()
        self.case = self.pool = None

    @contextlib.contextmanager
    def lockstep(self, case, fields=CORE, overwrites=(), spoils=False):
        """With `spoils`, or if a call raises, a reset may not mend the pool, so it is closed."""
        is_new = case != self.case
        if is_new:
            self.close()
            self.pool, self.case = self.make(case), case
        try:
            run = Lockstep(self.pool, case, is_new, fields, overwrites)
            yield run
            disagreements = run.finish()
        except BaseException:
            self.close()
            raise
        if spoils:
            self.close()
        if disagreements:
            pytest.fail("\n".join(disagreements), pytrace=False)


@pytest.fixture(scope="package")
def pools():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
        pools = Pools(folder, exits)
        yield pools
        pools.close()

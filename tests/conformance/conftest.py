"""Tests run case by case, so that one pool at a time serves all the tests of its case."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.conformance.lockstep import CORE, Lockstep
from tests.conformance.table import CASES


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def position(item):
        case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
        return CASES.index(case) if case else -1

    places = [k for k, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    for k, item in zip(places, sorted((items[k] for k in places), key=position), strict=True):
        items[k] = item


class Pools:
    def __init__(self, folder, exits):
        self.folder, self.exits, self.makers = folder, exits, {}
        self.case = self.pool = None

    def make(self, case, **more):
        transport = case.transport
        with pytest.MonkeyPatch.context() as patch:  # a test's own folders go before the pool does
            patch.setenv("ENVLOOM_RUNTIME_DIR", f"{self.folder}/run")
            if transport not in self.makers:
                self.makers[transport] = self.exits.enter_context(transport.open())
            options = case.options | {"report_dir": f"{self.folder}/reports"} | more
            env = case.kind.env(case.seats, case.mode)
            return self.makers[transport](env, case.num_envs, **options)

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

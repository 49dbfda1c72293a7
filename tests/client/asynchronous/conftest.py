import asyncio
import inspect

import pytest

import envloom
from envloom.shared import system
from tests.client.asynchronous.envs import Repl


@pytest.fixture(scope="package")
def loop():
    if not system.FORKS_SIBLINGS:
        pytest.skip("async pools need Linux")
    loop = asyncio.new_event_loop()
    yield loop
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


@pytest.fixture(autouse=True)
def _has_a_loop(loop): ...


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test in the one loop, so that tests can share a pool."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    given = {x: pyfuncitem.funcargs[x] for x in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["loop"].run_until_complete(pyfuncitem.obj(**given))
    return True


def _built(kind=Repl, **kwargs):
    return kind(**kwargs)


@pytest.fixture(scope="module")
def pool(loop, tmp_path_factory):
    """Its envs are REPLs, unless `open` is given another `kind`."""
    reports = tmp_path_factory.mktemp("reports")
    pool = envloom.make_async(
        _built, workdir=True, memory_cap="200MB", fault_reward=-1, seed=100, report_dir=reports
    )
    loop.run_until_complete(pool.__aenter__())
    yield pool
    loop.run_until_complete(pool.close())


@pytest.fixture
def env(loop, pool):
    env = loop.run_until_complete(pool.open())
    loop.run_until_complete(env.reset(seed=1))
    yield env
    loop.run_until_complete(env.close())

import asyncio
import json
import socket
import urllib.request

import pytest

import envloom
from tests.client.asynchronous.envs import Repl
from tests.client.asynchronous.steps import SLEEP, fault_of, until
from tests.support.watched import invoke


async def test_top_status_and_the_metrics_show_an_async_pool_and_stop_ends_it():
    pytest.importorskip("prometheus_client")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    async with envloom.make_async(Repl, workdir=True, metrics_port=port) as pool:
        closed, faulty, slow = envs = [await pool.open() for _ in range(3)]
        await asyncio.gather(*(env.reset() for env in envs))
        await fault_of(faulty, "1 / 0")
        await closed.close()
        [resting] = await slow.fork(1)  # which owes no answer, and so cannot time out
        waiting = asyncio.ensure_future(slow.step(SLEEP))
        await until((slow.workdir / "began").exists)

        view = json.loads(invoke("top", "--json", "--interval", "0.2").output)
        loads = {(x["env_id"], x["pid"]): x["load"] for x in view["workers"]}
        assert loads == {(2, slow.pid): 1, (3, resting.pid): 0}
        assert (view["slowest_envs"][0]["env_id"], view["bottleneck"]) == (2, "envs")
        assert "ZeroDivisionError" in invoke("top", "--once", "--interval", "0.01").output
        assert "envloom replay" in invoke("status", view["name"]).output
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            lines = page.read().decode().splitlines()
        assert {"envloom_envs 2.0", 'envloom_panics_total{status="PANIC"} 1.0'} <= {*lines}

        with pytest.raises(ValueError, match="private"):
            envloom.connect(view["name"])
        assert invoke("stop", view["name"]).exit_code == 0
        with pytest.raises(envloom.ServerGone):
            await waiting

"""An env's log records reach the learner's handlers."""

import logging
import os
import signal
import threading

import numpy as np
import pytest

import envloom
from tests.support import run_python
from tests.support.acting import Acting


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "sim"]


@pytest.mark.parametrize(
    "options",
    [{}, {"standby": False}, {"start_method": "spawn"}, {"start_method": "fork"}],
    ids=str,
)
def test_each_record_has_come_when_its_call_returns_and_comes_once(caplog, options):
    class Talking(Acting):
        def __init__(self):
            super().__init__(lambda env, action: env.say(env.steps))
            self.say("built")

        def say(self, what):
            logging.getLogger("sim").debug("below the learner's level")
            logging.getLogger("sim").info("%s", what)

        def close(self):
            self.say("closed")

    caplog.set_level(logging.INFO, "sim")
    caplog.handler.setLevel(logging.NOTSET)
    with envloom.make(Talking, 1, **options) as pool:
        assert said(caplog) == ["built"]
        pool.reset()
        pool.step([0])
        assert said(caplog) == ["built", "1"]
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        pool.step([0])
        assert [x for x in said(caplog) if x != "built"] == ["1", "2"]
        pool.call("say", "called")
        assert said(caplog)[-1] == "called"
    assert said(caplog)[-1] == "closed"


def test_a_flood_from_threads_and_odd_records_arrive(caplog):
    def act(env, action):
        def flood():
            for k in range(1000):
                logger.warning("%d %s", k, "x" * 200)

        logger = logging.getLogger("sim")
        threads = [threading.Thread(target=flood) for _ in range(2)]
        for do in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                do(thread)
        logger.warning("\N{SNOWMAN}" * 100_000)
        try:
            raise KeyError("planted")
        except KeyError:
            logger.exception("odd", extra={"score": np.float32(2), "lock": threading.Lock()})

    with envloom.make(lambda: Acting(act), 1) as pool:
        pool.reset()
        assert pool.step([0]).valid.all()
    *flood, long, odd = [record for record in caplog.records if record.name == "sim"]
    assert len(flood) == 2000 and long.getMessage().startswith("\N{SNOWMAN}" * 100)
    assert (odd.score, odd.funcName) == (2.0, "act") and "lock" in odd.lock
    assert "KeyError: 'planted'" in odd.exc_text


def test_a_handler_that_both_sides_add_at_import_prints_once(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging\n"
        "from tests.support.acting import Acting\n"
        "logger = logging.getLogger('chatty')\n"
        "logger.addHandler(logging.StreamHandler())\n"
        "def build():\n"
        "    logger.warning('handled')\n"
        "    logging.getLogger('other').warning('by the last resort')\n"
        "    return Acting()\n"
    )
    code = f"""
        import sys, envloom
        sys.path.append({str(tmp_path)!r})
        import chatty
        envloom.make(chatty.build, 1).close()
    """
    assert run_python(code).stderr == "handled\nby the last resort\n"

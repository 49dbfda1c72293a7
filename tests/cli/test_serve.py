"""``envloom serve`` becomes a named server, and ends in good order on a signal."""

import json
import os
import signal
from pathlib import Path

import pytest

import envloom
from tests.support import alive, descendants, run_cli, serving


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda x: x.name)
def test_a_signal_closes_the_envs_tells_the_learner_and_leaves_nothing(number, tmp_path):
    kwargs = json.dumps([{"folder": str(tmp_path), "how": how} for how in ("well", "raises")])
    with serving("tests.support.probes:Closing", "--env-kwargs", kwargs) as server:
        folder = Path(os.environ["ENVLOOM_RUNTIME_DIR"])
        assert folder.stat().st_mode & 0o777 == 0o700
        with envloom.connect("test") as pool:
            pool.reset()
            everyone = descendants(server.pid)
            server.send_signal(number)
            assert server.wait(30) == 0
            with pytest.raises(envloom.ServerGone, match="stopped"):
                pool.step([0, 0])
        assert "Traceback" not in server.stderr.read()
    assert {path.name for path in tmp_path.iterdir()} == {"well", "raises"}
    assert not any(map(alive, everyone))
    assert list(folder.iterdir()) == []


def test_a_config_file_sets_the_pool_the_log_and_the_learners_defaults(tmp_path):
    config = tmp_path / "pool.toml"
    config.write_text('num_envs = 3\ncopy = true\nlog_format = "json"\nsteps = 1\nname = "other"')
    with serving("CartPole-v1", "--config", config) as server, envloom.connect("test") as pool:
        assert "3 envs" in json.loads(server.log.splitlines()[-1])["message"]
        first = pool.reset()
        for _ in range(3):
            pool.step([0, 0, 0])
        assert first.decision_id.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name an env"),
        (["CartPole-v1", "--name", "two words"], "name: expected up to 64 letters"),
        (["Cartpole-v1"], "Did you mean 'CartPole-v1'?"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, message):
    done = run_cli("serve", *arguments)
    assert message in done.stderr
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)

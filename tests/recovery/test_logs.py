"""What envs write and read goes on through a death, with nothing lost or doubled."""

import functools
import re

import gymnasium as gym
import numpy as np
import pytest

from envloom import Status
from tests.recovery.disturbing import (
    BOTH_PATHS,
    assert_same_rows,
    kill_worker,
    losses,
    make,
    play,
    standby_of,
    worker_stats,
)
from tests.recovery.envs import CRASH, CRASH_IN_RESET, PLAY, Fragile, Leak, Reading, Writing

LOGS = ("w", "a", "w-flushed", "a-flushed", "reopened", "logging")


def writing(folder, leak=None):
    env = Writing(Fragile(), folder)
    return Leak(env, leak) if leak else env


def disturb(pool, steps=40):
    """Two kills, and two crashes of the middle env. Returns how many steps each env finished."""
    pool.reset()
    for step in range(steps):
        if step in (6, 17):
            kill_worker(pool)
        action = {10: CRASH, 21: CRASH_IN_RESET, 30: CRASH}.get(step, PLAY)
        statuses = pool.step([PLAY, action, PLAY]).engine_status
        assert statuses[0] == statuses[2] == Status.OK
    assert losses(pool) == (0, 0)
    return [steps, steps - 2, steps]


def assert_whole(folder, counts, printed, logs=LOGS):
    found, expected = {}, {}
    for env, count in enumerate(counts):
        lines = {log: (folder / str(env) / log).read_text().split() for log in logs}
        lines["prints"] = re.findall(rf"<{env} (\d+)>", printed)
        found |= {(env, log): " ".join(each) for log, each in lines.items()}
        expected |= {(env, log): " ".join(map(str, range(1, count + 1))) for log in lines}
    wrong = {key: text for key, text in found.items() if text != expected[key]}
    assert not wrong, "\n".join(map(str, wrong.items()))


@BOTH_PATHS
def test_logs_are_whole_after_kills_and_crashes(standby, tmp_path, capfd):
    envs = [functools.partial(writing, tmp_path / str(i)) for i in range(3)]
    with make(envs, 3, standby=standby) as pool:
        counts = disturb(pool)
    logs = LOGS if standby else LOGS[2:]  # only a standby has what was not flushed
    assert_whole(tmp_path, counts, capfd.readouterr().out, logs)


@BOTH_PATHS
def test_logs_are_whole_after_two_deaths_in_one_step(standby, tmp_path, capfd):
    envs = [functools.partial(writing, tmp_path / str(i)) for i in range(3)]
    with make(envs, 3, standby=standby) as pool:
        pool.reset()
        for actions in [PLAY] * 3, [PLAY, CRASH, CRASH], [PLAY] * 3:
            assert pool.step(actions).valid[0]
    assert_whole(tmp_path, [3, 2, 2], capfd.readouterr().out, LOGS if standby else LOGS[2:])


@BOTH_PATHS
def test_the_logs_of_a_vector_env_are_whole_after_kills(standby, tmp_path, capfd):
    def build(num_envs):
        envs = [functools.partial(writing, tmp_path / str(i)) for i in range(num_envs)]
        return gym.vector.SyncVectorEnv(envs, autoreset_mode="SameStep")

    with make(build, batched=True, standby=standby) as pool:
        pool.reset()
        for step in range(20):
            if step in (6, 17):
                kill_worker(pool)
            assert not pool.step([PLAY, PLAY]).engine_status.any()
    assert_whole(tmp_path, [20, 20], capfd.readouterr().out, LOGS if standby else LOGS[2:])


def test_logs_are_whole_through_recycling(tmp_path, capfd):
    envs = [functools.partial(writing, tmp_path / str(i), "global") for i in range(2)]
    with make(Fragile) as pool:
        limit = worker_stats(pool)["memory_bytes"] + 40_000_000
    with make(envs, memory_limit=limit, state_by="capture") as pool:
        pool.reset()
        for _ in range(150):
            pool.step([PLAY, PLAY])
        assert pool.stats()["recycles"] >= 2
    assert_whole(tmp_path, [150, 150], capfd.readouterr().out)


def test_monitor_files_have_each_episode_once(tmp_path):
    pytest.importorskip("stable_baselines3")
    from tests.recovery.monitored import monitored

    def check(name, **options):
        paths = [tmp_path / f"{name}-{i}.monitor.csv" for i in range(3)]
        with make([functools.partial(monitored, x) for x in paths], 3, **options) as pool:
            memory = worker_stats(pool)["memory_bytes"]
            disturb(pool)
            returns, recycles = pool.call("get_episode_rewards"), pool.stats()["recycles"]
        assert [len(x) for x in returns] == [10, 9, 10]
        for path, expected in zip(paths, returns, strict=True):
            header, columns, *rows = path.read_text().splitlines()
            assert (header[0], columns) == ("#", "r,l,t")
            np.testing.assert_allclose([float(x.split(",")[0]) for x in rows], expected, atol=1e-5)
        return memory, recycles

    memory, _ = check("captured", standby=False)
    _, recycles = check("standby", memory_limit=memory + 50_000_000)  # passed near the end
    assert recycles


def recorded(folder):
    env = gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=4)
    return gym.wrappers.RecordVideo(env, str(folder), lambda episode: episode % 2 == 0)


def test_videos_are_those_of_an_undisturbed_pool(tmp_path):
    pytest.importorskip("moviepy")

    def videos(name, kills, **options):
        with make(functools.partial(recorded, tmp_path / name), 1, **options) as pool:
            list(play(pool, 14, lambda step: step in kills and kill_worker(pool)))
            assert losses(pool) == (0, 0)
            assert bool(standby_of(pool)) == options.get("standby", True)
        return {x.name: x.read_bytes() for x in (tmp_path / name).iterdir()}

    expected = videos("undisturbed", ())
    assert len(expected) == 2
    assert videos("standby", (2, 6, 10)) == expected
    assert videos("captured", (2, 10), standby=False) == expected


def test_an_env_reads_on_in_its_file(tmp_path):
    (tmp_path / "tape").write_bytes(bytes(range(256)))
    options = {"env_kwargs": {"path": tmp_path / "tape"}}
    with make(Reading, **options) as pool, make(Reading, **options) as reference:
        rows = play(pool, 60, lambda step: step in (5, 36, 50) and kill_worker(pool))
        assert_same_rows(rows, play(reference, 60))


def test_without_a_standby_an_env_that_loses_its_place_in_a_file_says_so(tmp_path, caplog):
    (tmp_path / "tape").write_bytes(bytes(range(256)))
    with make(Reading, env_kwargs={"path": tmp_path / "tape"}, standby=False) as pool:
        list(play(pool, 12))
        pool.reset(seed=1)  # which captures the state, all but the file
        kill_worker(pool)
        assert pool.step([0, 0]).engine_status.tolist() == [Status.COLLATERAL] * 2
    assert "Reading.file" in caplog.text


def test_the_reset_after_one_that_crashed_is_logged(tmp_path):
    class LogsResets(gym.Wrapper):
        def reset(self, **keywords):
            result = self.env.reset(**keywords)
            with open(tmp_path / "resets", "a") as log:
                print("reset", file=log)
            return result

    with make(lambda: LogsResets(Fragile()), 1) as pool:
        pool.reset()
        assert pool.step([CRASH_IN_RESET]).engine_status[0] == Status.RESET_PANIC
    assert (tmp_path / "resets").read_text().split() == ["reset"] * 2

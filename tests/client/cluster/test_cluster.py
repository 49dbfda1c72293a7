"""Pools on a real Ray cluster of two raylets. Starting a node takes seconds, so tests do much."""

import dataclasses
import os
import runpy
import signal
import tempfile
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from envloom import Status
from envloom.client.cluster.ray_session import kept_on_this_machine
from envloom.client.pool import core_of
from envloom.shared.errors import Refused, StartError
from envloom.shared.fingerprints import seed_after_a_fault
from tests.client.cluster.envs import Echo, Level, Walk
from tests.recovery import policies
from tests.support import ROOT, alive, descendants, run_cli, run_python, wait_until
from tests.support.rollouts import OF_STEP

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.timeout(300)

FIELDS = (
    "obs", "rewards", "terminated", "truncated", "valid", "engine_status", "masks", "actor",
    "env_id", "episode_index", "episode_seed", "episode_return", "episode_length", "decision_id",
    "spec_hash", "needs_action", "agent_id",
)  # fmt: skip


@pytest.fixture(scope="module")
def cluster():
    from benchmarks.loopback_ray import loopback_cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    with (
        tempfile.TemporaryDirectory() as sockets,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("ENVLOOM_RUNTIME_DIR", sockets)
        patch.setenv("CUDA_VISIBLE_DEVICES", "3")
        with loopback_cluster([2, 2], **quick) as cluster:
            ray.init(cluster.address, log_to_driver=False)
            yield cluster


def zeros(pool):
    return np.zeros(pool.num_envs, np.int64)


def test_the_example_spreads_async_pools_over_the_nodes(cluster):
    example = runpy.run_path(str(ROOT / "examples" / "async_on_ray.py"))
    returns, actors = example["play_groups"](actors=3, groups=3, size=2)  # more than a node holds
    assert np.shape(returns) == (3, 2) and np.max(returns) <= -1
    assert len({node for node, _ in actors}) == 2
    assert [(stats["episodes"], stats["panics"]) for _, stats in actors] == [(2, 0)] * 3
    assert sum(stats["env_steps"] for _, stats in actors) == -np.sum(returns)


def assert_same(batch, expected):
    for name in FIELDS:
        np.testing.assert_equal(getattr(batch, name), getattr(expected, name), err_msg=name)
    np.testing.assert_equal(list(batch.infos), list(expected.infos))
    np.testing.assert_equal(list(batch.final_infos or ()), list(expected.final_infos or ()))
    ended = expected.terminated | expected.truncated
    if isinstance(expected.final_obs, np.ndarray):
        np.testing.assert_array_equal(batch.final_obs[ended], expected.final_obs[ended])


def kill(pool, node, what):
    """Kill a node's actor or coordinator, and wait until its workers have gone too."""
    stats = pool.stats()
    workers = [worker["pid"] for worker in stats["workers"] if worker["node"] == node]
    os.kill(stats["nodes"][node][what], signal.SIGKILL)
    wait_until(lambda: not any(map(alive, workers)))


def test_trajectories_and_counters_equal_a_local_pools(cluster):
    options = {"seed": 3, "env_kwargs": [{"length": 2 + env} for env in range(7)]}
    with (
        envloom.make_cluster(Walk, 7, cluster.address, **options) as pool,
        envloom.make(Walk, 7, **options) as local,
    ):
        assert len({node["node_id"] for node in pool.stats()["nodes"]}) == 2
        assert len(pool.worker_pids) == 4
        assert pool.spec_hash == local.spec_hash
        assert_same(pool.reset(options={"a": 1}), local.reset(options={"a": 1}))
        kept = [x.step(zeros(pool)) for x in (pool, local)]
        for step in range(30):
            batch = pool.step(zeros(pool))
            assert_same(batch, local.step(zeros(pool)))
            batch.obs[:] = batch.rewards[:] = -1  # the next message must not build on this
            if step == 10:
                assert_same(*(x.reset(seed=9, env_ids=[5, 1]) for x in (pool, local)))
        assert_same(*kept)
        assert pool.get_attr("length", env_ids=[6, 0, 3]) == [8, 2, 5]
        with pytest.raises(AttributeError, match="missing"):
            pool.get_attr("missing")
        stats, expected = pool.stats(), local.stats()
        assert stats.keys() >= expected.keys()
        for key in ("env_steps", "episodes", "mean_return", "mean_length", "seed", "num_envs"):
            assert stats[key] == expected[key]
        assert list(stats["tasks"]) == [f"Walk #{k}" for k in range(1, 8)]
        for task, figures in expected["tasks"].items():
            assert stats["tasks"][task] == pytest.approx(figures)
        assert stats["recent_return"] == pytest.approx(expected["recent_return"])

        envs, local_envs = pool.as_gymnasium(), local.as_gymnasium()
        np.testing.assert_equal(envs.reset(seed=1), local_envs.reset(seed=1))
        for _ in range(3):
            np.testing.assert_equal(envs.step(zeros(pool))[:4], local_envs.step(zeros(pool))[:4])

        pids = [node[key] for node in stats["nodes"] for key in ("actor_pid", "server_pid")]
        pids += descendants(pids[1]) + descendants(pids[3])
    wait_until(lambda: not any(map(alive, pids)), what="the end of every process")
    assert ray.is_initialized()


def test_rollouts_and_subsets_equal_a_local_pools_through_a_kill_and_a_freeze(cluster, tmp_path):
    def painted():
        def paint(obs):
            return np.repeat(obs[[1, 0]], [1000, 24])

        screen = spaces.Box(-np.inf, np.inf, (1024,), np.float64)
        walk = gymnasium.wrappers.NormalizeReward(Walk(length=4))
        return gymnasium.wrappers.TransformObservation(walk, paint, screen)

    def policy(batch, rng):
        return np.zeros(len(batch), int), {"draw": rng.random(len(batch))}

    # Vouched for, since an inline pool cannot rehearse, and has this process's hash seed.
    options = {"seed": 0, "num_workers": 2, "step_timeout": 1, "state_by": "capture"}
    with (
        envloom.make_cluster(painted, 4, cluster.address, **options) as pool,
        envloom.make(painted, 4, start_method="inline", **options) as local,
    ):
        assert_same(pool.reset(), local.reset())
        for steps in 11, 1, 11:
            assert_same(*(x.step([0, 0], [3, 0]) for x in (pool, local)))
            rollout = pool.rollout(policies.killing(policy, tmp_path, {(1, 2)}), steps)
            expected = local.rollout(policy, steps)
            rollout.obs[:] *= 1 + (steps == 1)  # which must not reach next_obs
            for name in (*OF_STEP, "next_obs", "actions", "extras", *["obs"] * (steps > 1)):
                np.testing.assert_equal(getattr(rollout, name), getattr(expected, name), name)
            assert_same(rollout.batch, expected.batch)
        assert pool.stats()["restarts"] == 2
        for source, target in (local, pool), (pool, local):  # a checkpoint goes either way
            batch = source.step([0] * 4)
            assert_same(target.load_state_dict(source.state_dict()), batch)
            for _ in range(5):
                assert_same(*(x.step([0] * 4) for x in (pool, local)))
        with pytest.raises(ZeroDivisionError):
            pool.rollout(lambda batch, rng: 1 / 0, 5)
        before = pool.stats()["nodes"]
        pool.rollout(np.zeros((200, 4), int), 200)
        for then, now in zip(before, pool.stats()["nodes"], strict=True):
            assert now["messages"] == then["messages"] + 1
            assert now["bytes_received"] - then["bytes_received"] < expected.obs[0].nbytes * 50
        frozen = before[1]["actor_pid"]
        os.kill(frozen, signal.SIGSTOP)
        statuses = pool.rollout(policy, 3).engine_status
        assert statuses.tolist() == [[0, 0, *[Status.COLLATERAL] * 2], [0] * 4, [0] * 4]
        assert "no sign of life" in pool.panics()[-1].message
        wait_until(lambda: not alive(frozen) and not alive(before[1]["server_pid"]))


@pytest.mark.thorough
def test_envs_that_clash_on_both_nodes_are_isolated_and_take_partial_sends(cluster):
    kwargs = [{"level": level} for level in "1234"]
    with envloom.make_cluster(Level, 4, env_kwargs=kwargs, num_workers=2, batch_size=1) as pool:
        assert (pool.call("read_level"), len(pool.stats()["workers"])) == (list("1234"), 4)
        pool.reset()
        pool.send([0], [2])
        batch = pool.recv()
        assert (batch.env_id.tolist(), batch.obs[:, 0].tolist()) == ([2], [1])


@pytest.mark.thorough
def test_simultaneous_agents_equal_a_local_pools_and_survive_a_loss(cluster):
    pytest.importorskip("pettingzoo")
    options = {"seed": 0, "num_workers": 2}
    with (
        envloom.make_cluster("envloom/Swarm-v0", 3, **options) as pool,
        envloom.make("envloom/Swarm-v0", 3, **options) as local,
    ):
        assert_same(last := pool.reset(), local.reset())
        space = gymnasium.vector.utils.batch_space(pool.single_action_space, len(last))
        space.seed(0)
        for _ in range(120):
            actions = space.sample()
            assert_same(last := pool.step(actions), local.step(actions))
        kill(pool, 1, "server_pid")
        batch, lost = pool.step(actions), last.env_id == 2
        np.testing.assert_array_equal(batch.truncated[lost], last.needs_action[lost])
        assert not batch.valid[lost].any()
        np.testing.assert_array_equal(batch.rewards[~lost], local.step(actions).rewards[~lost])
        assert pool.step(actions).valid[lost].any()


def test_envs_see_the_gpus_of_their_node(cluster):
    def build():
        return Walk(length=int(os.environ["CUDA_VISIBLE_DEVICES"]))

    with envloom.make_cluster(build, 1, cluster.address) as pool:
        assert pool.get_attr("length") == [3]


def test_a_ray_that_cannot_be_kept_on_this_machine_is_refused(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(Refused, match="ray start --head"), kept_on_this_machine():
        pytest.fail("a Ray would have been started here")


def test_text_crosses_the_network(cluster):
    with envloom.make_cluster(Echo, 2) as pool:
        pool.reset()
        batch = pool.step(["hi", "bye"])
        assert batch.obs["said"] == ("hi", "hello")
        assert batch.obs["count"].tolist() == [1, 0]
        assert batch.final_obs["said"] == (None, "bye")


def test_panics_of_all_nodes_arrive_in_one_list_and_replay_here(cluster, tmp_path):
    with envloom.make_cluster(Walk, 4, report_dir=tmp_path, on_fault="raise") as pool:
        pool.reset()
        pool.step(zeros(pool))
        with pytest.raises(envloom.EnvPanic, match="a bad move") as raised:
            pool.step([2, 0, 0, 2])
        assert raised.value.batch.engine_status.tolist() == [Status.PANIC, 0, 0, Status.PANIC]
        assert raised.value.panic.report_path.parent == tmp_path
        panics = pool.panics()
        assert sorted(panic.env_id for panic in panics) == [0, 3]
        assert [x["count"] for x in pool.stats()["signatures"]] == [2]

        kill(pool, 1, "actor_pid")
        with pytest.raises(envloom.EnvPanic, match=r"node 1 .* was lost"):
            pool.step(zeros(pool))
        assert pool.panics()[:2] == panics
        assert pool.stats()["panics"] == 3
    replayed = run_cli("replay", max(panics, key=lambda panic: panic.env_id).report_path)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_a_lost_nodes_wrappers_go_on_from_their_last_episode_or_setting(cluster):
    class Counting(gymnasium.Wrapper):
        resets = steps = 0

        def reset(self, **keywords):
            self.resets += 1
            return super().reset(**keywords)

        def step(self, action):
            self.steps += 1
            return super().step(action)

    with envloom.make_cluster(Walk, 4, env_kwargs={"length": 4}, wrappers=[Counting]) as pool:
        pool.reset()
        pool.rollout(np.zeros((5, 4), int), 5)
        for _ in range(5):
            pool.step(zeros(pool))
        pool.set_attr("level", 1, env_ids=[3])
        kill(pool, 1, "actor_pid")
        assert pool.step(zeros(pool)).engine_status[2:].tolist() == [Status.COLLATERAL] * 2
        assert pool.get_attr("resets") == [3, 3, 4, 4]
        assert pool.get_attr("steps") == [11, 11, 8, 10]


def test_a_lost_node_is_marked_and_goes_on_with_its_settings_and_new_episodes(cluster):
    options = {"seed": 5, "env_kwargs": {"length": 4}}
    with (
        envloom.make_cluster(Walk, 4, **options) as pool,
        envloom.make(Walk, 4, **options) as local,
    ):
        for each in pool, local:
            each.set_attr("level", 1)
            each.reset()
            each.set_attr("level", 7)
            each.call("add_bonus", 2)
            each.call("add_bonus", 3, env_ids=[3])
            for _ in range(6):
                last = each.step(zeros(pool)).copy()
        kill(pool, 1, "actor_pid")
        batch = pool.step(zeros(pool))

        np.testing.assert_array_equal(batch.obs[:2], local.step(zeros(pool)).obs[:2])
        assert batch.engine_status.tolist() == [0, 0, Status.COLLATERAL, Status.COLLATERAL]
        assert batch.truncated.tolist() == (~batch.valid).tolist() == [False, False, True, True]
        assert not batch.terminated.any()
        assert batch.rewards.tolist() == [1, 1, 0, 0]
        assert batch.episode_return.tolist() == batch.episode_length.tolist() == [3, 3, 2, 2]
        np.testing.assert_array_equal(batch.final_obs[2:], last.obs[2:])
        assert batch.obs[2:, :2].tolist() == [[0, 7], [0, 7]]
        assert batch.episode_index.tolist() == [1, 1, 2, 2]
        assert batch.episode_seed[2:].tolist() == [seed_after_a_fault(5, env, 2) for env in (2, 3)]
        assert pool.get_attr("bonus") == [2, 2, 2, 5]

        batch = pool.step(zeros(pool))
        assert batch.valid.all()
        assert batch.episode_length.tolist() == [4, 4, 1, 1]
        (panic,) = pool.panics()
        assert panic.code == Status.CRASH
        assert "node 1 (envs 2 to 3)" in panic.message
        stats = pool.stats()
        assert (stats["env_steps"], stats["lost_nodes"], stats["collateral"]) == (32, 1, 2)


@pytest.mark.thorough
def test_under_next_step_lost_rows_end_first_and_reset_a_step_later(cluster):
    kwargs = [{"length": 2}, {"length": 9}]
    options = {"num_nodes": 1, "num_workers": 1, "env_kwargs": kwargs, "autoreset": "next_step"}
    with envloom.make_cluster(Walk, 2, **options) as pool:
        pool.reset()
        pool.step(zeros(pool))
        last = pool.step(zeros(pool))
        kill(pool, 0, "server_pid")
        batch = pool.step(zeros(pool))  # env 0 had ended, so it lost nothing
        assert batch.truncated.tolist() == [False, True]
        assert batch.engine_status.tolist() == [0, Status.COLLATERAL]
        assert batch.episode_index.tolist() == [1, 0]
        np.testing.assert_array_equal(batch.obs[1], last.obs[1])
        batch = pool.step(zeros(pool))
        assert batch.valid.tolist() == [True, False]
        assert batch.obs[:, 0].tolist() == [1, 0]
        assert batch.episode_index.tolist() == [1, 1]
        assert alive(pool.server_pid)


@pytest.mark.thorough
def test_a_batched_env_equals_a_local_pools_and_survives_a_loss(cluster):
    options = {"seed": 0, "num_workers": 2, "batched": True}
    with (
        envloom.make_cluster("CartPole-v1", 8, **options) as pool,
        envloom.make("CartPole-v1", 8, **options) as local,
    ):
        assert_same(last := pool.reset(), local.reset())
        while not last.terminated[4:].any():
            assert_same(last := pool.step(zeros(pool)), local.step(zeros(pool)))
        assert not last.terminated[4:].all()
        kill(pool, 1, "server_pid")
        batch = pool.step(zeros(pool))
        np.testing.assert_array_equal(batch.truncated[4:], ~last.terminated[4:])
        np.testing.assert_array_equal(batch.obs[4:], last.obs[4:])
        batch = pool.step(zeros(pool))
        assert batch.episode_index[4:].tolist() == [1] * 4
        assert not set(batch.episode_seed[4:]) & set(range(8))
        assert pool.step(zeros(pool)).valid[4:].all()


@pytest.mark.thorough
def test_a_loss_found_by_a_partial_reset_is_shown_by_the_next_step(cluster):
    with envloom.make_cluster(Walk, 2, num_nodes=1, autoreset="disabled") as pool:
        pool.reset()
        last = pool.step(zeros(pool)).copy()
        kill(pool, 0, "server_pid")
        batch = pool.reset(env_ids=[0])
        assert not batch.truncated.any()
        np.testing.assert_array_equal(batch.obs[1], last.obs[1])
        batch = pool.step(zeros(pool))
        assert batch.truncated.tolist() == (~batch.valid).tolist() == [False, True]
        with pytest.raises(envloom.EnvloomError, match=r"envs \[1\] have ended"):
            pool.step(zeros(pool))
        assert pool.reset(env_ids=[1]).episode_index.tolist() == [1, 1]
        assert pool.step(zeros(pool)).obs[:, 0].tolist() == [2, 1]


@pytest.mark.thorough
def test_ready_first_passes_a_stuck_worker_of_the_same_node_and_survives_a_loss(cluster, tmp_path):
    gate = tmp_path / "open"
    kwargs = [{"gate": str(gate)}, *[{"length": 10**9}] * 3]
    with envloom.make_cluster(Walk, 4, env_kwargs=kwargs, batch_size=1) as pool:
        batch = pool.reset()
        seen = {env: [] for env in range(4)}

        def play_until(condition):
            nonlocal batch
            while not condition():
                pool.send(np.zeros(len(batch), np.int64), batch.env_id)
                batch = pool.recv(timeout=100)
                seen[int(batch.env_id[0])].append((int(batch.obs[0, 0]), bool(batch.truncated[0])))

        play_until(lambda: min(len(seen[env]) for env in (1, 2, 3)) >= 5)
        assert not seen[0]
        kill(pool, 0, "actor_pid")
        gate.touch()
        play_until(lambda: all((0, True) in seen[env][:-1] for env in (0, 1)))
        assert seen[0][:2] == [(0, True), (1, False)]
        assert [cut for _, cut in seen[1]].count(True) == 1
        assert seen[3] == [(step + 1, False) for step in range(len(seen[3]))]
        assert len(pool.panics()) == 1


def test_a_step_can_time_out_or_be_interrupted_and_is_taken_once(cluster, tmp_path):
    gate = tmp_path / "open"
    with envloom.make_cluster(Walk, 2, env_kwargs=[{}, {"gate": str(gate)}]) as pool:
        pool.reset()
        interrupt = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            pool.step(zeros(pool))
        with pytest.raises(TimeoutError):
            pool.recv(timeout=0.05)
        gate.touch()
        assert pool.recv().obs[:, 0].tolist() == [1, 1]
        gate.unlink()
        pids = pool.worker_pids
        pool.send(zeros(pool))
    wait_until(lambda: not any(map(alive, pids)), what="the end of the stuck workers")


@pytest.mark.thorough
def test_a_dead_raylets_envs_wait_for_room_and_then_move(cluster):
    @ray.remote(num_cpus=1)
    class Tenant:
        def ready(self):
            return True

    with envloom.make_cluster(Walk, 4, num_workers=2) as pool:
        pool.reset()
        pool.step(zeros(pool))
        tenants = [Tenant.remote() for _ in range(2)]
        ray.get([tenant.ready.remote() for tenant in tenants])
        with pytest.raises(StartError, match="no room for node 0"):
            envloom.make_cluster(Walk, 1, start_timeout=0.5)

        (doomed,) = cluster.worker_nodes
        stats = pool.stats()
        (index,) = [k for k, x in enumerate(stats["nodes"]) if x["node_id"] == doomed.node_id]
        node = core_of(pool).transport._nodes[index]
        launch = node.launch  # a timeout this short would not have let the pool start
        node.launch = dataclasses.replace(
            launch, options=dataclasses.replace(launch.options, start_timeout=0.5)
        )
        try:
            cluster.remove_node(doomed, allow_graceful=False)
            wait_until(lambda: not alive(stats["workers"][index]["pid"]), 60)
            with pytest.raises(envloom.ServerGone, match=f"no room for node {index}"):
                pool.step(zeros(pool))
            node.launch = launch
            for tenant in tenants:
                ray.kill(tenant)
            batch = pool.recv()
            assert batch.truncated.tolist() == [env // 2 == index for env in range(4)]
            assert pool.step(zeros(pool)).valid.all()
            assert {x["node_id"] for x in pool.stats()["nodes"]} == {cluster.head_node.node_id}
            assert len(pool.panics()) == 1
        finally:
            cluster.add_node(num_cpus=2)


@pytest.mark.thorough
def test_an_env_that_cannot_start_says_why(cluster):
    with pytest.raises(envloom.EnvloomError, match="CartPole-v1") as raised:
        envloom.make_cluster("CartPol-v1", 1)
    assert not isinstance(raised.value, ray.exceptions.RayError)
    with pytest.raises(envloom.SpecMismatch, match="env 1 has"):
        envloom.make_cluster([Walk, Echo])


@pytest.mark.thorough
def test_a_node_that_cannot_start_again_says_why(cluster, tmp_path):
    licence = tmp_path / "licence"
    licence.write_text("9")
    with envloom.make_cluster(lambda: Walk(int(licence.read_text())), 1) as pool:
        pool.reset()
        licence.unlink()
        kill(pool, 0, "server_pid")
        with pytest.raises(envloom.ServerGone, match=r"(?s)cannot be started again.*licence"):
            pool.step([0])
        assert len(pool.panics()) == 1


def test_a_learner_joins_by_address_and_its_death_ends_its_servers(cluster):
    done = run_python(f"""
        import os, envloom
        pool = envloom.make_cluster("CartPole-v1", 1, {cluster.address!r})
        print("pids", pool.server_pid, *pool.worker_pids, flush=True)
        os.kill(os.getpid(), 9)
    """)
    assert done.returncode == -signal.SIGKILL, done.stderr
    pids = list(map(int, done.stdout.partition("pids")[2].splitlines()[0].split()))
    assert len(pids) == 2
    wait_until(lambda: not any(map(alive, pids)), 60)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_nodes": 3}, ValueError, "num_nodes: expected an integer from 1 to 2"),
        ({"num_nodes": 2, "num_workers": 1}, ValueError, "num_nodes: expected an integer from 1"),
        ({"address": 6379}, TypeError, "address: expected 'host:port'"),
        ({"address": "127.0.0.1:1"}, ValueError, "that this process is connected to"),
        ({"num_node": 2}, TypeError, "unknown option"),
    ],
)
def test_wrong_arguments_are_refused(cluster, arguments, error, message):
    with pytest.raises(error, match=message):
        envloom.make_cluster(Walk, 2, **arguments)


def test_with_no_address_a_local_ray_listens_on_loopback_and_ends_with_the_pool():
    script = """
        import ipaddress, os, signal, socket
        import envloom, psutil, pytest, ray
        from tests.support import alive, descendants, wait_until

        with pytest.raises(ValueError, match="expected 'host:port'"):
            envloom.make_cluster("CartPole-v1", 2, "no port")
        with socket.socket() as deaf, pytest.raises(envloom.ServerGone, match="cannot reach Ray"):
            deaf.bind(("127.0.0.1", 0))
            envloom.make_cluster("CartPole-v1", 2, "127.0.0.1:%d" % deaf.getsockname()[1])

        saved = []
        signal.signal(signal.SIGTERM, lambda *_: saved.append(len(pool.get_state())))
        with envloom.make_cluster("CartPole-v1", 2, num_nodes=2) as pool:
            pool.reset()
            signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGTERM))
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while len(saved) < 2:
                assert len(pool.get_state([1])) == 1
            signal.signal(signal.SIGTERM, lambda *_: saved.append("after"))
            pids = descendants(os.getpid())
            hosts = {
                end.ip.removeprefix("::ffff:")
                for x in psutil.net_connections() if x.pid in pids
                for end in (x.laddr, x.raddr) if end
            }
            assert hosts and all(ipaddress.ip_address(x).is_loopback for x in hosts), hosts
            assert pool.step([0, 1]).valid.all()
        signal.raise_signal(signal.SIGTERM)
        assert not ray.is_initialized() and saved == [2, 2, "after"]
        wait_until(lambda: not any(map(alive, pids)))
    """
    variables = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        root = Path(__file__).parents[3]
        done = run_python(script, cwd=root, env={**variables, "RAY_TMPDIR": folder, "HOME": folder})
    assert done.returncode == 0, done.stderr

"""Each kind of fault becomes a status on its env's row and one panic, and the rest is exact."""

import logging
import signal

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import envloom
from envloom import Status
from envloom.server.envs.faulty import FAULTS
from envloom.shared.faults.panic_log import MAX_RECENT, REPORTS_PER_SIGNATURE
from envloom.shared.faults.reports import read_report
from envloom.shared.fingerprints import episode_seed, seed_after_a_fault
from envloom.shared.system import private_memory
from tests.support.fault_envs import ACTIONS, Scripted, act, bad_resets, flags, make, undisturbed

IN_STEP = {
    "exception": (Status.PANIC, None, "RuntimeError: a planted exception"),
    "system_exit": (Status.PANIC, None, "SystemExit: 3"),
    "interrupt": (Status.PANIC, None, "KeyboardInterrupt"),
    "unpicklable": (Status.PANIC, None, "holds a lock"),
    "bad_str": (Status.PANIC, None, "Unspeakable: (its __str__ raised)"),
    "huge_message": (Status.PANIC, None, "characters cut"),
    "assertion": (Status.INVARIANT_VIOLATION, None, "AssertionError"),
    "segfault": (Status.CRASH, signal.SIGSEGV, "SIGSEGV"),
    "abort": (Status.CRASH, signal.SIGABRT, "SIGABRT"),
    "exit": (Status.CRASH, None, "exited with code 7"),
    "out_of_memory": (Status.CRASH, signal.SIGKILL, "out-of-memory killer"),
    "nan": (Status.BAD_OUTPUT, None, "NaN"),
    "wrong_shape": (Status.BAD_OUTPUT, None, "(1,)"),
    "infinite_reward": (Status.BAD_OUTPUT, None, "reward: expected a finite"),
}
DEADLY = ["exception", "segfault"]  # one that the worker survives, and one that it does not


@pytest.fixture(scope="module")
def shared_pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with make(fault_reward=-3.0, fault_budget=None, report_dir=folder) as pool:
        yield pool


def after_two_steps(pool):
    """The batch, and how many panics there have been."""
    pool.reset(seed=100)
    pool.step(act(pool))
    return pool.step(act(pool)).copy(), len(pool.panics())


@pytest.mark.parametrize("kind", IN_STEP)
def test_a_fault_in_step_ends_only_its_own_episode(shared_pool, kind):
    pool, (code, number, words) = shared_pool, IN_STEP[kind]
    before, known = after_two_steps(pool)
    batch = pool.step(act(pool, e1=kind))

    assert batch.engine_status.tolist() == [0, code, 0, 0]
    assert batch.rewards.tolist() == [1, -3, 1, 1]
    assert flags(batch, 1) == {"truncated"}
    assert np.array_equal(batch.final_obs[1], before.obs[1])
    assert batch.episode_index[1] == before.episode_index[1] + 1
    assert batch.episode_seed[1] != 101
    assert np.array_equal(batch.obs[1], undisturbed(batch.episode_seed[1], 0))
    for env in (0, 2, 3):
        assert flags(batch, env) == {"valid"}
        assert np.array_equal(batch.obs[env], undisturbed(100 + env, 3))

    [panic] = pool.panics()[known:]
    identity = (1, int(before.episode_index[1]), 101, 2, code)
    assert panic.fingerprint == envloom.panic_fingerprint(*identity)
    assert (panic.signal, panic.last_action, panic.stage) == (number, ACTIONS.index(kind), "step")
    assert words in panic.message
    if kind not in ("exit", "out_of_memory") and code != Status.BAD_OUTPUT:
        assert "fault_envs.py" in panic.traceback
    assert panic.report_path.stat().st_size < 100_000
    report = read_report(panic.report_path)
    assert report.episode.actions[0].tolist() == [0, 0, ACTIONS.index(kind)]
    assert pool.step(act(pool)).valid.all()


@pytest.mark.parametrize("first", DEADLY)
@pytest.mark.parametrize("second", DEADLY)
def test_two_envs_of_one_shard_that_fail_in_one_step_are_each_reported_once(
    shared_pool, first, second
):
    pool = shared_pool
    _, known = after_two_steps(pool)
    batch = pool.step(act(pool, e0=first, e1=second))
    codes = [IN_STEP[first][0], IN_STEP[second][0]]
    assert batch.engine_status.tolist() == [*codes, 0, 0]
    assert [(x.env_id, x.code) for x in pool.panics()[known:]] == list(enumerate(codes))


def test_every_env_crashing_at_once_is_reported_once_each(shared_pool):
    pool = shared_pool
    _, known = after_two_steps(pool)
    batch = pool.step(np.full(4, ACTIONS.index("abort")))
    assert (batch.engine_status == Status.CRASH).all()
    panics = pool.panics()[known:]
    assert sorted(panic.env_id for panic in panics) == [0, 1, 2, 3]
    assert len({panic.signature for panic in panics}) == 1


def test_a_crash_in_a_call_fails_that_call_and_ends_that_episode(shared_pool):
    pool = shared_pool
    _, known = after_two_steps(pool)
    with pytest.raises(envloom.EnvloomError, match="CRASH in 'strike'"):
        pool.call("strike", "segfault", env_ids=[1])
    assert pool.get_attr("steps", env_ids=[0]) == [2]
    batch = pool.step(act(pool))
    assert batch.engine_status.tolist() == [0, Status.CRASH, 0, 0]
    assert np.array_equal(batch.obs[0], undisturbed(100, 3))
    [panic] = pool.panics()[known:]
    assert (panic.env_id, panic.stage) == (1, "call")


def test_a_won_game_stands_when_the_reset_after_it_fails():
    kinds = [name for name, fault in FAULTS.items() if fault.in_reset != Status.TIMEOUT]
    episodes = {f"e{2 * k + 1}": kind for k, kind in enumerate(kinds)}
    with make(fault_budget=None, **bad_resets(1, **episodes)) as pool:
        batch = pool.reset()
        for k, kind in enumerate(kinds):
            last = undisturbed(batch.episode_seed[1], 1)
            batch = pool.step(act(pool, e1="win"))
            assert batch.engine_status.tolist() == [0, FAULTS[kind].in_reset, 0, 0], kind
            assert (batch.rewards[1], flags(batch, 1)) == (10, {"terminated", "valid"})
            assert np.array_equal(batch.final_obs[1], last)
            assert (batch.final_infos[1], batch.infos[1]) == ({"steps": 1}, {"began": True})
            assert np.array_equal(batch.obs[1], undisturbed(episode_seed(0, 1, 2 * k + 2), 0))
            assert np.array_equal(batch.obs[0], undisturbed(episode_seed(0, 0, 0), k + 1))
        seen = [(x.env_id, x.episode_index, x.stage, x.last_action) for x in pool.panics()]
        assert seen == [(1, 2 * k + 1, "reset", None) for k in range(len(kinds))]
        assert pool.stats()["episodes"] == len(kinds)


def test_a_won_game_stands_through_several_deaths_in_its_resets():
    with make(**bad_resets(1, e1="abort", e2="exception", e3="segfault")) as pool:
        pool.reset()
        batch = pool.step(act(pool, e0="win", e1="win"))
        assert batch.engine_status.tolist() == [0, Status.RESET_PANIC, 0, 0]
        assert batch.episode_index.tolist() == [1, 4, 0, 0]
        assert batch.rewards.tolist() == [10, 10, 1, 1]
        assert list(batch.final_infos) == [{"steps": 1}, {"steps": 1}, {}, {}]
        assert [panic.episode_index for panic in pool.panics()] == [1, 2, 3]
        assert pool.stats()["episodes"] == 2


@pytest.mark.parametrize("kind", DEADLY)
def test_a_reset_that_fails_at_first_or_after_a_fault_is_retried(kind):
    with make(**bad_resets(1, e0=kind, e2=kind)) as pool:
        batch = pool.reset(options={"start": 1000.0})
        assert batch.engine_status.tolist() == [0, FAULTS[kind].in_reset, 0, 0]
        assert (batch.obs[:, 1] > 900).all()
        batch = pool.step(act(pool, e1="assertion"))
        assert (batch.engine_status[1], batch.episode_index[1]) == (Status.INVARIANT_VIOLATION, 3)
        assert [panic.stage for panic in pool.panics()] == ["reset", "step", "reset"]
        assert pool.step(act(pool)).valid.all()


@pytest.mark.parametrize("kind", DEADLY)
def test_a_reset_that_always_fails_spends_the_budget(kind):
    with make(fault_budget=3) as pool:
        pool.reset()
        pool.set_attr("every_reset", kind, env_ids=[1])
        with pytest.raises(envloom.FaultBudgetError, match=f"(?s)4 times.*in _{kind}") as caught:
            pool.step(act(pool, e1="win"))
        assert (caught.value.panic.env_id, len(pool.panics())) == (1, 4)
        assert flags(caught.value.batch, 1) == {"terminated", "valid"}
        assert pool.step(act(pool)).engine_status.tolist() == [0, Status.RETIRED, 0, 0]
        pool.set_attr("every_reset", None)
        pool.reset(env_ids=[1])
        assert pool.step(act(pool)).valid.all()


def test_a_clean_episode_renews_the_budget():
    with make(fault_budget=2) as pool:
        pool.reset()
        for name in ("exception", "abort", "win", "nan", "play", "exit"):
            pool.step(act(pool, e2=name))
        with pytest.raises(envloom.FaultBudgetError, match="env 2 has faulted 3 times"):
            pool.step(act(pool, e2="exception"))


def test_on_fault_raise_leaves_the_pool_usable():
    with make(on_fault="raise") as pool:
        pool.reset()
        causes = {"exception": RuntimeError, "unpicklable": type(None), "segfault": type(None)}
        for kind, cause in causes.items():
            with pytest.raises(envloom.EnvPanic, match="envloom replay") as caught:
                pool.step(act(pool, e3=kind))
            assert caught.value.panic == pool.panics()[-1]
            assert caught.value.batch.valid.tolist() == [True, True, True, False]
            assert isinstance(caught.value.__cause__, cause)
        batch = pool.step(act(pool))
        assert batch.valid.all()
        assert np.array_equal(batch.obs[2], undisturbed(2, 4))


def test_on_fault_retire_keeps_the_row_out_through_deaths_and_resets():
    with make(on_fault="retire") as pool:
        pool.reset()
        batch = pool.step(act(pool, e0="exception", e3="abort"))
        assert batch.engine_status.tolist() == [Status.PANIC, 0, 0, Status.CRASH]
        batch = pool.step(act(pool, e0="abort", e1="abort", e3="abort"))
        assert batch.engine_status.tolist() == [Status.RETIRED, Status.CRASH, 0, Status.RETIRED]
        assert (batch.rewards[0], flags(batch, 0)) == (0, set())
        assert np.array_equal(batch.obs[2], undisturbed(2, 2))
        for batch in (pool.reset().copy(), pool.step(act(pool))):
            assert (batch.engine_status == Status.RETIRED).tolist() == [True, True, False, True]
        assert len(pool.panics()) == 3


@pytest.mark.parametrize("autoreset", ["next_step", "disabled"])
def test_a_faulted_row_follows_the_autoreset_mode(autoreset):
    with make(autoreset=autoreset) as pool:
        batch = pool.reset()
        for episode, kind in enumerate(DEADLY):
            last = batch.obs[1].copy()
            batch = pool.step(act(pool, e1=kind))
            assert (batch.engine_status[1], flags(batch, 1)) == (IN_STEP[kind][0], {"truncated"})
            assert np.array_equal(batch.obs[1], last)
            if autoreset == "disabled":
                with pytest.raises(RuntimeError, match=r"envs \[1\] have ended"):
                    pool.step(act(pool))
                batch = pool.reset(env_ids=[1])
            else:
                batch = pool.step(act(pool, e1=kind))  # this action reaches no env
            assert (batch.engine_status[1], flags(batch, 1)) == (Status.OK, set())
            seed = seed_after_a_fault(0, 1, episode + 1)
            assert np.array_equal(batch.obs[1], undisturbed(seed, 0))
        assert np.array_equal(batch.obs[0], undisturbed(0, 2 if autoreset == "disabled" else 4))
        assert len(pool.panics()) == 2


def test_allow_nan_lets_nan_through():
    with make(allow_nan=True) as pool:
        pool.reset()
        batch = pool.step(act(pool, e1="nan"))
        assert np.isnan(batch.obs[1, -1])
        assert batch.valid.all()


def test_an_episode_longer_than_the_journal_gets_a_report_that_says_so():
    with make(journal_size=3) as pool:
        pool.reset()
        for _ in range(3):
            pool.step(act(pool))
        pool.step(act(pool, e0="exception"))
        pool.step(act(pool, e2="exception"))
        fits, too_long = (read_report(panic.report_path) for panic in pool.panics())
    assert (fits.episode.steps, fits.cannot_replay) == (4, None)
    assert too_long.episode is None
    assert "longer than the journal (journal_size=3)" in too_long.cannot_replay


def test_the_log_has_one_warning_per_signature_and_then_counts(caplog):
    with make(fault_budget=None) as pool, caplog.at_level(logging.WARNING, "envloom"):
        pool.reset()
        for _ in range(12):
            pool.step(act(pool, e0="exception"))
        pool.step(act(pool, e3="segfault"))
    first, count, other = caplog.messages
    assert all(
        words in first for words in ("PANIC in step of env 0", "Traceback", "envloom replay")
    )
    assert "fired 10 times" in count
    assert "SIGSEGV" in other


@pytest.mark.thorough
def test_a_bug_that_keeps_firing_takes_bounded_memory_disk_and_log(tmp_path, caplog):
    envs, steps = 200, 60
    with make(Scripted, envs, fault_budget=None, report_dir=tmp_path) as pool:
        pool.reset()
        memory = private_memory(pool.server_pid)
        for _ in range(steps):
            pool.step(np.full(envs, ACTIONS.index("exception")))
        assert private_memory(pool.server_pid) - memory < 32 << 20
        [bug] = pool.stats()["signatures"]
        assert bug["count"] == envs * steps > MAX_RECENT
        assert len(pool.panics()) == MAX_RECENT + 1
    assert len(list(tmp_path.iterdir())) == REPORTS_PER_SIGNATURE
    assert len(caplog.messages) == 5  # at 1, 10, 100, 1,000 and 10,000


@pytest.mark.parametrize("autoreset", ["SameStep", "NextStep"])
def test_a_batched_shard_that_dies_in_the_reset_after_a_fault_does_not_repeat_it(autoreset):
    bad_seeds = {seed_after_a_fault(0, 0, 1): "abort"}

    def vector(size):
        return SyncVectorEnv([lambda: Scripted(bad_seeds)] * size, autoreset_mode=autoreset)

    with make(vector, 2, num_workers=1, batched=True, fault_budget=4) as pool:
        pool.reset()
        batch = pool.step(act(pool, e1="exception"))
        assert (batch.engine_status[1], flags(batch, 1)) == (Status.PANIC, {"truncated"})
        if autoreset == "NextStep":
            batch = pool.step(act(pool))
        assert batch.episode_index.tolist() == [2, 2]
        assert pool.step(act(pool)).valid.all()
        assert [panic.code for panic in pool.panics()] == [Status.PANIC, Status.RESET_PANIC]


def test_different_bad_outputs_have_different_signatures(shared_pool):
    pool = shared_pool
    _, known = after_two_steps(pool)
    for env in ("e0", "e3"):
        for kind in ("nan", "wrong_shape", "infinite_reward"):
            pool.step(act(pool, **{env: kind}))
    signatures = [panic.signature for panic in pool.panics()[known:]]
    assert signatures[:3] == signatures[3:]
    assert len(set(signatures)) == 3

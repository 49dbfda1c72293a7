import os
import signal

import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.shared.spaces.masks import pack_bits, pack_ids
from tests.support import run_cli, wait_until

weiss_sim = pytest.importorskip("weiss_sim")
DECK = weiss_sim.cards.resolve_deck(
    "preset:starter_deck_ws02_v1", rules_profile="approx", card_pool="all"
)
STEP_FIELDS = ("rewards", "terminated", "truncated", "engine_status")
DECISION_FIELDS = ("actor", "decision_kind", "decision_id")


class Direct:
    """weiss-sim by itself, given the pool's episode seeds."""

    def __init__(self, batch, capacity=0, every=0):
        self.size = len(batch)
        self.pool = weiss_sim.EnvPool.new_rl_train(
            self.size,
            deck_lists=[DECK, DECK],
            num_threads=1,
            debug_event_ring_capacity=capacity,
            debug_fingerprint_every_n=every,
        )
        self.stepped = weiss_sim.BatchOutDebug(self.size, capacity)
        self.now = weiss_sim.BatchOutMinimal(self.size)
        self.reset(range(self.size), batch)

    def reset(self, rows, batch):
        rows = list(rows)
        seeds = batch.episode_seed[rows].tolist()
        self.pool.reset_indices_with_episode_seeds_into(rows, seeds, self.now)

    def step(self, actions, batch):
        self.pool.step_debug_into(actions.astype(np.uint32), self.stepped)
        ended = np.flatnonzero(self.stepped.terminated | self.stepped.truncated)
        self.reset(ended.tolist(), batch)
        return ended


def assert_same_decision(batch, direct, layout="minimal", mask_format="dense"):
    now = direct.now
    obs = np.clip(now.obs, -32768, 32767).astype(np.int16) if layout == "minimal_i16" else now.obs
    np.testing.assert_array_equal(batch.obs, obs, strict=True)
    for name in DECISION_FIELDS:
        np.testing.assert_array_equal(getattr(batch, name), getattr(now, name), strict=True)
    if layout == "minimal_nomask":
        assert batch.masks is batch.mask_bits is batch.legal_ids is None
    elif mask_format == "dense":
        np.testing.assert_array_equal(batch.masks, now.masks)
    elif mask_format == "bits":
        np.testing.assert_array_equal(batch.mask_bits, pack_bits(now.masks.view(bool)))
    else:
        ids, offsets = np.zeros(now.masks.size, np.uint16), np.zeros(len(batch) + 1, np.uint32)
        count = direct.pool.legal_action_ids_into(ids, offsets)
        np.testing.assert_array_equal(batch.legal_ids, ids[:count], strict=True)
        np.testing.assert_array_equal(batch.legal_offsets, offsets, strict=True)
        assert pack_ids(now.masks)[0].tolist() == ids[:count].tolist()


@pytest.mark.parametrize(
    ("layout", "mask_format"),
    [
        (layout, form)
        for layout in ("minimal", "minimal_i16", "debug")
        for form in ("dense", "bits", "ids")
    ]
    + [("minimal_nomask", "dense")],
)
@pytest.mark.thorough_cases("minimal-[bi]*", "minimal_i16-[di]*", "debug-[db]*")
def test_fields_equal_the_engines_own(layout, mask_format):
    debug = {"event_capacity": 8, "fingerprint_every": 3} if layout == "debug" else {}
    rng = np.random.default_rng(0)
    options = {"layout": layout, "mask_format": mask_format, **debug}
    with envloom.make("weiss", 7, num_workers=3, seed=5, **options) as pool:
        batch = pool.reset()
        direct, games = Direct(batch, *debug.values()), 0
        for _ in range(350):
            assert_same_decision(batch, direct, layout, mask_format)
            actions = envloom.sample_legal(direct.now.masks.view(bool), rng=rng)
            batch = pool.step(actions)
            ended, stepped = direct.step(actions, batch), direct.stepped
            games += len(ended)
            for name in STEP_FIELDS:
                np.testing.assert_array_equal(
                    getattr(batch, name), getattr(stepped, name), strict=True
                )
            for name in ("main_move_action", "main_pass_action"):
                np.testing.assert_array_equal(batch.columns[name], getattr(stepped, name))
            if layout != "minimal_i16":
                np.testing.assert_array_equal(batch.final_obs[ended], stepped.obs[ended])
            if debug:
                assert_same_debug_fields(batch, stepped, ended, mask_format)
        assert games >= 5
        assert pool.obs_fingerprints().tolist() == direct.pool.obs_fingerprint_batch().tolist()
        assert pool.state_fingerprints().tolist() == direct.pool.state_fingerprint_batch().tolist()
        assert (
            pool.events_fingerprints().tolist() == direct.pool.events_fingerprint_batch().tolist()
        )


def assert_same_debug_fields(batch, stepped, ended, mask_format):
    for name in ("reward_components", "event_counts", "event_codes", "events_fingerprint"):
        np.testing.assert_array_equal(getattr(batch, name), getattr(stepped, name), strict=True)
    codes = stepped.event_codes[0, : stepped.event_counts[0]].tolist()
    assert [event.type_id for event in batch.events(0)] == codes
    going = np.setdiff1d(np.arange(len(batch)), ended)  # the others show their next game
    assert batch.state_fingerprint[going].tolist() == stepped.state_fingerprint[going].tolist()
    if mask_format == "dense":
        assert batch.mask_fingerprint[going].tolist() == stepped.mask_fingerprint[going].tolist()


@pytest.mark.thorough
def test_a_thousand_games_have_no_illegal_action():
    rng = np.random.default_rng(1)
    with envloom.make("weiss", 256, seed=0, check_actions=True) as pool:
        batch, games = pool.reset(), 0
        while games < 1000:
            batch = pool.step(envloom.sample_legal(batch, rng=rng))
            assert batch.valid.all() and not batch.engine_status.any()
            games += batch.terminated.sum()
            won = np.flatnonzero(batch.terminated)
            assert (batch.seat_rewards[won, batch.last_actor[won]] == batch.rewards[won]).all()
        assert pool.panics() == []


def play(steps, kill_at=(), **options):
    rng, seen = np.random.default_rng(2), []
    with envloom.make("weiss", 6, seed=3, **options) as pool:
        batch = pool.reset()
        for step in range(steps):
            if step in kill_at:
                os.kill(pool.worker_pids[0], signal.SIGKILL)
                wait_until(lambda step=step: len(pool.panics()) > kill_at.index(step))
            batch = pool.step(envloom.sample_legal(batch, rng=rng))
            seen.append((batch.obs.tobytes(), batch.rewards.tobytes(), batch.valid.tobytes()))
        return seen, pool.stats()


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_games_depend_on_neither_the_sharding_nor_a_killed_worker(autoreset):
    alone, stats = play(500, num_workers=1, autoreset=autoreset)
    assert stats["episodes"] >= 6
    assert play(500, kill_at=[20, 400], num_workers=2, autoreset=autoreset)[0] == alone


def test_a_forbidden_action_costs_one_game_and_replays():
    with envloom.make("weiss", 4, seed=0, num_workers=2, check_actions=True) as pool:
        batch = pool.reset()
        for _ in range(5):
            batch = pool.step(batch.masks.argmax(axis=1))
        actions = batch.masks.argmax(axis=1)
        actions[3] = batch.masks[3].argmin()
        batch = pool.step(actions)
        assert batch.engine_status.tolist() == [0, 0, 0, Status.ACTION_ERROR]
        assert batch.episode_index.tolist() == [0, 0, 0, 1]
        (panic,) = pool.panics()
    assert run_cli("replay", panic.report_path).returncode == 0


def test_a_fault_that_the_engine_reports_passes_through():
    with envloom.make("weiss", 2, seed=0) as pool:
        batch = pool.reset()
        actions = batch.masks.argmax(axis=1)
        actions[1] = batch.masks[1].argmin()
        batch = pool.step(actions)
        assert batch.rewards.tolist() == [0, -1] and batch.truncated.tolist() == [False, True]
        assert batch.engine_status.tolist() == [0, Status.ACTION_ERROR]
        assert batch.valid.tolist() == [True, False]
        (panic,) = pool.panics()
    assert run_cli("replay", panic.report_path).returncode == 0


@pytest.mark.parametrize("limit", [{"max_decisions": 9}, {"max_ticks": 30}], ids=str)
def test_a_game_that_the_engine_closes_at_its_limit_is_not_bootstrapped_from(limit):
    with envloom.make("weiss", 2, seed=0, start_method="inline", env_kwargs=limit) as pool:
        pool.reset()
        rollout = pool.rollout(lambda batch, rng: batch.masks.argmax(axis=1), 40)
        assert rollout.truncated.any() and rollout.valid.all()
        np.testing.assert_equal(rollout.terminated, ~rollout.next_masks.any(axis=2))
        np.testing.assert_equal(rollout.terminated, rollout.next_actor < 0)


def test_a_timeout_costs_both_seats_and_a_move_without_progress_only_its_own():
    rewards = '{"terminal_timeout": -0.5, "enable_shaping": true, "no_progress_penalty": 0.25}'
    kwargs, penalties = {"max_decisions": 30, "reward_json": rewards}, 0
    with envloom.make("weiss", 4, seed=0, env_kwargs=kwargs, start_method="inline") as pool:
        batch = pool.reset()
        for step in range(30):
            batch = pool.step(envloom.sample_legal(batch, rng=step))
            others = batch.seat_rewards[range(4), 1 - batch.last_actor]
            penalties += (idle := batch.rewards == -0.25).sum()
            assert not others[idle].any()
        assert penalties and batch.truncated.all() and (batch.seat_rewards == -0.5).all()


@pytest.mark.parametrize(
    ("kwargs", "refused", "fitting"),
    [
        ({"output_masks": False}, {}, {"layout": "minimal_nomask"}),
        ({"debug_event_ring_capacity": 4}, {"event_capacity": 8}, {"layout": "debug"}),
    ],
)
def test_the_engines_own_options_work_or_are_refused_at_the_start(kwargs, refused, fitting):
    options = {"seed": 0, "start_method": "inline"}
    with pytest.raises(envloom.EnvloomError, match=next(iter(kwargs))):
        envloom.make("weiss", 1, env_kwargs=kwargs, **options, **refused)
    with (
        envloom.make("weiss", 1, **options) as plain,
        envloom.make("weiss", 1, env_kwargs=kwargs, **options, **fitting) as pool,
    ):
        actions, _ = plain.reset().masks.argmax(1), pool.reset()
        assert np.array_equal((batch := pool.step(actions)).obs, plain.step(actions).obs)
        assert batch.valid.all()


def test_the_engine_writes_straight_into_the_slot():
    from envloom.server.shards.batched.weiss import _share

    engine, obs = weiss_sim.BatchOutMinimal(2), np.zeros_like(weiss_sim.BatchOutMinimal(2).obs)
    assert not _share(obs.astype(np.int64), engine.obs) and not _share(obs[:1], engine.obs)
    assert _share(obs, engine.obs) and np.shares_memory(obs, engine.obs)

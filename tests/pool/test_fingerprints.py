"""Fingerprints in a batch and on demand hash what the manual says that they hash."""

import numpy as np
import pytest

import envloom
from envloom import hash_bytes
from envloom.server.envs.leduc import CALL, LeducPoker
from envloom.shared.events import events_fingerprint


@pytest.mark.parametrize(("mode", "workers"), [("same_step", 1), ("next_step", 2)])
def test_every_nth_step_has_the_fingerprints_of_a_direct_loop(mode, workers):
    options = {"autoreset": mode, "num_workers": workers, "layout": "debug", "seed": 0}
    games, over = [LeducPoker(), LeducPoker()], [False, False]
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    with envloom.make("envloom/Leduc-v0", 2, fingerprint_every=3, **options) as pool:
        assert not pool.reset().state_fingerprint.any()
        for step in range(1, 31):
            expected = []
            for i, game in enumerate(games):
                game.events.clear()
                events = []
                waited = over[i]
                if not waited:
                    over[i] = game.step(CALL)[2]
                    events = game.events.export()
                if waited or (over[i] and mode == "same_step"):
                    game.reset()
                    over[i], events = False, events + game.events.export()
                state, mask = game.state_bytes(), game.action_masks().tobytes()
                expected.append([hash_bytes(state), events_fingerprint(events), hash_bytes(mask)])
            expected = np.array(expected, np.uint64).T

            batch = pool.step([CALL, CALL])
            filled = [batch.state_fingerprint, batch.events_fingerprint, batch.mask_fingerprint]
            assert np.array_equal(filled, expected * (step % 3 == 0)), step
            assert np.array_equal(pool.state_fingerprints(), expected[0])
            assert np.array_equal(pool.events_fingerprints(), expected[1])
        assert not pool.reset().state_fingerprint.any()


def test_without_state_bytes_the_state_is_the_observation():
    with envloom.make("CartPole-v1", 3, num_workers=2, fingerprint_every=1) as pool:
        pool.reset()
        for _ in range(15):  # past the end of an episode
            batch = pool.step([1, 1, 1])
            expected = np.array([hash_bytes(row.tobytes()) for row in batch.obs], np.uint64)
            for found in (
                batch.state_fingerprint,
                pool.state_fingerprints(),
                pool.obs_fingerprints(),
            ):
                assert found.dtype == np.uint64
                assert np.array_equal(found, expected)
            assert not batch.mask_fingerprint.any()
        assert batch.episode_index.all()


def test_fingerprints_on_demand_need_no_option():
    game = LeducPoker()
    game.reset(seed=4)
    with envloom.make("envloom/Leduc-v0", 1, seed=4) as pool:
        assert pool.reset().state_fingerprint is None
        assert pool.state_fingerprints().tolist() == [hash_bytes(game.state_bytes())]
        assert pool.events_fingerprints().tolist() == [events_fingerprint(game.events.export())]

"""A recurrent policy in a rollout equals the same policy under `step`, bit for bit."""

import os
import pickle
import signal

import numpy as np
import pytest

import envloom
from tests.support.rollouts import assert_rollout_is, stepped


def remembering(batch, rng, state):
    hidden = np.tanh(np.where(batch.is_first[:, None], 0, state["hidden"]) * 0.9 + batch.obs)
    state["steps"] += 1  # in place, which must not reach the state that a new worker starts from
    return (hidden[:, 2] > 0).astype(int), {"hidden": hidden}, state | {"hidden": hidden}


def blank(rows):
    return {"hidden": np.zeros((rows, 4), np.float32), "steps": np.zeros(rows, int)}


def dying(folder):
    def policy(batch, rng, state):
        result = remembering(batch, rng, state)
        mark = folder / f"{batch.env_id[0]}-{state['steps'][0]}"
        if state["steps"][0] in (1, 6, 31) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return policy


def under_step(pool, steps):
    state = blank(pool.num_envs)

    def policy(batch, rng):
        actions, _, following = remembering(batch, rng, state)
        state.update(following)
        return actions

    return stepped(pool, pool.reset(seed=0), policy, steps)[0], state


@pytest.fixture(scope="module")
def pool():
    with envloom.make("CartPole-v1", 4, num_workers=2, env_kwargs={"max_episode_steps": 9}) as pool:
        yield pool


@pytest.mark.parametrize("where", ["workers", "learner", "dying workers"])
def test_rollouts_that_pass_the_state_on_equal_stepping(pool, where, tmp_path):
    entries, last = under_step(pool, 40)
    pool.reset(seed=0)
    policy, state = dying(tmp_path) if "dying" in where else remembering, blank(4)
    given, restarts = state, pool.stats()["restarts"]
    for start, stop in (0, 25), (25, 26), (26, 40):
        rollout = pool.rollout(policy, stop - start, state=state, where=where.split()[-1])
        assert_rollout_is(rollout, entries[start:stop])
        state = pickle.loads(pickle.dumps(rollout.copy())).state
    np.testing.assert_equal(state, last)
    np.testing.assert_equal(given, blank(4))
    assert pool.stats()["restarts"] - restarts == 6 * ("dying" in where)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    cell = torch.nn.GRUCell(4, 3)

    def policy(batch, rng, hidden):
        hidden = cell(batch.torch().obs, hidden)
        return hidden.argmax(1) % 2, None, hidden

    with envloom.make("CartPole-v1", 2, num_workers=1, start_method="inline") as pool:
        pool.reset()
        rollout, expected = pool.rollout(policy, 5, state=torch.zeros(2, 3)), torch.zeros(2, 3)
    for obs in rollout.torch().obs:
        expected = cell(obs, expected)
    assert torch.equal(rollout.state, expected)


@pytest.mark.parametrize("where", ["workers", "learner"])
@pytest.mark.parametrize(
    ("state", "returned", "words"),
    [
        ([0.0] * 4, None, "expected an array or a dict"),
        (np.zeros(3), None, r"state: expected numbers for 4 rows .* \(3,\)"),
        (np.zeros(4), lambda a, s: (a, s), r"must return \(actions, extras, state\)"),
        (np.zeros(4), lambda a, s: (a, {}, s[:, None]), r"expected float64 of shape \(\d,\)"),
        (np.zeros(4), lambda a, s: (a, {}, np.float32(s)), "the policy returned float32"),
        ({"h": np.zeros(4)}, lambda a, s: (a, {}, {}), r"expected the keys \['h'\]"),
    ],
)
def test_a_wrong_state_is_refused_and_the_pool_goes_on(pool, where, state, returned, words):
    pool.reset()
    with pytest.raises((TypeError, ValueError), match=words):
        pool.rollout(
            lambda batch, rng, s: returned(np.zeros(len(batch), int), s),
            3,
            state=state,
            where=where,
        )
    assert pool.step([0] * 4).episode_length.tolist() == [1] * 4

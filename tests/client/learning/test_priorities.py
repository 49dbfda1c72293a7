import numpy as np
import pytest

import envloom


@pytest.fixture(scope="module")
def rollout():
    with envloom.make("CartPole-v1", 2, start_method="inline", seed=0) as pool:
        pool.reset()
        return pool.rollout(np.zeros((20, 2), int), 20).copy()


def store_of(rollout, capacity):
    store = envloom.TransitionStore(capacity)
    store.add(rollout)
    return store


def shares(sample, count):
    return np.bincount(sample.index, minlength=count) / len(sample.index)


@pytest.mark.parametrize("capacity", [40, 2000])
def test_chances_and_weights_follow_the_priorities(rollout, capacity):
    store, priorities = store_of(rollout, capacity), np.arange(40.0) % 5
    store.sample(1, alpha=0.5)  # the first draw below is from sums that were updated
    store.prioritize(np.arange(40), priorities)
    for alpha, beta in (0.5, 1), (2, 0.4):
        sample = store.sample(40_000, 0, alpha=alpha, beta=beta)
        chances = priorities**alpha / (priorities**alpha).sum()
        np.testing.assert_allclose(shares(sample, 40), chances, atol=0.004)
        weights = chances[sample.index] ** -beta
        np.testing.assert_allclose(sample.weights, weights / weights.max(), rtol=1e-6)
        np.testing.assert_equal(sample.obs, store.export().obs[sample.index])
    assert store.sample(1).weights is None and len(store.sample(0, alpha=1).weights) == 0


def test_a_new_transition_has_the_highest_priority_and_not_that_of_its_slot(rollout):
    store = store_of(rollout, 60)
    store.prioritize(np.arange(40), [4.0] + [1.0] * 39)
    store.add(rollout)
    store.prioritize(np.arange(20), 0.0)  # these have been overwritten
    expected = np.repeat([0, 1, 4, 4], 20) / 180
    np.testing.assert_allclose(shares(store.sample(40_000, 0, alpha=1), 80), expected, atol=0.003)


def test_a_loss_is_taken_as_it_is(rollout):
    torch = pytest.importorskip("torch")
    store, loss = store_of(rollout, 40), torch.ones(40, requires_grad=True)
    store.prioritize(torch.arange(40), (loss * (torch.arange(40) == 7)).bfloat16())
    assert set(store.sample(50, alpha=1).index) == {7}


def test_bad_priorities_are_refused_and_change_nothing(rollout):
    store = store_of(rollout, 40)
    for index, priorities in [
        *(([0, 1], [0, bad]) for bad in (np.nan, np.inf, -1)),
        *(([0, bad], [0, 0]) for bad in (40, -1, 0.5)),
        ([0, 1], [[0], [0]]),
    ]:
        with pytest.raises((TypeError, ValueError), match=r"expected .* but received"):
            store.prioritize(index, priorities)
    assert len(set(store.sample(1000, 0, alpha=1).index)) == 40
    for options in {"alpha": -1}, {"alpha": np.nan}, {"beta": 2}:
        with pytest.raises(ValueError, match="expected a number from 0"):
            store.sample(1, **options)
    store.prioritize(np.arange(40), 0)
    with pytest.raises(ValueError, match="all are 0"):
        store.sample(1, alpha=1)

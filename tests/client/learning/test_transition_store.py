import base64
import copy
import errno
import functools
import itertools
import json
import os
import pickle
import struct
import sys
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from blake3 import blake3
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.wrappers import FrameStackObservation

import envloom
from envloom.client.learning.sampling import sample_legal
from envloom.client.learning.transition_store import TransitionStore
from envloom.server.envs.leduc import LeducPoker
from envloom.server.envs.swarm import Swarm
from envloom.shared import system
from envloom.shared.spaces.leaves import entry_of, map_tree, tree_leaves

# Written by format version 1. Every later release must still open it: never regenerate it.
VERSION_1 = base64.b64decode(
    "RU5WTE9PTVQBAAAAcQIAAHsiY2FwYWNpdHkiOiAyLCAicm93cyI6IDIsICJ0cmVlIjogeyJkaWN0IjogW1sib2JzIiwg"
    "eyJkaWN0IjogW1siYXQiLCB7ImR0eXBlIjogIjxpOCIsICJzaGFwZSI6IFsxXX1dLCBbImNsb2NrIiwgeyJ0dXBsZSI6"
    "IFt7ImR0eXBlIjogIjxpOCIsICJzaGFwZSI6IFtdfV19XV19XSwgWyJhY3RvciIsIHsiZHR5cGUiOiAifGkxIiwgInNo"
    "YXBlIjogW119XSwgWyJhY3Rpb25zIiwgeyJkaWN0IjogW1sic3RyaWRlIiwgeyJkdHlwZSI6ICI8aTgiLCAic2hhcGUi"
    "OiBbXX1dXX1dLCBbInJld2FyZHMiLCB7ImR0eXBlIjogIjxmNCIsICJzaGFwZSI6IFtdfV0sIFsidGVybWluYXRlZCIs"
    "IHsiZHR5cGUiOiAifGIxIiwgInNoYXBlIjogW119XSwgWyJ0cnVuY2F0ZWQiLCB7ImR0eXBlIjogInxiMSIsICJzaGFw"
    "ZSI6IFtdfV0sIFsibmV4dF9vYnMiLCB7ImRpY3QiOiBbWyJhdCIsIHsiZHR5cGUiOiAiPGk4IiwgInNoYXBlIjogWzFd"
    "fV0sIFsiY2xvY2siLCB7InR1cGxlIjogW3siZHR5cGUiOiAiPGk4IiwgInNoYXBlIjogW119XX1dXX1dLCBbIm5leHRf"
    "YWN0b3IiLCB7ImR0eXBlIjogInxpMSIsICJzaGFwZSI6IFtdfV0sIFsibmV4dF9tYXNrcyIsIHsiZHR5cGUiOiAifGIx"
    "IiwgInNoYXBlIjogWzNdfV1dfX0MAAAAAAAAAA0AAAAAAAAAAQAAAAAAAAACAAAAAAAAAAAAAQAAAAAAAAACAAAAAAAA"
    "AAAAgD8AAABAAAEAAA0AAAAAAAAADwAAAAAAAAACAAAAAAAAAAMAAAAAAAAAAAABAAEAAQGPX1Ummxi8UCgQtjZjebzj"
    "bhheX6f0kGIE/5SchdFlYA=="
)


class Walk(gymnasium.Env):
    """Each observation follows from the last and the action, so a wrong pairing shows."""

    observation_space = Dict(at=Box(0, 10**6, (1,), np.int64), clock=Tuple([Discrete(9)]))
    action_space = Dict(stride=Discrete(3, start=1))

    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.clock = int(self.np_random.integers(10**5)), 0
        return self.observe(), {}

    def step(self, action):
        self.at += int(action["stride"])
        self.clock += 1
        if self.clock == self.fail_at:
            raise RuntimeError("fell over")
        return self.observe(), float(action["stride"]), self.at % 5 == 0, self.clock == 4, {}

    def observe(self):
        return {"at": np.array([self.at]), "clock": (self.clock,)}

    def action_masks(self):
        return np.arange(3) != self.at % 3


def assert_true_successors(store):
    rows = store.export()
    at, next_at = rows.obs["at"][:, 0], rows.next_obs["at"][:, 0]
    np.testing.assert_equal(next_at, at + rows.actions["stride"])
    np.testing.assert_equal(rows.next_obs["clock"][0], rows.obs["clock"][0] + 1)
    np.testing.assert_equal(rows.rewards, rows.actions["stride"])
    np.testing.assert_equal(rows.terminated, next_at % 5 == 0)
    np.testing.assert_equal(rows.truncated, rows.next_obs["clock"][0] == 4)
    np.testing.assert_equal(rows.next_masks, np.arange(3) != next_at[:, None] % 3)


def play(pool, store, steps, batch=None):
    """Step with random actions, and return the number of valid rows."""
    if batch is None:
        batch = pool.reset()
    store.add(batch)
    valid = 0
    for step in range(steps):
        actions = sample_legal(batch, rng=step)
        batch = pool.step(actions)
        store.add(batch)
        valid += int(batch.valid.sum())
    return valid


def walks(**options):
    options = {"seed": 0, "start_method": "inline"} | options
    workers = {} if options["start_method"] == "inline" else {"num_workers": 2}
    return envloom.make(Walk, 4, **workers, **options)


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
@pytest.mark.parametrize("mask_format", ["dense", "bits", "ids"])
def test_each_observation_is_paired_with_its_true_successor(autoreset, mask_format):
    store = TransitionStore(1000)
    with walks(autoreset=autoreset, mask_format=mask_format) as pool:
        assert play(pool, store, 20) == len(store)
    assert store.export().terminated.any() and store.export().truncated.any()
    assert_true_successors(store)


def test_faulted_steps_are_left_out():
    store = TransitionStore(1000)
    with walks(env_kwargs={"fail_at": 3}, fault_budget=None) as pool:
        assert play(pool, store, 12) == len(store) < 4 * 12
    assert_true_successors(store)


@pytest.mark.parametrize("autoreset", ["same_step", "disabled"])
def test_a_partial_reset_adds_nothing_and_loses_nothing(autoreset):
    store, actions = TransitionStore(1000), {"stride": [1, 2, 3, 1]}
    with walks(autoreset=autoreset) as pool:
        store.add(pool.reset())
        for step in range(12):
            batch = pool.step(actions)
            store.add(batch, actions)
            ended = np.flatnonzero(batch.terminated | batch.truncated).tolist()
            store.add(pool.reset(env_ids=sorted({step % 4, *ended})))
    assert len(store) == 4 * 12
    assert_true_successors(store)


@pytest.mark.parametrize("told", ["nothing", "in add", "in record_actions"])
def test_ready_first_rows_find_their_own_actions(told):
    store, valid = TransitionStore(1000), 0
    with walks(batch_size=2, start_method="fork") as pool:
        batch = pool.reset()
        store.add(batch)
        for step in range(30):
            actions = sample_legal(batch, rng=step)
            if told == "in record_actions":
                store.record_actions(batch, actions)
            pool.send(actions, batch.env_id)
            batch = pool.recv()
            store.add(batch, actions if told == "in add" else None)
            valid += int(batch.valid.sum())
    assert len(store) == valid >= 30
    assert_true_successors(store)


def test_one_store_follows_several_pools():
    store = TransitionStore(1000)
    with walks() as one, walks(seed=9) as other:
        batches = {pool: pool.reset() for pool in (one, other)}
        for step in range(6):
            for pool, batch in batches.items():
                store.add(batch)
                batches[pool] = pool.step(sample_legal(batch, rng=step))
    assert len(store) == 2 * 4 * 5
    assert_true_successors(store)


def test_agents_are_followed_from_birth_to_death():
    store, expected, env = TransitionStore(1000), Counter(), Swarm()
    obs, _ = env.reset(seed=0)
    with envloom.make(Swarm, 1, seed=0) as pool:
        batch = pool.reset()
        store.add(batch)
        while env.agents:
            drawn = sample_legal(batch, rng=len(store))
            rows = np.flatnonzero(batch.needs_action).tolist()
            actions = {(0, row): {key: drawn[key][row] for key in drawn} for row in rows}
            batch = pool.step(actions)
            store.add(batch, actions)
            acted = {env.possible_agents[row]: actions[0, row] for row in rows}
            following, _, died, _, _ = env.step(acted)
            expected.update((obs[a].tobytes(), following[a].tobytes(), died[a]) for a in acted)
            obs = following
    kept = store.export()
    triples = zip(kept.obs, kept.next_obs, kept.terminated, strict=True)
    assert Counter((a.tobytes(), b.tobytes(), bool(end)) for a, b, end in triples) == expected


def test_a_game_records_who_acted_and_who_is_next():
    store = TransitionStore(1000)
    with envloom.make(LeducPoker, 2, num_workers=1, seed=0) as pool:
        play(pool, store, 20)
    rows = store.export()
    np.testing.assert_equal(rows.actor, rows.obs[:, 6])
    np.testing.assert_equal(rows.next_actor, np.where(rows.terminated, -1, rows.next_obs[:, 6]))


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_game_keeps_every_seats_reward_and_the_return_of_the_seat_that_acted(n_step):
    store, paid, ended = TransitionStore(1000, n_step=n_step, gamma=0.5), [], []
    with envloom.make(LeducPoker, 1, start_method="inline", seed=0) as pool:
        store.add(batch := pool.reset())
        for step in range(60):
            store.add(batch := pool.step(sample_legal(batch, rng=step)))
            paid.append(batch.seat_rewards[0].copy())
            ended.append(bool(batch.terminated[0]))
    expected = np.zeros((60, 2))
    for first in range(60):
        for step in range(first, min(first + n_step, 60)):
            expected[first] += 0.5 ** (step - first) * paid[step]
            if ended[step]:
                break
    rows = store.export()
    assert expected.any()
    np.testing.assert_equal(rows.seat_rewards, expected)
    np.testing.assert_equal(rows.rewards, expected[np.arange(60), rows.actor])


class ClosedByTheClock(Walk):
    def action_masks(self):
        return np.full(3, self.clock < 4)


def test_a_time_limit_that_leaves_no_legal_action_is_not_bootstrapped_from():
    store = TransitionStore(1000)
    with envloom.make(ClosedByTheClock, 4, start_method="inline", seed=0) as pool:
        play(pool, store, 20)
    rows = store.export()
    assert (rows.truncated & (rows.next_obs["at"][:, 0] % 5 > 0)).any()
    assert rows.terminated[rows.truncated].all() and not rows.discount[rows.truncated].any()


def by_entity(space, ids, batched):
    actions = envloom.ActionMap(space)
    actions.submit(ids, batched)
    actions.update()
    return actions


def from_sizes(space, batched, rows):
    actions = envloom.ActionMap(discrete_branches=[4] * len(tree_leaves(batched)))
    actions.submit([0, 1], discrete=np.stack(tree_leaves(batched), axis=1))
    actions.update()
    return actions


FORMS = {
    "arrays": lambda space, batched, rows: batched,
    "lists": lambda space, batched, rows: map_tree(np.ndarray.tolist, batched),
    "narrow": lambda space, batched, rows: map_tree(np.int8, batched),
    "whole floats": lambda space, batched, rows: map_tree(np.float32, batched),
    "by env id": lambda space, batched, rows: {1: rows[1], 0: rows[0]},
    "by pair": lambda space, batched, rows: {(1, 0): rows[1], (0, 0): rows[0]},
    "map by env id": lambda space, batched, rows: by_entity(space, [0, 1], batched),
    "map by pair": lambda space, batched, rows: by_entity(space, [(0, 0), (1, 0)], batched),
    "map from sizes": from_sizes,
    "rows or stacked parts": lambda space, batched, rows: (
        np.array(batched) if isinstance(space, Tuple) else rows
    ),
}


class Echo(gymnasium.Env):
    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "batched"),
    [
        (Discrete(4), np.array([3, 1])),
        (Tuple([Discrete(4)] * 2), (np.array([3, 1]), np.array([0, 2]))),
        (
            Dict(a=Discrete(4), b=Tuple([Discrete(4)])),
            {"a": np.array([3, 1]), "b": (np.arange(2),)},
        ),
    ],
    ids=["flat", "tuple", "dict"],
)
def test_the_store_takes_every_form_of_actions_that_step_takes(space, batched):
    rows = [entry_of(batched, row) for row in range(2)]
    with envloom.make(Echo, 2, num_workers=1, env_kwargs={"space": space}) as pool:
        for name, form in FORMS.items():
            store, actions = TransitionStore(9), form(space, batched, rows)
            store.add(pool.reset())
            store.add(pool.step(actions), actions)
            kept = store.export()
            np.testing.assert_equal((kept.actions, kept.next_obs), (batched, batched), name)
            assert {leaf.dtype.name for leaf in tree_leaves(kept.actions)} == {"int64"}, name


def test_a_refused_batch_changes_nothing():
    store = TransitionStore(1000)
    with walks() as pool, envloom.make("CartPole-v1", 4, start_method="inline") as other:
        store.add(pool.reset())
        for wrong in other.reset(), other.rollout(np.zeros((2, 4), int), 2), None:
            with pytest.raises((TypeError, ValueError), match=r"expected .* but received"):
                store.add(wrong)
        store.add(pool.step({"stride": [1, 2, 3, 1]}))
    assert len(store) == 4
    assert_true_successors(store)


@pytest.mark.parametrize(
    "options",
    [{"n_step": 0}, {"gamma": 1.1}, {"gamma": np.nan}, {"frame_stack": 0}, {"frame_stack": 3}],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with walks() as pool, pytest.raises(ValueError, match=f"{next(iter(options))}: expected"):
        TransitionStore(9, **options).add(pool.reset())


def test_a_store_that_will_outgrow_memory_says_so_at_its_first_batch(monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 10**6)
    with walks() as pool:
        TransitionStore(1000).add(pool.reset())
        with pytest.warns(RuntimeWarning, match="100,000 such transitions takes") as caught:
            TransitionStore(100_000).add(pool.reset())
    assert caught[0].filename == __file__


def test_ctrl_c_at_any_line_leaves_all_of_an_add_or_none():
    with walks() as pool:
        batches = [pool.reset().copy()]
        batches += [pool.step({"stride": [1, 2, 3, 1]}).copy() for _ in range(5)]
    full, states = TransitionStore(6, n_step=2), []
    for batch in batches[:3]:
        full.add(batch)
    growing = copy.deepcopy(full)
    for batch in batches[2:]:
        growing.add(batch)
        states.append(pickle.dumps(vars(growing.export())))

    def interrupt(frame, event, _):
        nonlocal left
        left -= event == "line"
        if not left:
            raise KeyboardInterrupt
        return interrupt if "learning" in frame.f_code.co_filename else None

    seen, tracer = set(), sys.gettrace()
    for line in itertools.count(1):
        store, left = copy.deepcopy(full), line
        sys.settrace(interrupt)
        try:
            store.add(batches[3])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        seen.add(pickle.dumps(vars(store.export())))
        for batch in batches[3:]:
            store.add(batch)
        assert pickle.dumps(vars(store.export())) == states[-1]
    assert seen == set(states[:2])


def test_samples_are_tensors_on_another_device():
    torch = pytest.importorskip("torch")
    store = TransitionStore(9, "meta")
    with walks() as pool:
        play(pool, store, 2)
    sample = store.sample(5, alpha=1)
    for leaf in sample.obs["at"], sample.actions["stride"], sample.discount, sample.weights:
        assert (type(leaf), leaf.device.type, len(leaf)) == (torch.Tensor, "meta", 5)


@pytest.mark.parametrize("capacity", [3, 10, 1000])
def test_the_latest_transitions_survive_a_save_and_more_can_follow(tmp_path, capacity):
    store, everything = TransitionStore(capacity), TransitionStore(1000)
    for each in store, everything:
        with walks() as pool:
            play(pool, each, 7)
    store.save(tmp_path / "store")
    loaded = TransitionStore.load(tmp_path / "store")
    assert loaded.capacity == capacity
    np.testing.assert_equal(vars(loaded.export()), vars(store.export()))
    np.testing.assert_equal(loaded.export().obs["at"], everything.export().obs["at"][-capacity:])
    with walks() as pool:
        play(pool, loaded, 1)
    assert len(loaded) == min(capacity, 32)
    assert_true_successors(loaded)


def stacked_store():
    store = TransitionStore(10, n_step=3, gamma=0.5, frame_stack=2)
    with walks(wrappers=[functools.partial(FrameStackObservation, stack_size=2)]) as pool:
        store.add(pool.reset())
        for _ in range(7):
            store.add(pool.step({"stride": [1, 2, 3, 1]}))
    store.prioritize([20, 21], [7.0, 0.0])
    return store


class TestSavedFiles:
    @pytest.fixture
    def path(self, tmp_path):
        (tmp_path / "store").write_bytes(VERSION_1)
        return tmp_path / "store"

    def test_version_1_still_opens(self, path):
        store = TransitionStore.load(path)
        assert (store.capacity, store.export().obs["at"].tolist()) == (2, [[12], [13]])
        assert_true_successors(store)

    @pytest.mark.parametrize(
        "name", ["bfcccb5.transitions", "52c0a8b.transitions", "52c0a8b.pickle"]
    )
    def test_a_store_of_a_release_opens_whole(self, name):
        """Each release wrote its file from the same play. Never regenerate them."""
        path = Path(__file__).with_name(name)
        if path.suffix == ".pickle" and np.__version__ < "2":
            pytest.skip("it holds NumPy 2's arrays")
        is_pickle = path.suffix == ".pickle"
        loaded = pickle.loads(path.read_bytes()) if is_pickle else TransitionStore.load(path)
        store = TransitionStore(10)
        with walks() as pool:
            play(pool, store, 7)
        assert (loaded.capacity, len(loaded)) == (10, 10)
        np.testing.assert_equal(vars(loaded.export()), vars(store.export()) | {"index": range(10)})
        with walks() as pool:
            play(pool, loaded, 1)
        assert_true_successors(loaded)

    def test_a_game_of_version_1_goes_on_with_its_other_seats_rewards_unknown(self):
        store = TransitionStore.load(Path(__file__).with_name("52c0a8b-game.transitions"))
        assert (len(store), store.export().seat_rewards) == (6, None)
        with envloom.make(LeducPoker, 2, start_method="inline", seed=0) as pool:
            play(pool, store, 2)
        rows = store.export()
        np.testing.assert_equal(rows.seat_rewards[np.arange(10), rows.actor], rows.rewards)
        assert np.isnan(rows.seat_rewards).sum(axis=1).tolist() == [1] * 6 + [0] * 4

    def test_version_2_still_opens(self):
        """That version wrote the file from `stacked_store`. Never regenerate it."""
        loaded = TransitionStore.load(Path(__file__).with_name("version-2.transitions"))
        store = stacked_store()
        np.testing.assert_equal(vars(loaded.export()), vars(store.export()))
        np.testing.assert_equal(*(vars(x.sample(50, 0, alpha=1)) for x in (loaded, store)))

    @pytest.mark.parametrize(
        ("old", "new"),
        [
            (b'"added":28', b'"added":2 '),
            (b'"n_step":3', b'"n_step":0'),
            (b'"frame_stack":2', b'"frame_stack":3'),
            (b'"frames"', b'"framed"'),
            (b'"successor",{"dtype":"<i8"', b'"successor",{"dtype":">i8"'),
            (b'"<i8","shape":[2,2]', b'">i8","shape":[2,2]'),
        ],
    )
    def test_parts_of_version_2_that_do_not_agree_are_refused(self, path, old, new):
        signed = Path(__file__).with_name("version-2.transitions").read_bytes()[:-32]
        assert old in signed
        signed = signed.replace(old, new)
        path.write_bytes(signed + blake3(signed).digest())
        with pytest.raises(ValueError, match=r"expected|malformed"):
            TransitionStore.load(path)

    def test_samples_cover_the_store_and_follow_the_seed(self, path):
        store = TransitionStore.load(path)
        assert set(store.sample(50, rng=0).obs["at"][:, 0]) == {12, 13}
        np.testing.assert_equal(vars(store.sample(9, rng=1)), vars(store.sample(9, rng=1)))
        for size in -1, 2**40, 1.0:
            with pytest.raises((ValueError, TypeError), match=r"expected .* size"):
                store.sample(size)

    def test_an_empty_store_saves_but_has_no_samples(self, path):
        TransitionStore(5).save(path)
        store = TransitionStore.load(path)
        assert (len(store), store.capacity) == (0, 5)
        with pytest.raises(ValueError, match="the store is empty"):
            store.sample(1)

    def test_every_cut_is_noticed(self, path):
        for size in reversed(range(len(VERSION_1))):
            os.truncate(path, size)
            with pytest.raises(ValueError, match="cut off or damaged"):
                TransitionStore.load(path)

    @pytest.mark.parametrize(
        ("contents", "message"),
        [
            (b"PK\x03\x04 a zip archive", "not a file of saved transitions"),
            (VERSION_1[:8] + b"\x03" + VERSION_1[9:], "version 3.*upgrade envloom"),
            (VERSION_1[:-40] + b"\xee" + VERSION_1[-39:], "cut off or damaged"),
        ],
        ids=["foreign", "newer", "damaged"],
    )
    def test_other_files_are_named_for_what_they_are(self, path, contents, message):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            TransitionStore.load(path)

    @pytest.mark.parametrize(
        "header",
        [
            [],
            {"capacity": 1, "rows": 2, "tree": {"dict": []}},
            {"capacity": 1, "rows": 1, "tree": {"dict": []}},
            {"capacity": 1, "rows": 1, "tree": {"dtype": "|O", "shape": []}},
            {"capacity": 1, "rows": 1, "tree": {"dtype": "<f8", "shape": [10**15]}},
        ],
    )
    def test_a_good_checksum_does_not_excuse_a_bad_header(self, path, header):
        encoded = json.dumps(header).encode()
        signed = b"ENVLOOMT" + struct.pack("<II", 1, len(encoded)) + encoded
        path.write_bytes(signed + blake3(signed).digest())
        with pytest.raises(ValueError, match="malformed header"):
            TransitionStore.load(path)

    def test_a_failed_save_leaves_the_old_file_and_nothing_else(self, path, monkeypatch):
        def full_disk(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", full_disk)
        with pytest.raises(OSError, match="No space"):
            TransitionStore(5).save(path)
        assert [file.read_bytes() for file in path.parent.iterdir()] == [VERSION_1]

"""Whatever a pool has handed out keeps its values for as long as anything holds it."""

import contextlib
import itertools
import linecache
import multiprocessing
import os
import pickle
import queue
import sys
import threading

import numpy as np
import pytest

import envloom
from envloom.client.batch import frame_of
from envloom.client.keeping import views
from tests.client.keeping.screens import Screen, is_shared, mappings, roll, show, shown
from tests.support import serving


@pytest.fixture(scope="module")
def screens():
    with envloom.make(Screen, 2, num_workers=2) as pool:
        yield pool


@pytest.fixture
def pool(screens):
    """With no memory of what earlier tests kept."""
    screens.reset()
    for _ in range(20):
        shown(show(screens, 0).obs[0, 0])
    return screens


@pytest.fixture
def inline():
    with envloom.make(Screen, 2, start_method="inline", journal_size=0) as pool:
        pool.reset()
        yield pool


HOLDERS = {
    "array": lambda x: x,
    "slice": lambda x: x[1, ::2],
    "slice of a view": lambda x: x.reshape(-1).view(np.int8)[5:],
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,
    "iterator": lambda x: x.flat,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_keeps_its_values_whatever_holds_it(pool, holder):
    batches = (show(pool, value) for value in range(6))
    kept = [(HOLDERS[holder](batch.obs), batch.rewards) for batch in batches]
    assert [(shown(obs), shown(rewards)) for obs, rewards in kept] == [([x], [x]) for x in range(6)]


@pytest.mark.parametrize("advance", ["step", "some", "reset", "partial reset", "send", "rollout"])
def test_a_batch_that_was_never_read_keeps_all_its_fields(pool, advance):
    go_on = {
        "step": lambda: show(pool, 1),
        "some": lambda: pool.step([1], env_ids=[1]),
        "reset": pool.reset,
        "partial reset": lambda: pool.reset(env_ids=[1]),
        "send": lambda: (pool.send([1, 1]), pool.recv()),
        "rollout": lambda: roll(pool, 1),
    }[advance]
    batch, infos = pool.step([5, 6]), pool.step([7, 8]).infos
    for _ in range(3):
        go_on()
    for each in batch, batch.copy(), pickle.loads(pickle.dumps(batch)):
        assert each.obs[:, 0, 0].tolist() == each.rewards.tolist() == [5, 6]
        assert each.actions.tolist() == [5, 6] and each.infos[1] == {"shown": 6}
    assert infos == [{"shown": 7}, {"shown": 8}]


def test_what_a_learner_wrote_stays_in_its_batch_and_reaches_no_other(pool):
    batch = show(pool, 3)
    obs = batch.obs
    batch.obs[0] = batch.rewards[0] = batch.env_id[0] = 9
    later = [show(pool, 4) for _ in range(3)]
    obs[1] = 8
    for each in batch, batch.copy():
        assert each.obs[:, 0, 0].tolist() == [9, 8] and each.rewards.tolist() == [9, 3]
    assert [(shown(x.obs), x.env_id.tolist()) for x in later] == [([4], [0, 1])] * 3


def test_large_fields_are_views_unless_the_learner_keeps_them(pool):
    lingering = show(pool, 1).obs
    assert all(is_shared(show(pool, 2).obs) for _ in range(5))
    assert shown(lingering) == [1]
    kept = [show(pool, 3).obs for _ in range(6)]
    assert [x.flags.owndata for x in kept[-2:]] == [True, True]
    assert [is_shared(show(pool, 4).obs) for _ in range(24)][-2:] == [True, True]


def test_with_copy_no_array_is_a_view():
    with envloom.make(Screen, 1, start_method="inline", copy=True) as pool:
        assert not is_shared(pool.reset().obs) and not is_shared(roll(pool, 1).obs)


def test_kept_arrays_use_up_neither_mappings_nor_descriptors(inline, monkeypatch):
    monkeypatch.setattr(views, "MAX_PRIVATE", len(views._private) + 5)
    before, descriptors, kept = len(mappings()), len(os.listdir("/proc/self/fd")), []
    for step in range(2000):
        batch = show(inline, step % 256)
        kept += [(step % 256, batch.rewards)]
        kept += [(step % 256, batch.obs[0, 0])] * (step % 20 == 0)  # too seldom to be a habit
    assert len(mappings()) < before + 30 and len(os.listdir("/proc/self/fd")) == descriptors
    assert all((array == value).all() for value, array in kept)


def test_ready_first_batches_keep_their_values():
    with envloom.make(Screen, 3, num_workers=3, batch_size=2) as pool:
        batch, sent, kept = pool.reset(), np.zeros(3, int), []
        for value in range(1, 60):
            sent[batch.env_id] = value
            pool.send(sent[batch.env_id])
            batch = pool.recv()
            kept.append((sent[batch.env_id].tolist(), batch if value % 2 else batch.obs))
    assert all(getattr(x, "obs", x)[:, 0, 0].tolist() == values for values, x in kept)


def test_rollouts_and_their_arrays_keep_their_values(inline):
    whole = [roll(inline, value) for value in range(4)]
    arrays = [roll(inline, value).next_obs[:, 1] for value in range(4)]
    longer = inline.rollout(np.full((5, 2), 9), 5)
    expected = [[value] for value in range(4)]
    assert [shown(x.next_obs) for x in whole] == [shown(x.actions) for x in whole] == expected
    assert [shown(x) for x in arrays] == expected and shown(longer.next_obs) == [9]


def test_a_loop_of_rollouts_copies_nothing(inline):
    for value in range(5):
        rollout = roll(inline, value)
        assert is_shared(rollout.next_obs) and shown(rollout.next_obs) == [value]


def test_what_a_policy_keeps_of_its_batches_stays(pool):
    def policy(batch, rng, seen=[]):  # noqa: B006
        seen.append((batch.obs, batch))
        first = [[obs[0, 0, 0], old.obs[0, 0, 0], old.rewards[0]] for obs, old in seen[-5:][:1]]
        return np.full(len(batch), len(seen)), {"first": np.float32(first)}

    show(pool, 7)
    assert shown(pool.rollout(policy, 5).extras["first"]) == [7]


def test_a_fork_of_the_learner_sees_what_was_held_when_it_began(pool):
    rollout, obs, batch = roll(pool, 1), show(pool, 2).obs, show(pool, 3)
    next_obs = rollout.next_obs
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def look():
        theirs.recv()
        theirs.send([shown(x) for x in (next_obs, rollout.actions, obs, batch.obs, batch.rewards)])

    child = context.Process(target=look)
    child.start()
    rollout = next_obs = obs = batch = None
    for _ in range(3):
        show(pool, 9), roll(pool, 9)
    ours.send(None)
    assert ours.recv() == [[1], [1], [2], [3], [3]]
    child.join()


@pytest.mark.parametrize("leave", [envloom.Pool.close, lambda pool: None], ids=["close", "drop"])
def test_a_lease_that_has_ended_does_not_show_the_next_learners_data(leave):
    with serving("tests.client.keeping.screens:Screen", "-n", 1):
        pool = envloom.connect("test")
        pool.reset()
        rollout, next_obs = roll(pool, 1), roll(pool, 2).next_obs
        obs, batch = show(pool, 3).obs, show(pool, 4)
        leave(pool)
        del pool
        with envloom.connect("test") as later:
            later.reset()
            others = [roll(later, 9), roll(later, 9), show(later, 9), show(later, 9)]
    assert shown(others[1].obs) == [9]
    assert [shown(x) for x in (rollout.next_obs, next_obs, obs, batch.obs)] == [[1], [2], [3], [4]]


def test_what_a_lease_had_no_time_to_copy_says_so(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with serving("tests.client.keeping.screens:Screen", "-n", 1):
        pool = envloom.connect("test")
        pool.reset()
        rollout, batch = roll(pool, 1), show(pool, 2)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(frame_of(batch)), "leave_the_slot", interrupt)
            pool.close()
        envloom.connect("test").close()
    for read in lambda: batch.rewards, lambda: batch.infos[0], lambda: rollout.obs:
        with pytest.raises(envloom.StaleBatch):
            read()


def test_a_slice_keeps_the_memory_of_a_rollout_in_the_learner(inline):
    def roll_here(value):
        return inline.rollout(lambda batch, _: np.full(2, value), 2, where="learner").next_obs

    first, (address,) = roll_here(1)[1:, 0], {roll_here(2).ctypes.data for _ in range(3)}
    again = roll_here(3)[1:, 0]
    assert again.base.ctypes.data == address and views.reused_behind(again.base) is not None
    assert [shown(roll_here(4)), shown(first), shown(again)] == [[4], [1], [3]]


def test_another_thread_may_read_batches_while_the_pool_steps(pool):
    waiting, wrong = queue.Queue(2), []

    def read():
        for value, batch in iter(waiting.get, None):
            got = batch.rewards[0], batch.obs[1, -1, -1], batch.infos[0]["shown"]
            wrong.extend([value] * (got != (value,) * 3))

    reader, interval = threading.Thread(target=read), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    reader.start()
    try:
        for step in range(500):
            waiting.put((step % 256, show(pool, step % 256)))
    finally:
        sys.setswitchinterval(interval)
        waiting.put(None)
        reader.join()
    assert wrong == []


@pytest.mark.parametrize("play", [show, roll])
def test_ctrl_c_at_any_line_of_taking_back_changes_nothing(inline, play):
    def interrupt(frame, event, _):
        if "/client/keeping/" not in frame.f_code.co_filename:
            return None
        # Python itself lets no signal come between a `with` block and its exit.
        if event == "line" and not is_with(frame) and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    def is_with(frame):
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() == "with lock:"

    def screen(result):
        return getattr(result, "next_obs", result.obs)

    for stop in itertools.count():
        held, lines = play(inline, 1), itertools.count()
        array, last = screen(held), play(inline, 2)
        sys.settrace(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            play(inline, 3)
        sys.settrace(None)
        if stop % 2:
            assert [shown(screen(play(inline, 4))) for _ in range(2)] == [[4], [4]]
            assert [shown(x) for x in (array, held.rewards, screen(last))] == [[1], [1], [2]]
        held = array = last = None
        assert [shown(screen(play(inline, 5))[..., :1]) for _ in range(17)] == [[5]] * 17
        if next(lines) <= stop:
            break
    assert stop > 20

"""An env's events reach the learner in order, as the seat to act may see them."""

import numpy as np
import pytest

import envloom
from envloom import hash_bytes
from envloom.server.envs.leduc import LeducPoker
from tests.support.comparing import assert_same, assert_shows_events, kill_worker
from tests.support.probes import Puppet


@pytest.fixture(scope="module")
def module_puppets():
    with envloom.make(Puppet, 2, num_workers=2, event_capacity=3) as pool:
        yield pool


@pytest.fixture
def puppets(module_puppets):
    module_puppets.set_attr("to_log", [])
    module_puppets.set_attr("info", {})
    module_puppets.reset()
    return module_puppets


def names(batch, row):
    return [event.name for event in batch.events(row)]


def test_payloads_arrive_whole_under_one_id_in_every_worker(puppets):
    payloads = ("text", b"\0bytes", np.arange(3, dtype=np.uint8), np.ones((300, 500)))
    puppets.set_attr("to_log", [("hit", payloads, None)])
    batch = puppets.step([0, 0])
    for kept in (batch, batch.copy()):
        for row in (0, 1):
            (event,) = kept.events(row)
            assert (event.name, event.type_id) == ("hit", hash_bytes(b"hit") % 2**32)
            assert kept.event_codes[row].tolist() == [event.type_id, 0, 0]
            assert_same(event.payloads, payloads)


def test_each_event_is_delivered_once(puppets):
    puppets.set_attr("to_log", [("hit", (), None)])
    assert puppets.step([0, 0]).event_counts.tolist() == [1, 1]
    puppets.set_attr("to_log", [])
    later = [puppets.reset(env_ids=[0]).copy(), *(puppets.step([0, 0]).copy() for _ in range(2))]
    for batch in later:
        assert batch.events(0) == batch.events(1) == []
        assert not (batch.event_counts.any() or batch.event_codes.any())


def test_overflow_keeps_the_latest_and_is_counted(puppets):
    before = puppets.stats()["event_overflows"]
    puppets.set_attr("to_log", [(name, (), None) for name in "abcde"], env_ids=[1])
    batch = puppets.step([0, 0])
    assert (names(batch, 1), batch.event_counts.tolist()) == (["c", "d", "e"], [0, 3])
    assert puppets.stats()["event_overflows"] == before + 2


@pytest.mark.parametrize(
    ("actor", "seen"),
    [(0, ["zero", "redacted"]), (1, ["redacted", "one"]), (-1, ["zero", "redacted"])],
)
def test_another_seats_private_event_is_redacted(puppets, actor, seen):
    puppets.set_attr("to_log", [("zero", ("ace",), 0), ("one", ("king",), 1), ("all", (), None)])
    puppets.set_attr("info", {"actor": actor})
    batch = puppets.step([0, 0])
    assert names(batch, 0) == [*seen, "all"]
    assert batch.events(0)[seen.index("redacted")].payloads == ()
    assert batch.event_codes[0].tolist() == [hash_bytes(x.encode()) % 2**32 for x in [*seen, "all"]]


def test_a_capacity_of_zero_gives_a_count_of_zero():
    with envloom.make("envloom/Leduc-v0", 2, layout="debug") as pool:
        batch = pool.reset()
        assert (batch.event_counts.tolist(), batch.event_codes.shape) == ([0, 0], (2, 0))
        assert batch.events(0) == []


def test_poker_shows_the_events_of_a_direct_loop_across_autoresets_and_a_killed_worker():
    games = [LeducPoker() for _ in range(3)]
    infos = [game.reset(seed=i)[1] for i, game in enumerate(games)]
    logged = [game.events.export() for game in games]
    with envloom.make("envloom/Leduc-v0", 3, num_workers=2, seed=0, event_capacity=8) as pool:
        batch, seen = pool.reset(), set()
        for step in range(40):
            for i, game in enumerate(games):
                assert_shows_events(batch, i, logged[i], infos[i]["actor"])
                seen.update(names(batch, i))
                game.events.clear()
            if step == 15:
                kill_worker(pool, 0)
            actions = envloom.sample_legal(batch, rng=step)
            batch = pool.step(actions)
            for i, game in enumerate(games):
                _, reward, over, _, infos[i] = game.step(actions[i])
                assert batch.rewards[i] == reward
                assert tuple(batch.seat_rewards[i]) == infos[i]["seat_rewards"]
                logged[i] = game.events.export()
                if over:
                    infos[i] = game.reset()[1]
                    logged[i] += game.events.export()
        assert {"showdown", "fold", "deal", "redacted"} <= seen
        assert pool.stats()["restarts"] == 1

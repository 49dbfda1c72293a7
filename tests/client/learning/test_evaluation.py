import io
import os
import signal
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from envloom.shared.errors import UsageError
from tests.support import serving
from tests.support.evaluation_envs import (
    Dice,
    Scenes,
    brightness,
    by_obs,
    dice_by_obs,
    outcome,
    plain_loop,
)
from tests.support.fault_envs import Unrepeatable
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401

MODES = ["same_step", "next_step", "disabled"]


def first_legal(batch, rng):
    return batch.masks.argmax(axis=1)


@pytest.mark.parametrize("autoreset", MODES)
@pytest.mark.parametrize(("size", "seeding"), [(1, "stream"), (4, "episode"), (32, "stream")])
def test_the_episodes_are_those_of_a_plain_loop(autoreset, size, seeding):
    with inline(Dice, size, autoreset=autoreset, seeding=seeding) as pool:
        for episodes in 3, 45:
            result = pool.evaluate(by_obs, episodes, seed=7)
            assert outcome(result) == dice_by_obs(episodes, 7) and not result.faulted.any()
        assert pool.step(by_obs(pool.reset(), None)).valid.all()


def test_each_env_plays_its_share_whatever_the_lengths():
    with inline(Dice, 3, autoreset="disabled") as pool:
        pool.evaluate(by_obs, 8, seed=10)
        assert pool.get_attr("seeds") == [[10, 13, 16], [11, 14, 17], [12, 15]]


def test_infos_and_events_reach_the_policy_though_other_envs_are_reset():
    def by_info(batch, rng):
        return [info.get("hint", 0) for info in batch.infos]

    def by_event(batch, rng):
        return [int(x[-1].payloads[0]) if (x := batch.events(i)) else 0 for i in range(len(batch))]

    expected = plain_loop(Dice(), lambda _, info: info["hint"], 20)
    with inline(Dice, 4, event_capacity=4) as pool:
        assert outcome(pool.evaluate(by_info, 20)) == expected
        assert outcome(pool.evaluate(by_event, 20)) == expected


def test_a_ready_first_lease_is_exact_though_steps_are_under_way():
    with (
        serving("tests.support.evaluation_envs:Dice", "-n", 6, "-w", 3),
        envloom.connect("test", num_envs=2),
        envloom.connect("test", num_envs=4, batch_size=2) as pool,
    ):
        assert pool.env_ids == range(2, 6)
        pool.send(by_obs(pool.reset(), None))
        batch = pool.recv()
        pool.send(by_obs(batch, None), batch.env_id)
        result = pool.evaluate(by_obs, 21)
        assert outcome(result) == dice_by_obs(21) and len(result.tasks) == 21
        pool.send(by_obs(pool.reset(), None))
        assert len(pool.recv()) == 2


@pytest.mark.parametrize("autoreset", MODES)
@pytest.mark.parametrize("on_fault", ["restart", "raise", "retire"])
def test_a_fault_marks_its_own_episode_and_no_other(autoreset, on_fault):
    faults = {(1, 2): "exception", (6, "reset"): "exception", (3, "after"): "exception"}
    options = {"autoreset": autoreset, "on_fault": on_fault, "env_kwargs": {"faults": faults}}
    with inline(Dice, 4, fault_reward=-100.0, **options) as pool:
        result = pool.evaluate(by_obs, 20)
    returns, lengths = map(np.array, dice_by_obs(20))
    whole = ~result.faulted
    assert np.flatnonzero(result.faulted).tolist() == [1, 6]
    assert result.returns[whole].tolist() == returns[whole].tolist()
    assert result.lengths[whole].tolist() == lengths[whole].tolist()
    assert result.lengths[[1, 6]].tolist() == [2, 0]
    assert result.mean == result.returns.mean() < returns[whole].mean()


def test_the_pool_raises_again_afterwards_and_the_budget_ends_no_evaluation():
    faults = {(seed, 1): "exception" for seed in range(5)}
    options = {"autoreset": "disabled", "on_fault": "raise", "fault_budget": 1}
    with inline(Dice, 1, env_kwargs={"faults": faults}, **options) as pool:
        assert pool.evaluate(by_obs, 7).faulted.tolist() == [True] * 5 + [False] * 2
        pool.reset(seed=0)
        with pytest.raises(envloom.EnvPanic):
            pool.step([0])


def test_with_every_env_retired_the_rest_is_not_made_up():
    options = {"on_fault": "retire", "env_kwargs": {"faults": {(2, 1): "exception"}}}
    with inline(Dice, 1, **options) as pool, pytest.raises(UsageError, match="2 of 5 episodes"):
        pool.evaluate(by_obs, 5)


def test_crashes_cost_their_episodes_and_ctrl_c_costs_nothing():
    def interrupted(batch, rng):
        if batch.decision_id.any():
            signal.raise_signal(signal.SIGINT)
        return by_obs(batch, rng)

    faults = {(2, 2): "segfault", (5, "reset"): "segfault"}
    with envloom.make(Dice, 4, num_workers=1, env_kwargs={"faults": faults}) as pool:
        for policy, error in (interrupted, KeyboardInterrupt), (lambda *_: 1 / 0, ArithmeticError):
            with pytest.raises(error):
                pool.evaluate(policy, 12)
        result = pool.evaluate(by_obs, 12)
    assert np.flatnonzero(result.faulted).tolist() == [2, 5]
    expected = np.delete(dice_by_obs(12)[0], [2, 5])
    assert result.returns[~result.faulted].tolist() == expected.tolist()


def test_an_episode_lost_to_a_death_is_played_again_but_not_for_ever():
    def policy(batch, rng):
        if kills and batch.episode_seed[0] == 0 and batch.decision_id[0] == 3:
            kills.pop()
            os.kill(pool.worker_pids[0], signal.SIGKILL)
        return [0, 0]

    with envloom.make(Unrepeatable, 2, num_workers=1) as pool:
        kills = [1]
        result = pool.evaluate(policy, 4, record=True)
        assert not kills and not result.faulted.any() and result.returns.tolist() == [50] * 4
        assert [len(episode.rewards) for episode in result.episodes] == result.lengths.tolist()
        kills = [1] * 99
        assert pool.evaluate(policy, 2).faulted.all() and len(kills) == 99 - 6


def scored(returns, faulted=(), **fields):
    marks = np.isin(np.arange(len(returns)), faulted)
    return envloom.Evaluation(np.array(returns, float), np.ones(len(returns), int), marks, **fields)


def test_the_interval_is_students():
    for count, t in (2, 12.7062), (3, 4.30265), (11, 2.22814), (1001, 1.96234):
        values = np.arange(count, dtype=float)
        margin = t * values.std(ddof=1) / count**0.5
        expected = values.mean() + margin * np.array([-1, 1])
        assert scored(values).interval == pytest.approx(expected, 1e-5)
    assert scored([3.0]).interval == (-np.inf, np.inf)
    vectors = scored([[0.0, 5.0], [2.0, 5.0]])
    assert vectors.mean.tolist() == [1, 5]
    np.testing.assert_allclose(vectors.interval, [[-11.7062, 5], [13.7062, 5]], 1e-5)


def test_the_interval_covers_what_faulted_episodes_might_have_scored():
    result = scored([10] * 50 + [0] * 25 + [2] * 25, faulted=range(75, 100))
    worst, best = scored([10] * 50 + [0] * 50), scored([10] * 75 + [0] * 25)
    assert result.mean == 5.5 and "100 episodes, 25 faulted" in repr(result)
    assert result.interval == pytest.approx((worst.interval[0], best.interval[1]))
    assert scored([1, 1], faulted=[0, 1]).interval == (-np.inf, np.inf)


def test_booleans_get_wilsons_interval_and_a_faulted_episode_may_have_succeeded():
    def rate(infos, faulted=()):
        result = scored([0] * len(infos), faulted, infos=infos, tasks=("a",) * len(infos))
        return result.summary("won")["a"]

    won, lost = {"won": np.True_}, {"won": False}
    assert rate([won] * 8 + [lost] * 2)["interval"] == pytest.approx((0.49016, 0.94332), 1e-4)
    assert rate([lost] * 10)["interval"] == pytest.approx((0, 0.27753), 1e-4)
    cut = rate([won] * 8 + [{}, lost], faulted=[8, 9])
    assert cut["mean"] == 0.8 and cut["interval"] == pytest.approx((0.49016, 1), 1e-4)
    for infos, words in (
        ([won, {"x": 1}], "episode 1 has no key 'won'. Other episodes have it"),
        ([{}, {}], "as under infos=False"),
        ([{"won": "a"}], "numbers"),
    ):
        with pytest.raises(ValueError, match=words):
            rate(infos)


@pytest.mark.parametrize("autoreset", MODES)
def test_options_infos_and_summaries_are_the_same_on_any_number_of_envs(autoreset):
    options, summaries = [{"scene": k} for k in range(40)], []
    for size in 1, 32:
        with inline(Scenes, size, autoreset=autoreset) as pool:
            result = pool.evaluate(by_obs, 40, options=options)
            assert [info["scene"] for info in result.infos] == list(range(40))
            assert pool.evaluate(by_obs, 2, options={"scene": 5}).summary("scene") == {
                "Scenes": {"mean": 5, "interval": (5, 5), "episodes": 2}
            }
        summaries.append(result.summary("success"))
    rate = np.mean(np.array(dice_by_obs(40)[1]) > 4)
    assert summaries[0] == summaries[1] and 0 < summaries[0]["Scenes"]["mean"] == rate < 1


def test_each_task_has_its_summary_and_a_faulted_episode_its_info_before():
    kwargs = {"faults": {(1, 2): "exception"}}
    with inline([Dice, Scenes, Scenes], 3, env_kwargs=kwargs) as pool:
        result = pool.evaluate(by_obs, 7, options={"scene": 3})
    assert result.tasks == ("Dice", "Scenes", "Scenes") * 2 + ("Dice",)
    assert result.summary()["Dice"]["mean"] == result.returns[::3].mean()
    assert result.summary()["Scenes"]["episodes"] == 4
    assert result.faulted[1] and result.infos[1]["steps"] == 1


class Hybrid(gymnasium.ActionWrapper):
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(add=spaces.Discrete(2))])

    def action(self, action):
        return action[0] + action[1]["add"]


def test_extras_are_told_apart_from_actions_that_look_like_them():
    def hybrid(batch, rng):
        return by_obs(batch, rng), {"add": np.zeros(len(batch), int)}

    def with_extras(policy):
        return lambda batch, rng: (policy(batch, rng), {"value": np.ones(len(batch), int)})

    with inline(Dice, 4) as plain, inline(Dice, 4, wrappers=[Hybrid]) as nested:
        for pool, policy in (plain, by_obs), (nested, hybrid):
            assert outcome(pool.evaluate(policy, 9)) == dice_by_obs(9)
            assert outcome(pool.evaluate(with_extras(policy), 9)) == dice_by_obs(9)


def test_a_torch_module_runs_without_gradients_and_repeats():
    torch = pytest.importorskip("torch")

    class Sampler(torch.nn.Linear):
        def forward(self, batch, rng):
            logits = super().forward(batch.torch().obs.float())
            assert not logits.requires_grad
            return torch.multinomial(logits.softmax(1), 1)[:, 0], {"logits": logits}

    policy = Sampler(1, 3)
    with inline(Dice, 4) as pool:
        before = torch.get_rng_state()
        first = pool.evaluate(policy, 9)
        assert torch.equal(torch.get_rng_state(), before) and torch.is_grad_enabled()
        torch.rand(1)
        assert outcome(pool.evaluate(policy, 9)) == outcome(first)


def test_a_random_policy_repeats_on_as_many_envs():
    def random(batch, rng):
        return rng.integers(3, size=len(batch))

    with inline(Dice, 4) as pool, inline(Dice, 4, autoreset="disabled") as other:
        assert outcome(pool.evaluate(random, 9)) == outcome(other.evaluate(random, 9))


def test_a_turn_based_game_has_a_return_for_each_seat():
    from envloom.server.envs.leduc import LeducPoker

    def last_legal(batch, rng):
        return 2 - batch.masks[:, ::-1].argmax(axis=1)

    game, expected = LeducPoker(), np.zeros((15, 2))
    for k in range(15):
        game.reset(seed=k)
        over = False
        while not over:
            *_, over, _, info = game.step(np.flatnonzero(game.action_masks())[-1])
            expected[k] += info["seat_rewards"]
    with inline("envloom/Leduc-v0", 4, check_actions=True) as pool:
        result = pool.evaluate(last_legal, 15)
    assert expected.any() and result.seat_returns.tolist() == expected.tolist()
    assert result.mean == expected[:, 0].mean() and "by seat [" in repr(result)


def test_simultaneous_agents_have_a_return_each():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    game, expected = spread.parallel_env(max_cycles=4), np.zeros((5, 3))
    for k in range(5):
        obs, _ = game.reset(seed=k)
        while game.agents:
            obs, rewards, *_ = game.step({agent: x[:5].argmax() for agent, x in obs.items()})
            expected[k] += list(rewards.values())
    with inline(spread.parallel_env, 3, env_kwargs={"max_cycles": 4}) as pool:
        result = pool.evaluate(lambda batch, rng: batch.obs[:, :5].argmax(axis=1), 5, record=True)
    assert [x.rewards.sum(axis=0).tolist() for x in result.episodes] == expected.tolist()
    assert result.episodes[0].obs.shape == (5, 3, 18)
    assert result.agent_returns.tolist() == expected.tolist()
    np.testing.assert_allclose(result.returns, expected.sum(axis=1))
    assert result.lengths.tolist() == [4] * 5


def test_weiss_sim_plays_the_same_games_in_any_shard():
    pytest.importorskip("weiss_sim")
    results = []
    for size, autoreset in (2, "same_step"), (4, "disabled"):
        with inline("weiss", size, autoreset=autoreset, env_kwargs={"max_decisions": 40}) as pool:
            results.append(pool.evaluate(first_legal, 7))
    assert outcome(results[0]) == outcome(results[1])
    assert not any(result.faulted.any() for result in results)


def test_bad_input_is_refused_before_any_reset(tmp_path):
    with inline("CartPole-v1", 4, batched=True) as pool, pytest.raises(ValueError, match="batched"):
        pool.evaluate(by_obs, 4)
    with inline(Dice, 4) as pool:
        for error, match, arguments, keywords in [
            (TypeError, "policy", (None, 4), {}),
            (ValueError, "episodes", (by_obs, 0), {}),
            (ValueError, "seed", (by_obs, 4), {"seed": -1}),
            (ValueError, "a list of 4", (by_obs, 4), {"options": [{}]}),
            (TypeError, "options", (by_obs, 4), {"options": "hard"}),
            (TypeError, "folder", (by_obs, 4), {"video": True}),
            (ValueError, "rgb_array", (by_obs, 4), {"video": tmp_path}),
        ]:
            with pytest.raises(error, match=match):
                pool.evaluate(*arguments, **keywords)
        assert pool.get_attr("seeds") == [[]] * 4
        with pytest.raises(ValueError, match=r"expected shape \(4,\)"):
            pool.evaluate(lambda batch, rng: [0], 1)


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with inline(Dice, 4) as pool:
        pool.evaluate(by_obs, 5)
        assert capsys.readouterr() == ("", "")
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        monkeypatch.setenv("TERM", "xterm")
        pool.evaluate(by_obs, 5)
    assert "5/5" in terminal.getvalue()


def test_render_asks_only_the_envs_that_are_named():
    with inline(Dice, 4, env_kwargs={"render_mode": "rgb_array"}) as pool:
        pool.reset()
        pool.step([0], env_ids=[3])
        assert [image.max() for image in pool.render([3, 1])] == [25, 0]
        assert pool.get_attr("renders") == [0, 1, 0, 1]


@pytest.mark.parametrize(("autoreset", "last"), [("same_step", 0), ("next_step", 1)])
def test_each_episode_gets_its_video_and_idle_envs_do_not_render(tmp_path, autoreset, last):
    pytest.importorskip("imageio_ffmpeg")
    with inline(Dice, 4, autoreset=autoreset, env_kwargs={"render_mode": "rgb_array"}) as pool:
        result = pool.evaluate(by_obs, 2, video=tmp_path / "new")
        assert pool.get_attr("renders") == [*(result.lengths + last), 0, 0]
    assert outcome(result) == dice_by_obs(2)
    assert [path.name for path in result.videos] == ["episode-0000.mp4", "episode-0001.mp4"]
    for path, length in zip(result.videos, result.lengths, strict=True):
        assert brightness(path) == list(range(length + last))


def test_a_crash_in_render_is_a_fault_and_an_exception_is_raised(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    faults = {(0, "render"): "segfault", (2, "render"): "exception"}
    kwargs = {"render_mode": "rgb_array", "faults": faults}
    with envloom.make(Dice, 2, num_workers=1, env_kwargs=kwargs) as pool:
        result = pool.evaluate(by_obs, 2, video=tmp_path)
        assert result.faulted.tolist() == [True, False] and result.videos[0] is None
        assert brightness(result.videos[1]) == list(range(result.lengths[1]))
        with pytest.raises(RuntimeError, match="planted"):
            pool.evaluate(by_obs, 1, seed=2, video=tmp_path)


@pytest.mark.parametrize("seeding", ["stream", "episode"])
def test_training_goes_on_with_new_episodes_after_each_evaluation(seeding):
    def first_observations(seed, *, resumes=False):
        seen = []
        with inline("CartPole-v1", 2, seed=seed, seeding=seeding) as pool:
            for _ in range(3):
                pool.evaluate(lambda batch, rng: [0, 0], 2, seed=100)
                if resumes:
                    state, _ = pool.state_dict(), pool.reset(seed=0)
                    pool.load_state_dict(state)
                seen += map(tuple, pool.reset().obs.tolist())
        return seen

    seen = first_observations(7)
    assert len({*seen, *first_observations(9)}) == 12
    assert first_observations(7, resumes=True) == seen
    with inline("CartPole-v1", 2, seed=7, seeding=seeding) as pool:
        assert list(map(tuple, pool.reset().obs.tolist())) == seen[:2]

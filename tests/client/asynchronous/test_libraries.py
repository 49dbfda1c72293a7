"""Envs of GEM, TextArena and OpenEnv, each beside the same env played in this process."""

import functools
import random

import pytest

import envloom


async def test_a_gem_env_plays_and_branches_as_it_does_alone():
    gem = pytest.importorskip("gem")
    make = functools.partial(gem.make, "game:GuessTheNumber-v0-easy")

    async def finish(env):
        steps = [await env.step(r"\boxed{1}")]
        while not any(steps[-1][2:4]):
            steps.append(await env.step(rf"\boxed{{{len(steps) + 1}}}"))
        return steps

    async with envloom.make_async(make) as pool:
        first = await (env := await pool.open()).reset(seed=7)
        [branch] = await env.fork(1)
        steps = await finish(env)
        assert await finish(branch) == steps and not pool.panics()
    assert (alone := make()).reset(seed=7) == first
    assert [alone.step(rf"\boxed{{{k + 1}}}") for k in range(len(steps))] == steps


async def test_textarena_games_give_the_next_players_observation_and_the_movers_reward():
    textarena = pytest.importorskip("textarena")
    (alone := textarena.make("TicTacToe-v0")).reset(num_players=2, seed=1)
    async with envloom.make_async("textarena:make") as pool:
        env = await pool.open(env_id="TicTacToe-v0")
        obs, info = await env.reset(seed=1)
        for cell in 0, 3, 1, 4, 2:
            assert (info["player"], obs) == alone.get_observation()
            obs, reward, terminated, _, info = await env.step(f"[{cell}]")
            assert terminated == alone.step(f"[{cell}]")[0]
        assert (reward, terminated, info["rewards"]) == (1, True, {0: 1, 1: -1})

        env = await pool.open(env_id="GuessTheNumber-v0")
        assert "guess" in (await env.reset(seed=1))[0].lower()
        with pytest.raises(envloom.EnvPanic, match="AssertionError"):
            await env.reset(options={"num_players": 2})


async def test_an_openenv_environment_plays_by_its_async_step_if_it_has_one():
    server = pytest.importorskip("openenv.core.env_server")

    class Guess(server.Action):
        number: int

    class Hint(server.Observation):
        text: str

    class Game(server.Environment):
        state = None

        def reset(self, seed=None, episode_id=None, most=10, **kwargs):
            self.number = random.Random(seed).randrange(most)
            return Hint(text="guess", metadata={"most": most})

        def step(self, action, timeout_s=None, **kwargs):
            won = action.number == self.number
            return Hint(text="yes" if won else "no", done=won, reward=won or None)

    class AsyncGame(Game):
        async def step_async(self, action, timeout_s=None, **kwargs):
            return self.step(action).model_copy(update={"metadata": {"awaited": True}})

    number = random.Random(3).randrange(1000)
    async with envloom.make_async(lambda awaits: AsyncGame() if awaits else Game()) as pool:
        for info in {}, {"awaited": True}:
            env = await pool.open(awaits=bool(info))
            obs, first = await env.reset(seed=3, options={"most": 1000})
            assert (type(obs), obs.text, first) == (Hint, "guess", {"most": 1000})
            assert (await env.step(Guess(number=-1)))[1:] == (0, False, False, info)
            assert (await env.step(Guess(number=number)))[1:] == (1, True, False, info)

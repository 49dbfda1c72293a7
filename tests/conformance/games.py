"""The scripted env as PettingZoo games of two agents."""

from pettingzoo import AECEnv, ParallelEnv

from tests.conformance.envs import Scripted, Wide, widened


class Hosted:
    possible_agents = ("north", "south")

    def __init__(self, seats):
        self.core, self.metadata = Scripted(seats), {}
        self.events = self.core.events

    def observation_space(self, agent):
        return self.core.observation_space

    def action_space(self, agent):
        return self.core.action_space

    @property
    def np_random(self):
        return self.core.np_random

    @np_random.setter
    def np_random(self, generator):
        self.core.np_random = generator

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def close(self):
        self.core.close()


class Turns(Hosted, AECEnv):
    """The seats take turns. The game says who acts and who is paid, so its infos do not."""

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        obs, info = self.core.reset(seed=seed, options=options)
        self.show(obs, 0.0, False, False, info)

    def step(self, action):
        self.show(*self.core.step(action))

    def show(self, obs, reward, terminated, truncated, info):
        self.obs, seat = obs, self.core.steps % 2
        self.agent_selection = self.agents[seat]
        paid = info.pop("seat_rewards", [reward * seat, reward * (1 - seat)])
        info.pop("actor", None)
        self.rewards = dict(zip(self.agents, paid, strict=True))
        self.terminations, self.truncations = self.each(terminated), self.each(truncated)
        self.infos = self.each(info)

    def observe(self, agent):
        return self.obs


class Together(Hosted, ParallelEnv):
    """Both agents see and get the same, and the first one's action counts."""

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(map(self.each, self.core.reset(seed=seed, options=options)))

    def step(self, actions):
        result = self.core.step(actions["north"])
        if result[2] or result[3]:
            self.agents = []
        return tuple(map(self.each, result))


class SouthIsWide:
    def observation_space(self, agent):
        return (Wide if agent == "south" else Scripted).observation_space

    def action_space(self, agent):
        return (Wide if agent == "south" else Scripted).action_space


class UnlikeTurns(SouthIsWide, Turns):
    def show(self, *result):
        super().show(*result)
        self.infos["south"] = widened(self.obs, self.infos["south"])[1]

    def observe(self, agent):
        return widened(self.obs, {})[0] if agent == "south" else self.obs


class UnlikeTogether(SouthIsWide, Together):
    def reset(self, seed=None, options=None):
        return self.widen(super().reset(seed, options))

    def step(self, actions):
        return self.widen(super().step(actions))

    def widen(self, result):
        obs, *_, infos = result
        obs["south"], infos["south"] = widened(obs["south"], infos["south"])
        return result

"""What the docs promise of each row, as a plain loop over envs in this process.

A row is a dict by field. A field that it leaves out is one of which nothing is promised.
"""

import functools

import numpy as np

from envloom import Status
from tests.conformance.envs import ACTIONS, HARMLESS, OBJECTIVES, Scripted

IN_STEP = {
    "exception": Status.PANIC,
    "assertion": Status.INVARIANT_VIOLATION,
    "bad_output": Status.BAD_OUTPUT,
    "crash": Status.CRASH,
    "illegal": Status.ACTION_ERROR,
}
IN_RESET = {
    "exception": Status.RESET_ERROR,
    "assertion": Status.RESET_ERROR,
    "bad_output": Status.BAD_OUTPUT,
    "crash": Status.RESET_PANIC,
}
FAULT_REWARD = -7.0


class ScriptedModel(Scripted):
    """It is never given a step or reset that would fault."""

    def __init__(self, seats, env_id):
        super().__init__(seats)
        self.logged = []

    def log(self, name):
        self.logged.append(name)

    def choose(self, rng, mask):
        legal = [k for k in range(len(HARMLESS)) if mask[k]]
        return rng.choice([0, 0, 1, 2, *legal])


class ControlledModel(ScriptedModel):
    def reset(self, *, seed, options):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()[0], {}

    def info(self, name, reward):
        return {}


def padded(row, is_wide):
    """A row of the scripted env, in a pool that also has its wide form.

    `is_wide(actor)` says which of the two the row shows.
    """
    row = dict(row)
    for prefix in "", "final_":
        if f"{prefix}obs" in row:
            wide = is_wide(row[f"{prefix}actor"])
            row[f"{prefix}obs"] = np.append(row[f"{prefix}obs"], [7.0 * wide] * 2)
            row[f"{prefix}masks"] = np.append(row[f"{prefix}masks"], [wide] * 2)
    return row


def with_objectives(row):
    """A fault's reward goes to each objective whole."""
    fault = FAULT_REWARD * (row["rewards"] == FAULT_REWARD)
    return row | {x: (row[x] - fault) * OBJECTIVES + fault for x in ("rewards", "episode_return")}


@functools.cache
def weiss_engine(env_id):
    """Building one is slow, and a reset with a seed leaves nothing of the game before."""
    import weiss_sim

    deck = weiss_sim.cards.resolve_deck(
        "preset:starter_deck_ws02_v1", rules_profile="approx", card_pool="all"
    )
    engine = weiss_sim.EnvPool.new_rl_train(
        1, deck_lists=[deck, deck], num_threads=1, max_decisions=WeissModel.DECISIONS
    )
    return engine, weiss_sim.BatchOutMinimal(1)


class WeissModel:
    """One game of the engine itself."""

    DECISIONS = 7
    next_reset = None

    def __init__(self, seats, env_id):
        (self.engine, self.out), self.logged = weiss_engine(env_id), []

    def reset(self, *, seed, options):
        self.engine.reset_indices_with_episode_seeds_into([0], [seed], self.out)
        return self.out.obs[0].copy(), self.info()

    def step(self, action):
        out = self.out
        self.engine.step_into(np.array([action], np.uint32), out)
        flags = bool(out.terminated[0] or out.truncated[0]), bool(out.truncated[0])
        return out.obs[0].copy(), float(out.rewards[0]), *flags, self.info()

    def info(self):
        numbers = {x: int(getattr(self.out, x)[0]) for x in ("actor", "decision_kind")}
        numbers["decision_id"] = int(self.out.decision_id[0])
        return {"action_mask": self.out.masks[0].astype(bool), **numbers}

    def choose(self, rng, mask):
        return rng.choice(np.flatnonzero(mask)) if mask.any() else 0  # a finished game has none


class Episodes:
    """One env, and its latest row."""

    def __init__(self, env, seats, takes_turns):
        self.env, self.seats, self.takes_turns = env, seats, takes_turns
        self.index, self.seed = -1, None
        self.playing = self.retired = self.needs_seed = False
        self.decision, self.row = {}, {}

    def open_row(self):
        """A row in which nothing has happened yet."""
        self.row = {
            "rewards": 0.0,
            "terminated": False,
            "truncated": False,
            "valid": False,
            "engine_status": Status.RETIRED if self.retired else Status.OK,
            "episode_return": 0.0,
            "episode_length": 0,
            "infos": {},
            "events": [],
            "seat_rewards": np.zeros(2),
            **self.decision,
        }
        self.read_step({})

    def hold(self):
        self.row = {**self.row, "valid": False, "infos": {}, "events": []}
        self.row.pop("final_infos", None)

    def read_step(self, info):
        parts = info.get("reward_components", (0, 0))
        self.row["reward_components"] = list(parts.values() if isinstance(parts, dict) else parts)
        self.row["columns"] = info.get("score", 0)

    def read_decision(self, obs, info):
        nobody = -1 if self.seats else 0
        self.decision = {
            "obs": obs,
            "masks": info.get("action_mask", np.ones(len(ACTIONS), bool)),
            "actor": self.steps % 2 if self.takes_turns else info.get("actor", nobody),
            "decision_kind": info.get("decision_kind", -1),
            "decision_id": info.get("decision_id", self.steps),
            "episode_index": self.index,
            "episode_seed": self.seed,
        }
        self.row |= {**self.decision, "infos": info, "events": self.row["events"] + self.env.logged}
        self.env.logged = []

    def begin(self, seed, options, stepped):
        self.index += 1
        obs, info = self.env.reset(seed=seed, options=options)
        self.seed = self.seed if seed is None else seed
        self.playing, self.needs_seed, self.steps, self.total = True, False, 0, 0.0
        self.first_seats = 0.0
        self.read_decision(obs, info)
        if not stepped:
            self.read_step(info)
            self.row["last_actor"] = -1 if self.seats else 0

    def pay(self, reward, info, steps=1):
        actor = self.decision["actor"]
        self.steps, self.total = self.steps + steps, self.total + reward
        self.row |= {
            "rewards": np.float32(reward),
            "episode_return": self.total,
            "episode_length": self.steps,
            "last_actor": actor,
            "seat_rewards": info.get("seat_rewards", np.eye(2)[max(actor, 0)] * reward),
        }
        self.first_seats += self.row["seat_rewards"][0]

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.pay(reward, info)
        self.read_step(info)
        self.read_decision(obs, info)
        self.row |= {"terminated": terminated, "truncated": truncated, "valid": True}
        self.playing = not (terminated or truncated)

    def cut_short(self, status):
        self.open_row()
        self.row["engine_status"] = status
        if self.playing:
            lost = status == Status.COLLATERAL
            self.pay(0.0 if lost else FAULT_REWARD, {}, steps=int(not lost))
            self.row["truncated"] = True
        self.playing, self.needs_seed, self.env.logged = False, True, []

    def keep_finals(self):
        self.row |= {f"final_{x}": self.row[x] for x in ("obs", "masks", "actor", "infos")}


class Reference:
    """`own_seed(env)` gives the seed that the pool chose, where the docs leave that to it."""

    def __init__(self, case, own_seed):
        self.kind, self.mode, self.options = case.kind, case.mode, case.options
        self.case, self.own_seed = case, own_seed
        self.reseeds = self.kind.seeds_every_episode or self.options.get("seeding") == "episode"
        self.envs = [
            Episodes(self.kind.model(case.seats, i), case.seats, self.kind.takes_turns)
            for i in range(case.num_envs)
        ]
        self.panics, self.finished = [], []

    def reset(self, seeds, options):
        """`seeds` has a seed or None for each env that is reset."""
        for i, env in enumerate(self.envs):
            if i in seeds:
                env.retired &= self.options.get("on_fault") == "retire"
                env.open_row()
            else:
                env.hold()
        for group in self.case.fault_groups:
            asked = {i: seeds[i] for i in group if i in seeds and not self.envs[i].retired}
            self.begin(asked, options)

    def begin(self, seeds, options=None, stepped=False):
        """A fault sets the status, and costs each of these envs an episode's number."""
        for i in seeds:
            env = self.envs[i]
            if env.env.next_reset:
                fault, env.env.next_reset = env.env.next_reset, None
                for k, status in self.blame(list(seeds), i, fault, IN_RESET).items():
                    other = self.envs[k]
                    other.row["engine_status"] = other.row["engine_status"] or status
                    other.index, other.needs_seed = other.index + 1, True
                return self.begin(dict.fromkeys(seeds), options, stepped)
        for i, seed in seeds.items():
            env = self.envs[i]
            if self.reseeds or (seed is None and env.needs_seed):
                seed = self.own_seed(i)
            env.begin(seed, options, stepped)
        return None

    def blame(self, group, culprit, fault, statuses):
        self.panics.append((group[0], statuses[fault]))
        spared = Status.COLLATERAL if fault == "bad_output" else statuses[fault]
        return {i: statuses[fault] if i == culprit else spared for i in group}

    def step(self, actions, lost=(), over_budget=False):
        for env in self.envs:
            env.open_row()
        for group in self.case.fault_groups:
            if self.envs[group[0]].retired:
                continue
            resting = [i for i in group if not self.envs[i].playing]
            if group[0] in lost:
                for i in group:
                    self.envs[i].cut_short(Status.COLLATERAL)
            elif found := self.find_fault(group, actions):
                for i, status in self.blame(group, *found, IN_STEP).items():
                    self.envs[i].cut_short(status)
                    self.envs[i].retired = over_budget or self.options.get("on_fault") == "retire"
            else:
                for i in set(group) - set(resting):
                    env = self.envs[i]
                    env.step(actions[i])
                    if not env.playing:
                        self.finished.append(
                            (env.first_seats if env.seats else env.total, env.steps)
                        )
                self.begin(dict.fromkeys(resting))
            if self.mode == "same_step":
                ended = [i for i in group if not self.envs[i].playing]
                for i in ended:
                    self.envs[i].keep_finals()
                going_on = [i for i in ended if not self.envs[i].retired]
                self.begin(dict.fromkeys(going_on), stepped=True)

    def find_fault(self, group, actions):
        """The env whose step will fault, and how."""
        for i in group if self.kind.scripted else ():
            env, name = self.envs[i], ACTIONS[actions[i]]
            forbidden = self.options.get("check_actions") and not env.decision["masks"][actions[i]]
            if env.playing and (forbidden or name in IN_STEP):
                return i, "illegal" if forbidden else name
            resets = not env.playing or (self.mode == "same_step" and name in ("win", "time_up"))
            if self.kind.resets_itself and resets and env.env.next_reset and not env.needs_seed:
                fault, env.env.next_reset = env.env.next_reset, None
                return i, fault
        return None

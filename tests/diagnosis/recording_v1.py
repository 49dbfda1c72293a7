"""The envs behind some of reports_v1, and the script that had release 0.1.0 write those files.

Signatures take in this file's name and its failing lines, so leave both as they are. To record,
run `main` as `__main__` code with the relative file name, with that release on the path.
"""

import dataclasses
import functools
import pickle
import re
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import envloom
from envloom import ActionMap, EventLog, Status, hash_bytes, sample_legal


class Tally(gymnasium.Env):
    """Its arguments are envloom's own objects. It fails once `limit` steps are taken."""

    observation_space = action_space = spaces.Discrete(256)

    def __init__(self, log, digest, moves, limit=4):
        self.events, self.digest, self.moves, self.limit = log, digest, moves, limit
        self.status = None

    def expect(self, status, draw):
        self.status, self.limit = status, int(draw([[False, False, True]])[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        self.events.add("step", str(action))
        if self.steps > self.limit:
            raise OverflowError(f"{self.status!r} after {self.moves['ant']}")
        return self.digest(bytes([self.steps, action])) % 256, 0.0, False, False, {}


class Scripted(gymnasium.Wrapper):
    """Recorded from `__main__`, so the report holds its code, and the names that it uses."""

    def step(self, action):
        log, moves = EventLog(), ActionMap(self.action_space)
        log.add("step", str(hash_bytes(bytes([action]))))
        self.steps = getattr(self, "steps", 0) + 1
        if self.steps == 3:
            raise LookupError(f"{Status.PANIC.name} {len(moves)} {envloom.Status.CRASH.name}")
        return self.env.step(action)


class _Game:
    metadata, possible_agents = {}, ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def count(self):
        self.moves += 1
        if self.moves == 3:
            raise IndexError("the third move")


class Alternating(_Game, AECEnv):
    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations = self.truncations = {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return self.moves

    def step(self, action):
        self.count()
        self.agent_selection = self.agents[self.moves % 2]


class Together(_Game, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.agents, self.moves = ["a", "b"], 0
        return self._each(0), self._each({})

    def step(self, actions):
        self.count()
        return tuple(map(self._each, (self.moves, 0.0, False, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.agents, value)


def main(folder):
    from envloom.shared.reports import read_report, write_report

    def record(name, env, act=lambda batch: np.ones(len(batch), int), prepare=None, **options):
        with (
            tempfile.TemporaryDirectory() as scratch,
            envloom.make(env, 2, num_workers=1, seed=3, report_dir=scratch, **options) as pool,
        ):
            batch = pool.reset()
            while not batch.engine_status.any():
                batch = pool.step(act(batch))
                if prepare:
                    prepare(pool)
            report = read_report(pool.panics()[0].report_path)
            statuses = [Status(code) for code in batch.engine_status]
        # Only what names the machine, and the registry's unused entries, are taken out.
        stack = re.sub(r'File "/.*/(?=tests/)', 'File "', report.panic.traceback)
        panic = dataclasses.replace(report.panic, traceback=stack, report_path=None)
        home = "/learner/project"
        report.options["report_dir"] = None
        recipe = dataclasses.replace(report.recipe, path=[home], cwd=home, registrations={})
        write_report(
            dataclasses.replace(report, panic=panic, recipe=recipe), folder / f"{name}.json"
        )
        return panic, statuses

    def forbidden(batch):
        return (batch.masks.argmin if batch.decision_id.max() > 2 else batch.masks.argmax)(axis=1)

    here = "tests.diagnosis.recording_v1"
    log, moves = EventLog(), ActionMap(spaces.Discrete(5))
    log.add("deal", "queen", viewer=1)
    moves.submit(["ant"], [4])
    moves.update()
    kwargs = {"log": log, "digest": hash_bytes, "moves": moves}
    tally = functools.partial(record, env=f"{here}:Tally", env_kwargs=kwargs)
    panic, statuses = tally("arguments")
    tally("recorded_call", prepare=lambda pool: pool.call("expect", Status.CRASH, sample_legal))
    record("script", "CartPole-v1", wrappers=[Scripted])
    record("turn_based", f"{here}:Alternating")
    record("simultaneous", f"{here}:Together")
    record("weiss", "weiss", forbidden)
    stored = {"panic": panic, "statuses": statuses, "moves": moves, "log": log}
    stored |= {name: getattr(envloom, name) for name in envloom.__all__}
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))


if __name__ == "__main__":
    main(Path("tests/diagnosis/reports_v1"))

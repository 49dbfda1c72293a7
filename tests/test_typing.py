"""What a type checker makes of a user's program."""

import dataclasses
import re
import subprocess
import sys

import pytest

from envloom.shared.options import MakeOptions, Options
from tests.support import ROOT

CORRECT = """
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

import envloom
from envloom import ActionMap, Batch, Status, TransitionStore, VecEnv

def cartpole() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1")

def finished(batch: Batch) -> list[float]:
    return batch.episode_return[batch.terminated | batch.truncated].tolist()

with envloom.make("CartPole-v1", num_envs=64, seed=0) as pool:
    batch = pool.step(envloom.sample_legal(pool.reset(), rng=0))
    total: float = float(batch.rewards[batch.valid].sum()) + len(batch)
    print(batch.obs["image"][0], batch.masks[0], batch.final_obs.shape, batch.infos[0]["x"])
    print(batch.legal_ids[batch.legal_offsets[0]], batch.final_infos[0], batch.columns["x"])
    print(batch.engine_status == Status.OK, batch.torch("cuda").obs, batch.copy().events(0))
    print(batch.masks is None, np.flatnonzero(batch.needs_action), batch.infos[np.int64(0)])
    pool.reset(seed=np.int64(1))
    pool.reset(seed=[1, None], env_ids=[0, 1], options={"low": 0})
    seeds: list[int] = [1, 2]
    pool.reset(seed=seeds, env_ids=range(2))
    pool.reset(seed=np.arange(2), env_ids=np.flatnonzero(batch.terminated))
    pool.reset(env_ids={0, 1})
    pool.send({0: 1}, batch.env_id)
    pool.recv(timeout=1)
    pool.call("configure", 1, env_ids=0, level=2)
    pool.set_attr("gravity", 9.8, (0, 1))
    steps: int = pool.stats()["env_steps"] + pool.stats()["workers"][0]["pid"]
    obs, infos = pool.as_gymnasium(copy=False).reset(seed=[0, 1])
    pool.as_gymnasium().call("render")
    pool.as_sb3().env_method("action_masks")
    store = TransitionStore(np.int64(100))
    store.add(batch, ActionMap(pool.single_action_space))
    print(store.sample(np.int64(8), rng=0).rewards)
    TransitionStore.load(Path("store"), device="cpu").save("store")

envloom.make(cartpole, np.int64(4), num_workers=np.int32(2), seed=np.uint64(1), copy=True)
envloom.make([cartpole] * 2, autoreset=AutoresetMode.NEXT_STEP, report_dir=Path("reports"))
envloom.make("a:b", 2, autoreset="disabled", on_fault="raise", layout="debug", mask_format="ids")
envloom.make("a:b", 2, step_timeout=None, reset_timeout=5, fault_reward=np.float32(-1))
envloom.make("a:b", 2, memory_limit="2GB", columns={"x": np.float32, "y": "int8", "z": bool})
envloom.make("a:b", 2, memory_limit=2e9, env_kwargs=[{"size": 1}, {"size": 2}])
envloom.make("a:b", 2, env_kwargs={"size": 1}, wrappers=[gymnasium.Wrapper, "a:c", lambda x: x])
options: dict[str, Any] = {"num_workers": 2, "on_fault": "raise"}
envloom.make("CartPole-v1", 2, **options)
envloom.connect("shared", 8, spec_hash=batch.spec_hash[0], copy=True)
envloom.make_cluster("CartPole-v1", 8, num_nodes=2, on_fault="retire")
envloom.make_vec("CartPole-v1", 4, num_workers=2).reset(seed=0)
envloom.make_vec("CartPole-v1", 4, "async", render_mode="rgb_array", autoreset_mode="SameStep")
envloom.VectorEnv([cartpole], copy=False, autoreset_mode=AutoresetMode.SAME_STEP, num_workers=1)
envloom.VectorEnv([cartpole], **options)
VecEnv([cartpole], "fork", on_fault="raise")
"""

MISTAKES = {
    'envloom.make("CartPole-v1", 2, num_wrokers=2)': "call-arg",
    'envloom.make("CartPole-v1", 2, on_fault="rais")': "arg-type",
    "envloom.maek": "attr-defined",
    'pool.reset(seed="x")': "arg-type",
    'pool.stats()["nope"]': "typeddict-item",
    'pool.reset(env_ids="all")': "arg-type",
    "batch.rewards.shpae": "attr-defined",
    "batch.masks.shpae": "union-attr",
    "pool.as_gymnasium().stpe": "attr-defined",
    "envloom.VectorEnv([cartpole], num_wrokers=2)": "call-arg",
    'VecEnv([cartpole], layout="small")': "arg-type",
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """mypy's error code for each line of the program that it objects to."""
    lines = [*CORRECT.splitlines(), *MISTAKES]
    program = tmp_path_factory.mktemp("user") / "program.py"
    program.write_text("\n".join(lines))
    # With the project's own settings, and so with the cache that its own check has filled.
    command = [sys.executable, "-m", "mypy", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1, result.stdout + result.stderr
    found = re.findall(r"/program.py:(\d+): error: .*\[([\w-]+)\]$", result.stdout, re.MULTILINE)
    return {lines[int(number) - 1]: code for number, code in found}


def test_each_mistake_is_flagged_for_what_it_is(complaints):
    assert {line: complaints.get(line) for line in MISTAKES} == MISTAKES


def test_correct_use_is_not_flagged(complaints):
    assert {line: code for line, code in complaints.items() if line not in MISTAKES} == {}


def test_the_typed_keywords_are_the_options():
    fields = {field.name for field in dataclasses.fields(Options)}
    assert {"num_envs", *MakeOptions.__annotations__} == fields

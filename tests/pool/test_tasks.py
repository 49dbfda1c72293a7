"""A list of ids as the env."""

import functools
import importlib
import json
import uuid

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import envloom
from envloom.cli import run
from envloom.client.make import describe_launch
from envloom.shared.faults.reports import read_report

POLES = ["CartPole-v1", "CartPole-v0"]
pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")


def short_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=7)


@pytest.mark.parametrize("start_method", ["template", "inline"])
def test_ids_and_callables_are_repeated_and_a_report_names_its_own(start_method):
    with envloom.make([*POLES, short_pole], 6, num_workers=2, start_method=start_method) as pool:
        assert [x.max_episode_steps for x in pool.get_attr("spec")] == [500, 200, 7] * 2
        assert pool.stats()["env"] == "CartPole-v1, CartPole-v0, short_pole"
        pool.reset()
        pool.step(np.array([0, 0, 9, 0, 9, 0]))
        recipes = {x.env_id: read_report(x.report_path).recipe for x in pool.panics()}
    assert (recipes[4].name, recipes[4].makers) == ("CartPole-v0", [])
    assert (recipes[2].name, recipes[2].tasks) == ("short_pole", ["short_pole"])


@pytest.mark.parametrize(
    ("env", "tasks"),
    [
        ("CartPole-v1", ["CartPole-v1"]),
        (["CartPole-v1"], ["CartPole-v1"]),
        ([short_pole] * 4, ["short_pole"]),
        (POLES, POLES * 2),
        ([functools.partial(gymnasium.make, x) for x in POLES * 2], POLES * 2),
    ],
)
def test_a_recipe_names_one_task_for_all_envs_or_one_for_each(env, tasks):
    assert describe_launch(env, 4, {}).recipe.tasks == tasks


@pytest.mark.parametrize(
    ("env", "num_envs", "options", "text"),
    [
        (POLES, 3, {}, "expected a multiple of the 2 tasks but received 3"),
        (["CartPole-v1", 3], 2, {}, "expected a Gymnasium id"),
        (["CartPole-v1", "CartPoel-v1"], 2, {}, "unknown env id 'CartPoel-v1'. Did you mean"),
        (["CartPole-v1", "weiss"], 2, {}, "cannot be one of several tasks"),
        (POLES, 2, {"batched": True, "num_workers": 1}, "expected one task in a shard"),
    ],
)
def test_a_wrong_list_is_refused(env, num_envs, options, text):
    with pytest.raises((TypeError, ValueError, envloom.EnvloomError), match=text):
        envloom.make(env, num_envs, start_method="inline", **options)


def test_the_command_line_and_config_files_take_several_ids(tmp_path):
    def summary(*arguments):
        flags = ["--steps", "2", "--json", "--start-method", "inline"]
        stats = json.loads(CliRunner().invoke(run.command, [*arguments, *flags]).stdout)
        return stats["env"], stats["num_envs"]

    (config := tmp_path / "pool.toml").write_text(f"env = {POLES}")
    assert summary(*POLES) == summary("--config", config) == ("CartPole-v1, CartPole-v0", 2)
    assert summary("--config", config, "-n", "6")[1] == 6
    assert summary("--config", config, "Acrobot-v1") == ("Acrobot-v1", 16)
    config.write_text("env = ['CartPole-v1', 3]")
    refusal = CliRunner().invoke(run.command, ["--config", config]).exception
    assert "env: expected an id or a list of ids" in str(refusal)


def with_gravity(g):
    return lambda: gymnasium.make("Pendulum-v1", g=g, max_episode_steps=3)


def test_callables_of_one_name_are_one_task_only_if_they_hold_the_same():
    named = functools.partial(gymnasium.make, "Pendulum-v1", g=3.0)
    tasks = [with_gravity(9.8), with_gravity(1.6), with_gravity(9.8), "Pendulum-v1", named]
    with envloom.make(tasks, start_method="inline", seed=0) as pool:
        pool.reset()
        assert pool.get_attr("g") == [9.8, 1.6, 9.8, 10.0, 3.0]
        for _ in range(3):
            returns = pool.step(np.zeros((5, 1))).episode_return
        stats, name = pool.stats()["tasks"], "with_gravity.<locals>.<lambda>"
    assert list(stats) == [f"{name} #1", f"{name} #2", "Pendulum-v1", "Pendulum-v1 #2"]
    assert stats[f"{name} #1"]["mean_return"] == pytest.approx(returns[[0, 2]].mean())
    assert stats[f"{name} #2"]["mean_return"] == pytest.approx(returns[1])
    assert describe_launch([with_gravity(1.6) for _ in range(3)], None, {}).recipe.tasks == [name]


OWN_CLASS = """
import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

class Pendulum(PendulumEnv):
    def __init__(self, g=1.6):
        super().__init__(g=g)
"""
REGISTERS = "gymnasium.register('Pendulum-v0', __name__ + ':Pendulum', kwargs={'g': 3.7})"


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize(
    ("more", "name", "g"),
    [("", "Pendulum", 1.6), ("", "Pendulum-v1", 10.0), (REGISTERS, "Pendulum", 3.7)],
    ids=["class", "exact_id", "own_id"],
)
def test_a_modules_name_is_an_id_only_if_exactly_so_or_the_modules_own(
    tmp_path, monkeypatch, more, name, g, is_imported
):
    (tmp_path / f"{(module := f'moon_{uuid.uuid4().hex}')}.py").write_text(OWN_CLASS + more)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        if is_imported:
            importlib.import_module(module)
        with envloom.make([f"{module}:{name}"] * 2, start_method="inline") as pool:
            assert pool.get_attr("g") == [g, g]
    finally:
        gymnasium.registry.pop("Pendulum-v0", None)


def test_a_name_that_a_module_lacks_is_not_taken_for_somebody_elses_id(tmp_path, monkeypatch):
    (tmp_path / "no_pendulum.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(envloom.EnvloomError, match="neither has nor registers 'Pendulum'"):
        envloom.make("no_pendulum:Pendulum", 1)


def test_envs_with_unlike_arguments_are_tasks_of_their_own():
    kwargs = [{"max_episode_steps": steps} for steps in (2, 3, 2)]
    with envloom.make("CartPole-v1", 3, env_kwargs=kwargs, start_method="inline") as pool:
        summary = pool.evaluate(lambda batch, rng: [0, 0, 0], 6).summary()
        assert list(pool.stats()["tasks"]) == list(summary)
    means = {task: x["mean"] for task, x in summary.items()}
    assert means == {"CartPole-v1 #1": 2, "CartPole-v1 #2": 3}
    recipe = describe_launch("CartPole-v1", 3, {"env_kwargs": kwargs}).recipe
    assert recipe.only(range(1, 3)).task_names == ["CartPole-v1 #2", "CartPole-v1 #1"]
    alike = describe_launch("CartPole-v1", 2, {"env_kwargs": kwargs[::2]}).recipe
    assert alike.task_names == ["CartPole-v1"]

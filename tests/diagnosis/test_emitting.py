import functools
import os
import re
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import envloom
from envloom.client.learning.sampling import RandomPolicy
from envloom.diagnosis.replay.emit_test import emit_test, is_unedited
from envloom.diagnosis.replay.literals import Literals
from envloom.shared.errors import Refused
from tests.diagnosis import envs
from tests.diagnosis.faulting import first_report, lock_report
from tests.support import run_cli


def run_python_file(path, *through, fixed):
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables.update({"BUG_IS_FIXED": "1"} if fixed else {})
    command = [sys.executable, *through, path.name]
    return subprocess.run(
        command, cwd=path.parent, env=variables, capture_output=True, text=True, timeout=100
    )


def assert_fails_until_fixed(path, evidence, *through):
    # Its text may well say "envloom", in the name of a folder: what counts is what it imports.
    assert not re.search(r"\b(import|from) envloom\b|\benvloom\.[a-z_]+\.", path.read_text())
    broken = run_python_file(path, *through, fixed=False)
    assert broken.returncode != 0 and evidence in broken.stdout + broken.stderr
    fixed = run_python_file(path, *through, fixed=True)
    assert fixed.returncode == 0, fixed.stdout + fixed.stderr


def emitted(report, folder):
    source, warning = emit_test(report)
    assert warning is None
    path = folder / "test_emitted.py"
    path.write_text(source)
    return path


@pytest.mark.parametrize(
    ("how", "evidence"),
    [("raise", "KeyError"), ("segfault", "Segmentation fault"), ("hang", "Timeout (")],
)
@pytest.mark.thorough_cases("hang-*")
def test_pytest_fails_on_the_file_until_the_bug_is_fixed(report_of, tmp_path, how, evidence):
    assert_fails_until_fixed(emitted(report_of(how), tmp_path), evidence, "-m", "pytest")


def test_an_env_that_exits_with_0_fails_the_test(report_of, tmp_path):
    run = run_python_file(emitted(report_of("exit"), tmp_path), "-m", "pytest", fixed=False)
    assert "1 failed" in run.stdout


def test_a_bad_output_fails_the_test(report_of, tmp_path):
    assert_fails_until_fixed(emitted(report_of("nan"), tmp_path), "holds NaN")


def test_a_test_that_could_not_fail_is_not_written(report_of):
    with pytest.raises(Refused, match="wrong in another way"):
        emit_test(report_of("info"))


def test_a_later_reset_gets_the_generator_that_it_had(tmp_path):
    report = lock_report(tmp_path, episode=-1, env_kwargs={"bad_roll": 3})
    assert report.panic.episode_index > 0
    assert_fails_until_fixed(emitted(report, tmp_path), "KeyError")


def test_wrappers_calls_and_nested_text_actions_are_written_out(tmp_path):
    def act(_, step):
        if step == 2:
            pool.set_attr("count", 7)
            pool.call("class_name")
        return {"word": ["boom" if step == 3 else "it's\n"], "volume": [[0.5, 0.1]]}

    wrapper = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=9)
    with envloom.make(envs.Parrot, 1, wrappers=[wrapper], report_dir=tmp_path) as pool:
        path = emitted(first_report(pool, act), tmp_path)
    assert "max_episode_steps=9" in path.read_text() and "pickle" not in path.read_text()
    assert_fails_until_fixed(path, "KeyError")


def test_a_turn_based_game_is_played_through_its_own_api(tmp_path):
    with envloom.make(envs.rigged_connect_four, 1, report_dir=tmp_path) as pool:
        pool.set_attr("column", 6)
        policy = RandomPolicy(pool.single_action_space, 0)
        report = first_report(pool, lambda batch, _: policy(batch))
    assert_fails_until_fixed(emitted(report, tmp_path), "KeyError")


def test_only_the_agents_that_live_are_given_actions(tmp_path):
    with envloom.make(envs.Crowd, 1, report_dir=tmp_path) as pool:
        report = first_report(pool, lambda _, step: [1, 1, step > 10])
    path = emitted(report, tmp_path)
    assert_fails_until_fixed(path, "Segmentation fault", "-X", "faulthandler")


def test_code_that_cannot_be_imported_is_pickled_with_a_warning(tmp_path):
    source, warning = emit_test(lock_report(tmp_path, env=lambda length: envs.Lock(length=length)))
    assert "a fix will not reach" in warning
    (tmp_path / "test_lambda.py").write_text(source)
    assert_fails_until_fixed(tmp_path / "test_lambda.py", "KeyError")


def test_the_command_names_the_file_and_overwrites_no_other(report_of, tmp_path):
    panic = report_of("raise").panic
    assert run_cli("replay", "--emit-test", panic.report_path, cwd=tmp_path).returncode == 0
    (path,) = tmp_path.iterdir()
    assert path.name == f"test_fault_{panic.fingerprint:016x}.py"
    assert path.stat().st_mode & 0o077 == 0  # it holds the env's arguments
    assert is_unedited(path.read_bytes())
    path.write_text(edited := path.read_text() + "# mine")
    run = run_cli("replay", panic.report_path, "--emit-test", path)
    assert (run.returncode, path.read_text()) == (2, edited)


_LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.floats(width=32).map(np.float32),
    st.booleans().map(np.bool_),
    st.lists(st.floats(width=16)).map(lambda x: np.array(x, np.float16)),
    st.lists(st.integers(0, 2**64 - 1)).map(lambda x: np.array(x, np.uint64)),
    st.sampled_from([envs.Lock, envs.strike, range(3)]),
)


@given(
    st.recursive(
        _LEAVES, lambda x: st.lists(x) | st.tuples(x) | st.dictionaries(st.text(), x), max_leaves=8
    )
)
def test_a_literal_evaluates_to_its_value(value):
    text = Literals()
    source = text(value)
    modules = {name.partition(".")[0]: __import__(name) for name in text.modules}
    with np.printoptions(floatmode="unique"):
        assert repr(eval(source, modules)) == repr(value)

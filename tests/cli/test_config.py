"""Config files and flags become the options of ``make``, or an error that names the mistake."""

import dataclasses
import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from envloom.cli.common.config import MAX_CONFIG, read_config
from envloom.cli.common.pool_flags import launch_of, pool_arguments, pool_options
from envloom.shared.errors import Refused
from envloom.shared.options import Options
from tests.support import ROOT

VERSION_1 = Path(__file__).parent / "configs" / "version1.toml"


def options_from(*arguments):
    @click.command()
    @pool_options()
    def command(**flags):
        return launch_of(pool_arguments(flags)).options

    arguments = list(map(str, arguments))
    handle = CliRunner()
    return handle.invoke(
        command, arguments, standalone_mode=False, catch_exceptions=False
    ).return_value


def test_a_checkpoints_path_is_relative_to_the_file(tmp_path):
    (tmp_path / "pool.toml").write_text('checkpoint = "envs"\ncheckpoint_every = 5\n')
    expected = {"checkpoint": str(tmp_path / "envs"), "checkpoint_every": 5}
    assert read_config(tmp_path / "pool.toml") == expected


def test_a_version_1_file_is_read():
    assert options_from("--config", VERSION_1) == Options(
        num_envs=3,
        env_kwargs={"max_episode_steps": 3},
        wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"],
        num_workers=2,
        seed=7,
        seeding="episode",
        autoreset="next_step",
        layout="debug",
        mask_format="bits",
        check_actions=True,
        columns={"decision_kind": "int8"},
        infos=False,
        fingerprint_every=4,
        event_capacity=8,
        on_fault="raise",
        allow_nan=True,
        fault_reward=-1.0,
        step_timeout=25.0,
        reset_timeout=None,
        start_timeout=None,
        restore_timeout=0.0,
        journal_size=1000,
        memory_limit=2 << 30,
        fault_budget=None,
        report_dir=VERSION_1.parent / "reports",
        batch_size=2,
        copy=True,
    )


def test_flags_win_over_the_file_even_where_they_restore_a_default():
    flags = ["--no-copy", "--infos", "--seed", "none", "--layout", "minimal", "-n", 5]
    changed = {"copy": False, "infos": True, "seed": None, "layout": "minimal", "num_envs": 5}
    expected = dataclasses.replace(options_from("--config", VERSION_1), **changed)
    assert options_from("--config", VERSION_1, *flags) == expected


def test_flags_take_json_sizes_and_repeated_wrappers():
    assert options_from(
        *("CartPole-v1", "--env-kwargs", '[{"a": null}, {"a": 2}]', "--memory-limit", "1.5GB"),
        *("--wrapper", "m:B", "--wrapper", "m:A", "--columns", '{"x": "f4"}'),
    ) == Options(
        num_envs=2,
        env_kwargs=[{"a": None}, {"a": 2}],
        memory_limit=1_500_000_000,
        wrappers=["m:B", "m:A"],
        columns={"x": "float32"},
    )


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    unix, windows = tmp_path / "unix.toml", tmp_path / "windows.toml"
    unix.write_bytes(VERSION_1.read_bytes())
    windows.write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(windows) == read_config(unix)


def test_none_is_none_in_any_case_but_not_among_an_envs_own_arguments(tmp_path):
    path = tmp_path / "pool.toml"
    path.write_text('report_dir = "None"\nenv_kwargs = { mode = "none" }')
    assert read_config(path) == {"report_dir": None, "env_kwargs": {"mode": "none"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"num_env = 4", "unknown key 'num_env'. Did you mean 'num_envs'?"),
        (b"num-envs = 4", "Did you mean 'num_envs'?"),
        (b"[pool]\nnum_envs = 4", "unknown key 'pool'"),
        (b"version = 2", "expected version 1 but received 2"),
        (b"version = true", "expected version 1 but received True"),
        (b'num_envs = "4"', "num_envs: expected an integer but received '4'"),
        (b'num_envs = "none"', "num_envs: expected an integer but received 'none'"),
        (b'infos = "false"', "infos: expected true or false"),
        (b'autoreset = "next-step"', "Did you mean 'next_step'?"),
        (b"step_timeout = nan", "step_timeout: expected"),
        (b"seed = 1\nseed = 2", "is not valid TOML"),
        (b"seed: 1", "line 1"),
        (b"x = " + b"[" * 5000, "is not valid TOML"),
        ("seed = 1".encode("utf-16"), "is not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_in_the_file_is_named(content, message, tmp_path):
    path = tmp_path / "pool.toml"
    path.write_bytes(content)
    with pytest.raises(Refused, match=f"^{re.escape(str(path))}.*{re.escape(message)}"):
        read_config(path)


def test_a_missing_or_huge_file_is_refused(tmp_path):
    path = tmp_path / "pool.toml"
    with pytest.raises(Refused, match=r"cannot read .*No such file"):
        read_config(path)
    path.write_bytes(b"#" * (MAX_CONFIG + 1))
    with pytest.raises(Refused, match=f"larger than {MAX_CONFIG:,} bytes"):
        read_config(path)


def test_the_manual_has_every_option_and_its_example_file_is_read(tmp_path):
    manual = (ROOT / "docs" / "options.md").read_text()
    assert [x.name for x in dataclasses.fields(Options) if f"| `{x.name}` |" not in manual] == []
    path = tmp_path / "pool.toml"
    path.write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    assert options_from("--config", path).num_envs == 32

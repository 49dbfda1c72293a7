"""``envloom evaluate``: play an exact number of episodes with a policy, and sum up."""

import contextlib
import copy
import json
import pkgutil
from pathlib import Path
from typing import Any

import click
import numpy as np
from gymnasium import Space

from envloom.cli.common.dashboard import print_signatures
from envloom.cli.common.pool_flags import launch_of, pool_arguments, pool_options
from envloom.cli.common.streams import stdout_to_stderr
from envloom.client.batch import Batch, frame_of
from envloom.client.learning.episode_player import Policy
from envloom.client.learning.evaluation import Evaluation, TaskSummary, summary_of, values_of
from envloom.client.learning.sampling import sample_legal
from envloom.client.learning.video import import_encoder
from envloom.client.make import open_private
from envloom.client.pool import Pool
from envloom.shared.errors import Refused, StartError
from envloom.shared.fingerprints import episode_seed
from envloom.shared.recipe import is_list
from envloom.shared.spaces.actions import from_rows
from envloom.shared.spaces.leaves import entry_of
from envloom.shared.text import one_line

_MOST_ENVS = 16  # by default
_ARRAYS = "returns", "lengths", "faulted", "seat_returns", "agent_returns"


@click.command("evaluate")
@click.option("--policy", metavar="MODULE:NAME", help="Takes (batch, rng). Default: random.")
@click.option("--episodes", type=click.IntRange(1, 10**8), default=100, help="Default: 100.")
@click.option(
    "--video",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for a video of each episode.",
)
@click.option("--seed", type=click.IntRange(0, 2**63), help="Episode k gets seed + k. Default: 0.")
@click.option("--success", metavar="KEY", help="Also sum up this key of each episode's last info.")
@click.option("--json", "as_json", is_flag=True, help="Print every episode as JSON.")
@pool_options(without=["batch_size", "groups", "copy", "seed"])
def command(**flags: Any) -> None:
    """Play exactly so many episodes of ENV, and print the mean return with its 95% interval.

    Episode k begins with reset(seed=SEED + k), however many envs play.
    """
    arguments = pool_arguments(flags, seed=0)
    episodes, video = arguments["episodes"], arguments["video"]
    if not isinstance(arguments.get("env_kwargs"), list):
        tasks = len(arguments["env"]) if is_list(arguments["env"]) else 1
        arguments.setdefault("num_envs", -(-min(episodes, _MOST_ENVS) // (tasks or 1)) * tasks)
    launch = launch_of(arguments)
    seed = launch.options.seed or 0
    # What an env or the policy prints must not end up in the JSON.
    with stdout_to_stderr(arguments["as_json"]):
        policy = _load(arguments["policy"]) if arguments["policy"] else _RandomByEpisode()
        with _open_rendering(arguments) if video else open_private(launch) as pool:
            try:
                result = pool.evaluate(policy, episodes, seed=seed, video=video)
            except OSError as error:
                if Path(str(error.filename)).parent != video:  # the policy's own
                    raise
                raise Refused(f"--video: {error}") from None
            signatures = pool.stats()["signatures"]
    success = arguments["success"]
    successes = _successes(result, success) if success else None
    if arguments["as_json"]:
        about = {"env": launch.recipe.name, "seed": seed}
        click.echo(json.dumps(about | _plain(result, success), indent=1))
    else:
        _print_summary(result, launch.recipe.name, seed, video, successes)
        if len(set(result.tasks)) > 1:
            _print_tasks(result, success)
        print_signatures(signatures)


def _load(reference: str) -> Policy:
    """A class, such as a torch module's, is built with no arguments."""
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise Refused(f"--policy: cannot load {reference!r}: {error}") from None
    if not callable(found):
        raise Refused(f"--policy: expected MODULE:NAME of a callable but received {found!r:.80}")
    return found() if isinstance(found, type) else found


def _open_rendering(arguments: dict[str, Any]) -> Pool:
    try:
        import_encoder()
        arguments["video"].mkdir(parents=True, exist_ok=True)
    except (ModuleNotFoundError, OSError) as error:
        raise Refused(f"--video: {error}") from None
    given, mode = arguments.get("env_kwargs") or {}, {"render_mode": "rgb_array"}
    kwargs = [mode | each for each in given] if isinstance(given, list) else mode | given
    with contextlib.suppress(StartError):  # a callable may choose its render mode by itself
        return open_private(launch_of({**arguments, "env_kwargs": kwargs}))
    return open_private(launch_of(arguments))


class _RandomByEpisode:
    """Random legal actions from each episode's own seed, so the number of envs changes nothing."""

    def __init__(self) -> None:
        self._spaces: dict[int, tuple[tuple[int, int], Space]] = {}  # by env, with their episode

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Any:
        frame = frame_of(batch)
        spec, masks = frame.layout.spec, frame.dense_masks()
        width, actions = len(spec.agents) or 1, []
        seeds, indices = (frame.per_env(x).tolist() for x in ("episode_seed", "episode_index"))
        for env, episode in enumerate(zip(seeds, indices, strict=True)):
            known, space = self._spaces.get(env) or (None, copy.deepcopy(spec.action_space))
            if known != episode:
                space.seed(episode_seed(episode[0], 0, 0))  # not the env's own stream
                self._spaces[env] = episode, space
            own = None if masks is None else masks[env * width : (env + 1) * width]
            if own is None or own.all():  # the same draws before and after a mask is first seen
                actions += [space.sample() for _ in range(width)]
            else:
                drawn = sample_legal(own, space, rng=space.np_random)
                actions += [entry_of(drawn, row) for row in range(width)]
        return from_rows(spec, actions)


def _successes(result: Evaluation, key: str) -> np.ndarray:
    try:
        return values_of(result, key)
    except Refused as error:
        raise Refused(f"--success: {error}") from None


def _plain(result: Evaluation, success: str | None) -> dict[str, Any]:
    def finite(values: Any) -> Any:  # JSON has no NaN
        return np.where(np.isfinite(values), values, np.array(None)).tolist()

    def by_task(key: str | None) -> dict[str, Any]:
        summaries = result.summary(key).items()
        return {task: {name: finite(x) for name, x in each.items()} for task, each in summaries}

    arrays = {name: getattr(result, name) for name in _ARRAYS}
    return {
        "episodes": len(result.faulted),
        "mean": finite(result.mean),
        "interval": finite(result.interval),
        **{name: None if values is None else values.tolist() for name, values in arrays.items()},
        "videos": [path and str(path) for path in result.videos],
        "tasks": result.tasks,
        "summary": by_task(None),
        "success": by_task(success) if success else None,
    }


def _numbers(values: Any) -> str:
    text = ", ".join(f"{value:.6g}" for value in np.ravel(values))
    return f"[{text}]" if np.ndim(values) else text


def _span(summary: TaskSummary) -> str:
    return " to ".join(map(_numbers, summary["interval"]))


def _print_summary(
    result: Evaluation, env: str, seed: int, video: Path | None, successes: np.ndarray | None
) -> None:
    count, faulted = len(result.faulted), result.faulted
    lines = {
        "env": f"{one_line(env)}, seeds {seed} to {seed + count - 1}",
        "episodes": f"{(~faulted).sum():,} whole, {faulted.sum():,} faulted",
    }
    scores = {"return": result.returns}
    if result.seat_returns is not None:
        scores = {f"seat {seat}": x for seat, x in enumerate(result.seat_returns.T)}
    for label, values in (scores | ({} if successes is None else {"success": successes})).items():
        summary = summary_of(values, faulted)
        lines[label] = f"mean {_numbers(summary['mean'])}, 95% interval {_span(summary)}"
    lines["length"] = f"mean {_numbers(result.lengths.mean())}"
    if result.agent_returns is not None:
        lines["agents"] = f"mean {_numbers(result.agent_returns.mean(axis=0))}"
    if video:
        lines["videos"] = f"{sum(map(bool, result.videos)):,} in {one_line(str(video))}"
    for label, text in lines.items():
        click.echo(click.style(label.ljust(10), bold=True) + text)


def _print_tasks(result: Evaluation, success: str | None) -> None:
    columns = {"return": result.summary()} | (
        {"success": result.summary(success)} if success else {}
    )
    rows = [["task", "episodes", *(x for name in columns for x in (name, "95% interval"))]]
    for task, summary in columns["return"].items():
        cells = (
            x for of in columns.values() for x in (_numbers(of[task]["mean"]), _span(of[task]))
        )
        rows.append([one_line(task), f"{summary['episodes']:,}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    click.echo()
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        click.echo(click.style(line, bold=True) if row is rows[0] else line)

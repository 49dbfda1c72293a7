"""``envloom check``: is an env true to its spaces, deterministic and replayable?"""

import dataclasses
import json
from typing import Any

import click

from envloom.cli.common.pool_flags import launch_of, pool_arguments, pool_options
from envloom.diagnosis.check.check import Checkup, check
from envloom.diagnosis.check.recovery import Recovery
from envloom.shared.recipe import is_list
from envloom.shared.text import one_line, printable

_ANSWERS = {True: "yes", False: "NO", None: "not checked"}
_LABELS = {"runs": "runs cleanly", "spaces": "true to its spaces"}
# The check sets these itself, or they change nothing that it looks at.
_NOT_OFFERED = (
    "autoreset", "batch_size", "copy", "fault_budget", "fault_reward", "fingerprint_every",
    "groups", "mask_format", "memory_limit", "on_fault", "restore_timeout",
)  # fmt: skip


@click.command("check")
@click.option(
    "--steps",
    type=click.IntRange(1, 100_000),
    default=300,
    help="Steps after each of the two resets. Default: 300.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@pool_options(without=_NOT_OFFERED)
def command(**flags: Any) -> None:
    """Tell whether ENV is true to its spaces, deterministic and replayable, and what to change.

    Exits 0 when it is all of these and 1 when it is not. It plays random legal actions in two
    envs: on one worker, and then on a worker each, unless --num-workers says otherwise. It also
    kills a worker, to tell which way the env recovers.
    """
    arguments = pool_arguments(flags, seed=0)
    if not (is_list(arguments["env"]) or is_list(arguments.get("env_kwargs"))):
        arguments.setdefault("num_envs", 2)
    launch = dataclasses.replace(launch_of(arguments), prints_to_stderr=arguments["as_json"])
    checkup = check(launch, arguments["steps"])
    if arguments["as_json"]:
        answers = {name: finding.ok for name, finding in checkup.findings.items()}
        result = {"env": launch.recipe.name, "ok": checkup.ok, **answers}
        click.echo(json.dumps({**result, **dataclasses.asdict(checkup)}, indent=1))
    else:
        click.echo(printable(_describe(launch.recipe.name, checkup)))
    click.get_current_context().exit(0 if checkup.ok else 1)


def _describe(name: str, checkup: Checkup) -> str:
    lines = [one_line(name)]
    for question, finding in checkup.findings.items():
        lines.append(f"  {_LABELS.get(question, question)}: {_ANSWERS[finding.ok]}")
        lines += [f"    {line}" for line in finding.detail.splitlines()]
        if finding.advice:
            lines.append(f"    What to change: {finding.advice}")
    lines += _recovery(checkup.recovery)
    lines += [f"  Gymnasium warns: {one_line(text, 500)}" for text in checkup.warnings]
    return "\n".join(lines)


def _recovery(recovery: Recovery | None) -> list[str]:
    if recovery is None:
        return ["  recovers from: not checked", "    a fault came before a worker could be killed"]
    lines = [recovery.why, recovery.detail]
    if recovery.left_out is None:
        lines.append("no state of it was captured")
    elif not recovery.left_out:
        lines.append("a captured state leaves out no attribute that may be state")
    for name, reason in (recovery.left_out or {}).items():
        lines.append(f"a captured state leaves out {name}, which {reason}")
    way = "a standby" if recovery.way == "standby" else recovery.way
    return [f"  recovers from: {way}", *(f"    {one_line(line, 500)}" for line in lines)]

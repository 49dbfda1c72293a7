"""``envloom check``: is an env true to its spaces, deterministic and replayable?"""

import dataclasses
import json
from typing import Any

import click

from envloom.cli.common.pool_flags import launch_of, pool_arguments, pool_options
from envloom.diagnosis.check.check import Checkup, check
from envloom.diagnosis.check.outside import Outside
from envloom.diagnosis.check.recovery import Recovery
from envloom.diagnosis.check.states import States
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
    says what the env touches outside its process, how it recovers, whether its state can be saved,
    and which options to use. The env is built and stepped for real, as by `envloom run`.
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
    lines += _outside(checkup.outside) + _recovery(checkup.recovery) + _states(checkup.states)
    lines += [f"  Gymnasium warns: {one_line(text, 500)}" for text in checkup.warnings]
    return "\n".join(lines + _options(checkup))


def _section(title: str, answer: str, *details: str) -> list[str]:
    return [f"  {title}: {answer}", *(f"    {one_line(line, 1000)}" for line in details)]


def _outside(outside: Outside | None) -> list[str]:
    title = "touches outside its process"
    if outside is None:
        return _section(title, _ANSWERS[None])
    if outside.unknown and not outside.effects:
        return _section(title, "not known", outside.unknown, *outside.logs)
    answer = "YES" if outside.effects else "only logs" if outside.logs else "nothing"
    return _section(title, answer, *outside.effects, *outside.logs)


def _states(states: States | None) -> list[str]:
    titles = "its state is whole", 'state_by="replay" is exact'
    if states is None:
        return [line for title in titles for line in _section(title, _ANSWERS[None])]
    pairs = zip(titles, (states.given, states.replay), strict=True)
    return [line for title, x in pairs for line in _section(title, _ANSWERS[x.ok], x.detail)]


def _options(checkup: Checkup) -> list[str]:
    details, options = [], checkup.options
    if not (options or checkup.states):
        cure = "Mend the fault above, or avoid it with fewer --steps or another --seed."
        return _section("options to use", _ANSWERS[None], cure)
    if options:
        flags = (
            f"--{name.replace('_', '-')}{f' {x}' * (x is not True)}" for name, x in options.items()
        )
        details.append(f"on the command line: {' '.join(flags)}")
    repeats = options.keys() & {"repeatable", "state_by"}
    if repeats and not (checkup.outside and checkup.outside.is_harmless):
        details.append("Use them only if it does no harm when the env takes a step a second time.")
        details.append(
            "Otherwise pass isolate=True, so that no crash costs another env its episode."
        )
    if checkup.states and checkup.states.given.ok is False:
        if checkup.takes_snapshots:
            details.append('If its snapshot() covers all of its state, pass state_by="capture".')
        elif not checkup.states.replay.ok:
            details.append("None saves this env. Give it snapshot() -> bytes and restore(bytes).")
    keywords = (f"{name}={x if x is True else json.dumps(x)}" for name, x in options.items())
    return _section("options to use", ", ".join(keywords) or "none", *details)


def _recovery(recovery: Recovery | None) -> list[str]:
    if recovery is None:
        return _section("recovers from", _ANSWERS[None], "a fault came before a worker was killed")
    lines = [recovery.why, recovery.detail]
    if recovery.left_out is None:
        lines.append("no state of it was captured")
    elif not recovery.left_out:
        lines.append("a captured state leaves out no attribute that may be state")
    for name, reason in (recovery.left_out or {}).items():
        lines.append(f"a captured state leaves out {name}, which {reason}")
    way = recovery.way if recovery.way == "captured state" else f"a {recovery.way}"
    return _section("recovers from", way, *lines)

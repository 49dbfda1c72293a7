"""``envloom replay``: make a reported fault happen again."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

import click

from envloom.cli.common.outputs import writing
from envloom.cli.common.streams import stdout_to_stderr
from envloom.diagnosis.replay.anchors import Loading
from envloom.diagnosis.replay.debugger import debug
from envloom.diagnosis.replay.emit_test import emit_test, is_unedited
from envloom.diagnosis.replay.filming import check_filmable, film
from envloom.diagnosis.replay.player import episode_of
from envloom.diagnosis.replay.replay import Replay, replay
from envloom.diagnosis.replay.shrink import shrink
from envloom.shared.errors import Refused
from envloom.shared.faults.panic import panic_to_plain
from envloom.shared.faults.reports import Report, read_report, write_report
from envloom.shared.faults.status import Status
from envloom.shared.file_writer import write_file
from envloom.shared.text import one_line, printable

_CHARACTERS_SHOWN = 4000
_SECONDS = click.FloatRange(min=0.001)


@click.command("replay")
@click.argument("report_file", metavar="REPORT", required=False, type=click.Path())
@click.option("--pdb", "debugs", is_flag=True, help="Stop the debugger in the failing frame.")
@click.option("--shrink", "shrinks", is_flag=True, help="Look for fewer actions with the same bug.")
@click.option("--shrink-seconds", type=_SECONDS, default=60.0, help="For that search. Default: 60.")
@click.option(
    "--emit-test",
    "test_file",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Write a pytest file that needs only the env. Default: test_fault_FINGERPRINT.py.",
)
@click.option("--output", "-o", type=click.Path(dir_okay=False), help="Save the shrunk report.")
@click.option(
    "--video",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the episode up to the fault, as .mp4, .webm or .gif.",
)
@click.option("--timeout", type=_SECONDS, help="Seconds for a step or reset. Default: the run's.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    report_file: str | None,
    debugs: bool,
    shrinks: bool,
    shrink_seconds: float,
    test_file: str | None,
    output: str | None,
    video: Path | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Rebuild REPORT's env, feed it the journalled actions and show the fault again.

    Exits 0 when the same fault recurs and 1 when it does not. This runs the code that the report
    holds or names: replay only reports that you trust. The env is built and stepped for real, many
    times under --shrink, so it writes to the same files and databases as it did in the run.
    """
    if report_file is None and test_file:  # as in `replay --emit-test REPORT`
        report_file, test_file = test_file, ""
    if report_file is None:
        raise click.UsageError("Name a REPORT. `envloom panics` lists them.")
    if os.path.isdir(report_file):
        raise Refused(f"{report_file} is a folder: `envloom panics` lists the reports in it")
    if output and not shrinks:
        raise click.UsageError("--output saves the report that --shrink makes: pass both.")
    if debugs and as_json:
        raise click.UsageError("--pdb is interactive, and cannot go with --json.")
    report = read_report(report_file)
    runs_bare = debugs or test_file is not None
    if report.recipe.is_async and (runs_bare or video):
        raise Refused("the report of an async env takes no --pdb, --emit-test or --video")
    if report.panic.code == Status.OUT_OF_MEMORY and runs_bare:
        raise Refused("--pdb and --emit-test would run this env without its memory_cap")
    _refuse_to_overwrite(output)
    test_path = None if test_file is None else _test_path(test_file, report)
    _refuse_to_overwrite(test_path, unless=is_unedited)
    if video:
        _refuse_to_overwrite(video)
        check_filmable(report, video)

    def say(text: str) -> None:
        click.echo(printable(text), err=as_json)

    say(_announcement(report, timeout))
    with stdout_to_stderr(as_json):
        result = replay(report, timeout=timeout)
        summary = _summary(result)
        say("\n".join(_conclusion(result)))
        if result.recurred and shrinks:
            report, summary["shrunk"] = _shrink(result, shrink_seconds, timeout, output, say)
        if test_path:  # for a bug that is fixed by now, too
            source, warning = emit_test(report, timeout=timeout, loading=result.loading)
            _refuse_to_overwrite(test_path, unless=is_unedited)  # a replay may take minutes
            _save(test_path, lambda path: write_file(path, [source.encode()], private=True), say)
            if warning:
                say(warning)
            summary["test_file"] = str(test_path)
        if video:
            played = report if result.recurred else _up_to_the_fault(result)
            summary["video"] = _film(played, video, result.loading, say)
    if debugs and result.playback.panic:
        played = report if result.recurred else _up_to_the_fault(result)
        debug(played, result.playback.panic, say, result.loading)
    if as_json:
        click.echo(json.dumps(summary, indent=1))
    click.get_current_context().exit(0 if result.recurred else 1)


def _test_path(given: str, report: Report) -> Path:
    name = f"test_fault_{report.panic.fingerprint:016x}.py"
    return Path(given, name) if not given or os.path.isdir(given) else Path(given)


def _refuse_to_overwrite(
    path: str | Path | None, unless: Callable[[bytes], bool] | None = None
) -> None:
    if path is None or not os.path.isfile(path) or not os.path.getsize(path):
        return
    if not (unless and os.access(path, os.R_OK) and unless(Path(path).read_bytes())):
        raise Refused(f"{path} exists already: remove it, or name another file")


def _announcement(report: Report, timeout: float | None) -> str:
    panic, steps = report.panic, episode_of(report).steps
    text = f"Report: {panic}\nReplaying {steps:,} step(s) of {one_line(report.recipe.name)}."
    limit = report.options.get(f"{panic.stage}_timeout")
    if panic.code == Status.TIMEOUT and timeout is None and isinstance(limit, float):
        text += f" A hang takes {limit:g} s to show; --timeout changes that."
    return text


def _conclusion(result: Replay) -> list[str]:
    then, playback = result.report.panic, result.playback
    now, difference = playback.panic, playback.difference
    lines = ["", now.traceback.rstrip() or now.message, ""] if now else []
    if now and result.recurred:
        lines.append(f"The fault recurred, with the same fingerprint ({_both(now.fingerprint)}).")
    else:
        lines.append(f"The fault did not recur (fingerprint {_both(then.fingerprint)}).")
        if now:
            lines.append(f"Another came in its place: {now}")
        elif playback.steps < episode_of(result.report).steps:
            lines.append(f"The episode ended early, after {playback.steps:,} step(s).")
    if difference:
        moment = "the reset's" if difference.step == 0 else f"after {difference.step:,} action(s)"
        lines.append(
            f"The observations first differ at step {difference.step} ({moment}), in "
            f"{difference.field} of env {difference.env_id}. Either the env has changed or it "
            "is not replayable: `envloom check` tells which."
        )
    elif not result.recurred:
        lines.append(_no_difference(result))
    lines += [f"The env refused a recorded call or setting, {each}" for each in playback.refused]
    if result.loading is Loading.ALL:
        lines.append(
            "That took the attributes that the run's constructor made: with those of a new env, "
            "an observation differed and the fault did not recur. Either the constructor draws "
            "at random, or it has changed, and then this replay has undone the change."
        )
    if result.misfit:
        lines.append(f"The report's state was not loaded: {one_line(result.misfit)}.")
    if not result.recurred:
        if result.lost is None:
            lines.append("The report holds no captured state of the env or its wrappers.")
        for name, reason in (result.lost or {}).items():
            lines.append(one_line(f"The report lacks {name}, which {reason}."))
        lines += [f"The report was made with {each}." for each in result.other_versions]
    return lines


def _both(fingerprint: int) -> str:
    return f"{fingerprint:016x}, or {fingerprint} in decimal"


def _no_difference(result: Replay) -> str:
    compared = any(result.playback.digests)
    seen = "No observation differs from the record." if compared else "No observation is on record."
    if result.playback.panic:
        return seen
    if result.came_from_outside:
        return f"{seen} The worker was killed or stopped, most likely from outside the env."
    return f"{seen} The bug is fixed, or depends on something that the journal does not hold."


def _summary(result: Replay) -> dict[str, object]:
    playback = result.playback
    return {
        "recurred": result.recurred,
        "expected": panic_to_plain(result.report.panic),
        "observed": playback.panic and panic_to_plain(playback.panic),
        "steps": playback.steps,
        "first_difference": playback.difference and dataclasses.asdict(playback.difference),
        "state_loaded": result.loading.value,
        "shrunk": None,
        "test_file": None,
        "video": None,
    }


def _shrink(
    result: Replay,
    seconds: float,
    timeout: float | None,
    output: str | None,
    say: Callable[[str], None],
) -> tuple[Report, dict[str, object]]:
    shrunk = shrink(
        result.report, result.playback, seconds=seconds, timeout=timeout, loading=result.loading
    )
    before, after = episode_of(result.report).steps, episode_of(shrunk.report).steps
    found = f"Shrunk from {before:,} to {after:,}" if after < before else f"Still {before:,}"
    cut_short = "" if shrunk.finished else ", when --shrink-seconds ran out"
    say(f"{found} action(s) after {shrunk.runs:,} run(s){cut_short}:")
    say("  " + one_line(json.dumps(shrunk.actions), _CHARACTERS_SHOWN))
    if output:
        _save(output, lambda path: write_report(shrunk.report, path), say)
    summary = {"steps": after, "actions": shrunk.actions, "finished": shrunk.finished}
    return shrunk.report, summary


def _film(report: Report, path: Path, loading: Loading, say: Callable[[str], None]) -> str | None:
    if not episode_of(report).steps:
        say("There is no video: the fault came in the reset, before anything could be shown.")
        return None

    def write(path: Path) -> None:
        playback = film(report, path, loading)
        if playback.panic:
            say(f"The video ends early, at another fault: {playback.panic}")
        if playback.difference:
            say(f"From step {playback.difference.step} on, the video differs from the record.")

    _save(path, write, say)
    return str(path)


def _save(path: str | Path, write: Callable[[Path], object], say: Callable[[str], None]) -> None:
    with writing(path):
        write(Path(path))
    say(f"Wrote {path}")


def _up_to_the_fault(result: Replay) -> Report:
    episode = dataclasses.replace(episode_of(result.report), steps=result.playback.steps)
    return dataclasses.replace(result.report, episode=episode)

"""The names that the manual shows. Run this to record new ones: `python -m tests.public_names`."""

import dataclasses
import inspect
import re
from pathlib import Path

import click

import envloom
from envloom.cli import main
from envloom.shared.options import Options
from envloom.shared.protocol.stats import Stats, WorkerStats

ROOT = Path(envloom.__file__).parents[1]
RECORD = Path(__file__).with_suffix(".txt")


def _with_arguments(name, function):
    yield name
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{name}({each.name}=)"


def _of_class(name, public):
    has_constructor_in_manual = "Args:" in (public.__doc__ or "")
    yield from _with_arguments(name, public.__init__) if has_constructor_in_manual else [name]
    own = [base for base in public.__mro__ if base.__module__.startswith("envloom.")]
    members = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    for key in members:
        if not key.startswith("_"):
            member = getattr(public, key, None)
            is_ours = inspect.isroutine(member) and hasattr(member, "__module__")
            yield from _with_arguments(f"{name}.{key}", member) if is_ours else [f"{name}.{key}"]


def _in_python():
    for key in [*envloom.__all__, "VecEnv"]:
        public = getattr(envloom, key)
        yield from (_of_class if inspect.isclass(public) else _with_arguments)(key, public)
    yield from (f"make({field.name}=)" for field in dataclasses.fields(Options))
    yield from (f'stats()["{key}"]' for key in Stats.__annotations__)
    yield from (f'stats()["workers"][i]["{key}"]' for key in WorkerStats.__annotations__)


def _in_commands():
    """A flag that stands for an option of `make` is promised with that option."""
    options = {field.name for field in dataclasses.fields(Options)}
    context = click.Context(main)
    for name in main.list_commands(context):
        yield f"envloom {name}"
        for each in main.get_command(context, name).params:
            if isinstance(each, click.Option) and (name == "run" or each.name not in options):
                yield from (f"envloom {name} {flag}" for flag in each.opts)


def _in_pages():
    """Metrics, keys of infos and environment variables."""
    for page in [*ROOT.glob("CONTRIBUTING.md"), *(ROOT / "docs").glob("*.md")]:
        yield from re.findall(r"\b(?:envloom_[a-z_]+|ENVLOOM_[A-Z_]+)\b", page.read_text())


def public_names():
    return {*_in_python(), *_in_commands(), *_in_pages()}


def recorded_names():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{name}\n" for name in sorted(recorded_names() | public_names())))

"""The two flags with which ``run`` and ``serve`` save their pool, and resume it."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from envloom.cli.common.outputs import writing
from envloom.shared.errors import Refused
from envloom.shared.file_writer import check_writable

_Command = TypeVar("_Command", bound=Callable[..., Any])


def checkpoint_options(command: _Command) -> _Command:
    every = click.option(
        "--checkpoint-every",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="Also save at this interval.",
    )
    path = click.option(
        "--checkpoint",
        type=click.Path(dir_okay=False),
        help="Resume from this file if it is there. Save to it on SIGTERM and at the end.",
    )
    return path(every(command))


def checkpoint_of(arguments: Mapping[str, Any]) -> tuple[str | None, float | None]:
    """The path and the interval. A file that cannot be written is found now, and not at the end."""
    path, every = arguments["checkpoint"], arguments["checkpoint_every"]
    if every is not None and (path is None or math.isnan(every)):
        raise Refused("--checkpoint-every: expected some seconds, and --checkpoint FILE with it")
    if path is None:
        return None, None
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise Refused(f"--checkpoint: expected a file to resume from, but {path!r} is none")
    with writing(path):
        check_writable(path)
    return path, every

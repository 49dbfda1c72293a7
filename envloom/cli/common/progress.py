"""Live progress on standard error: a bar in a terminal, and a line a second elsewhere."""

import contextlib
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from envloom.shared.text import one_line


@contextlib.contextmanager
def live_progress(name: str, *, background: bool = True) -> Iterator[Callable[[float, str], None]]:
    """With no ``background`` it starts no thread, and shows nothing outside a terminal."""
    console = Console(stderr=True)
    columns = [TextColumn("{task.description}", markup=False), BarColumn()]
    columns.append(TextColumn("{task.fields[status]}"))
    piped = not console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=background, transient=True, disable=piped
    ) as progress:
        task = progress.add_task(one_line(name, 40), total=1, status="")
        printed = time.monotonic()

        def show(share: float, status: str) -> None:
            nonlocal printed
            progress.update(task, completed=share, status=status, refresh=not background)
            if background and piped and time.monotonic() - printed >= 1:
                printed = time.monotonic()
                click.echo(f"{share:4.0%}  {status}", err=True)

        yield show

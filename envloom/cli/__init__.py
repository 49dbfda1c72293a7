"""The command line. Each subcommand is the ``command`` of the module with its name."""

import importlib

import click

from envloom import __version__
from envloom.shared.errors import EnvloomError
from envloom.shared.text import printable

_NAMES = (
    "run", "evaluate", "serve", "status", "top", "stop", "panics", "replay", "clean", "check",
    "stress", "bench",
)  # fmt: skip


class _Failure(click.ClickException):
    exit_code = 2  # 1 is an answer: replay, check, stress and status use it for "no"


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in _NAMES:
            return importlib.import_module(f"envloom.cli.{name}").command
        from envloom.shared.options import suggestion

        raise click.UsageError(f"No such command {name!r}.{suggestion(name, _NAMES)}", context)

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except EnvloomError as error:
            raise _Failure(printable(str(error))) from None


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="envloom")
@click.pass_context
def main(context: click.Context) -> None:
    """A shared-memory environment server for reinforcement learning.

    With no command, it runs a bundled env for a few seconds and contains one crash.
    """
    if context.invoked_subcommand is None:
        run = importlib.import_module("envloom.cli.run").command
        with run.make_context("run", [], parent=context) as inner:
            run.invoke(inner)

"""The flags of the commands that make a pool, derived from ``Options`` and merged with --config."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from envloom.cli.common.config import OPTION_FIELDS, read_config
from envloom.client.make import describe_launch
from envloom.shared.errors import Refused
from envloom.shared.protocol.launch import Launch
from envloom.shared.recipe import is_list, working_folder

Command = TypeVar("Command", bound=Callable[..., object])


class _Value(click.ParamType):
    """A flag's text as the Python value that ``make`` would take. ``Options`` then checks it."""

    def __init__(self, field: dataclasses.Field[Any]) -> None:
        kind = str(field.type)
        self._takes_none = "None" in kind
        self._parsers: list[Callable[[str], object]]
        if field.name in ("env_kwargs", "columns"):
            self.name, self._parsers = "json", [json.loads]
        elif kind.startswith("int"):
            self.name, self._parsers = "integer", [int, str] if "str" in kind else [int]
        elif kind.startswith("float"):
            self.name, self._parsers = "number", [float]
        else:
            self.name, self._parsers = "text", [str]

    def convert(
        self, value: object, param: click.Parameter | None, context: click.Context | None
    ) -> object:
        if not isinstance(value, str):
            return value
        if self._takes_none and value.lower() == "none":
            return None
        for parse in self._parsers:
            with contextlib.suppress(ValueError, RecursionError):
                return parse(value)
        self.fail(f"expected {self.name} but received {value!r:.80}", param, context)


def _cores(text: str) -> bool | list[int]:
    words = {"all": True, "none": False}
    try:
        return words[text] if text in words else [int(core) for core in text.split(",")]
    except ValueError:
        raise ValueError(
            f"expected all, none or cores such as 0,2 but received {text!r:.80}"
        ) from None


def pool_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Add ENV, --config and a flag per option. Pass them all on to ``pool_arguments``."""

    def decorate(command: Command) -> Command:
        for name, field in reversed(OPTION_FIELDS.items()):
            if name in without:
                continue
            flag, text = f"--{name.replace('_', '-')}", field.metadata["help"]
            if name == "wrappers":
                metavar = "MODULE:NAME"
                option = click.option("--wrapper", name, multiple=True, metavar=metavar, help=text)
            elif name == "pin":
                text = "Pin the workers: all (the usable cores), none, or cores such as 0,2."
                option = click.option(flag, type=_cores, metavar="CORES", help=text)
            elif field.type == "bool":
                option = click.option(f"{flag}/--no-{flag[2:]}", default=field.default, help=text)
            else:
                shown = field.default is not None and name != "num_envs"
                text += f" Default: {field.default}." if shown else ""
                short = {"num_envs": ["-n"], "num_workers": ["-w"]}.get(name, [])
                option = click.option(flag, *short, type=_Value(field), help=text)
            command = option(command)
        config = click.Path(dir_okay=False, path_type=Path)
        text = "A TOML file of these options. Flags win over it."
        command = click.option("--config", type=config, help=text)(command)
        return click.argument("env", nargs=-1)(command)

    return decorate


def pool_arguments(flags: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Every argument of the command: as typed, else from the config file, else by default.

    The pool's own options are left out unless somebody set them, or ``defaults`` does.
    """
    context = click.get_current_context()
    flags = dict(flags)
    config = flags.pop("config")
    source = context.get_parameter_source
    typed = {name: flags[name] for name in flags if source(name) == ParameterSource.COMMANDLINE}
    own = {param.name: param for param in context.command.params if param.name in flags}
    if not flags["env"]:
        typed.pop("env", None)
    filed = read_config(config) if config else {}
    for name in filed.keys() & own.keys() - {"env", *OPTION_FIELDS}:
        try:
            filed[name] = own[name].type_cast_value(context, str(filed[name]))
        except click.BadParameter as error:
            raise Refused(f"{config}: {name}: {error.message}") from None
    unset = {name: value for name, value in flags.items() if name not in OPTION_FIELDS}
    applicable = {name: value for name, value in filed.items() if name in flags}
    arguments = {**unset, **defaults, **applicable, **typed}
    if is_list(env := arguments["env"]) and len(env) == 1:
        arguments["env"] = env[0]
    if config and not arguments["env"]:
        raise Refused(
            f'{config} names no env. Add a line such as env = "CartPole-v1", or give ENV.'
        )
    return arguments


def launch_of(arguments: dict[str, Any]) -> Launch:
    """The pool that ``pool_arguments`` describes."""
    if not arguments["env"]:
        raise click.UsageError("Name an env, here or as `env` in the --config file.")
    if working_folder() not in sys.path:  # as `python -m` has it, so that "module:name" finds yours
        sys.path.append(working_folder())
    options = {name: value for name, value in arguments.items() if name in OPTION_FIELDS}
    lists = filter(is_list, (options.get("env_kwargs"), arguments["env"]))
    num_envs = options.pop("num_envs", len(next(lists, range(16))))
    try:
        return describe_launch(arguments["env"], num_envs, options)
    except (TypeError, ValueError) as error:
        raise Refused(str(error)) from None

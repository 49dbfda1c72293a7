"""Finding this user's servers, for ``status``, ``stop`` and ``top``."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import click

from envloom.client.core.watcher import Watcher
from envloom.shared import system
from envloom.shared.errors import EnvloomError, Refused
from envloom.shared.protocol import endpoints

ANSWER_SECONDS = 5.0
_MAX_SECONDS = 86_400

Command = TypeVar("Command", bound=Callable[..., object])


def check_name(context: click.Context, parameter: object, name: str | None) -> str | None:
    """A click callback for a server's name."""
    try:
        return name if name is None else endpoints.check_name(name)
    except ValueError as error:
        raise Refused(str(error)) from None


def seconds_option(flag: str, default: float, text: str) -> Callable[[Command], Command]:
    """An option for a time to wait. ``FloatRange`` would let NaN through."""

    def check(context: click.Context, parameter: click.Parameter, seconds: float) -> float:
        if not 0 < seconds <= _MAX_SECONDS:
            expected = f"more than 0 and at most {_MAX_SECONDS:,} seconds"
            raise click.BadParameter(f"expected {expected} but received {seconds:g}")
        return seconds

    return click.option(flag, default=default, show_default=True, callback=check, help=text)


def survey(timeout: float) -> list[dict[str, Any]]:
    """Probe every server at once, so that the frozen ones share one timeout."""
    names = []
    for name in endpoints.server_names():
        with contextlib.suppress(ValueError):  # no server could have made that file
            names.append(endpoints.check_name(name))
    with ThreadPoolExecutor(32) as threads:
        found = list(threads.map(lambda name: probe(name, timeout), names))
    return [server for server in found if server["state"] != "missing"]  # it has just stopped


def probe(name: str, timeout: float) -> dict[str, Any]:
    """A server's ``name`` and ``state``, with its stats if that is "ok" and else a ``problem``."""
    try:
        with Watcher(name, timeout) as watcher:
            return {"name": name, "state": "ok", **watcher.stats()}
    except TimeoutError:
        pid = _listening_pid(name)
        return {"name": name, "state": "silent", "pid": pid, "problem": silence(name, timeout)}
    except EnvloomError as error:
        state, problem = "unreachable", str(error)
        if remove_if_stale(name):
            state, problem = "stale", f"server {name!r} has died. Its stale socket is now removed."
        elif name not in endpoints.server_names():
            state = "missing"
        return {"name": name, "state": state, "pid": None, "problem": problem}


def silence(name: str, timeout: float) -> str:
    return f"server {name!r} gave no answer within {timeout:g} s: it is still starting, or frozen"


def remove_if_stale(name: str) -> bool:
    """Remove a dead server's files, while holding the lock that a live one would hold."""
    folder = endpoints.runtime_folder()
    if not ((folder / f"{name}.sock").is_socket() and (folder / f"{name}.lock").exists()):
        return False
    try:
        endpoints.Listener(name).close()
    except Refused:
        return False
    return True


def _listening_pid(name: str) -> int | None:
    """The kernel knows it even if the server does not answer."""
    try:
        with endpoints.dial(name) as connection:
            return system.peer_of(connection)[0]
    except EnvloomError:
        return None

"""This process's one connection to Ray, which pools share."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from types import ModuleType
from unittest.mock import patch
from urllib.parse import urlsplit

from envloom.shared import system
from envloom.shared.errors import Refused, ServerGone

_DIAL_SECONDS = 10.0

_lock = threading.RLock()
_holders: set[object] = set()  # the pools on a connection that envloom made
_address: str | None = None  # as it was given for that connection


def import_ray() -> ModuleType:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "make_cluster needs Ray. Run: pip install 'envloom[ray]'", name="ray"
        ) from error
    return ray


def hold(address: str | None, least_cpus: int) -> object:
    """Connect unless that has been done, and return a token for ``release``."""
    global _address
    ray, token = import_ray(), object()
    with _lock:
        if not ray.is_initialized():
            _holders.clear()
            with _own_handler_kept():
                _connect(ray, address, max(system.usable_cores(), least_cpus))
            _address = address
            _holders.add(token)
            return token
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current, _address if _holders else None):
            raise ValueError(
                f"address: expected None or {current!r}, the Ray that this process is connected "
                f"to, but received {address!r}"
            )
        if _holders:
            _holders.add(token)
    return token


def release(token: object) -> None:
    """The last holder disconnects, which stops Ray only if it was started here."""
    with _lock:
        if token in _holders:
            _holders.remove(token)
            if not _holders:
                with _own_handler_kept():
                    import_ray().shutdown()


@contextlib.contextmanager
def _own_handler_kept() -> Iterator[None]:
    """Ray takes SIGTERM as it connects, and from C as it leaves. The learner may save on it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def kept_on_this_machine() -> Iterator[None]:
    """A Ray started in here listens on loopback, and contacts no other address.

    Ray has no public switch for either. Even with the dashboard and usage stats off, its API
    server asks the cloud metadata addresses where it is running, so that is not started.
    """
    ray = import_ray()
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with contextlib.ExitStack() as patches:
        patches.enter_context(patch.dict(os.environ, variables))
        for name, value in _PRIVATE.items():
            try:
                patches.enter_context(patch(name, value))
            except (AttributeError, ImportError):
                raise Refused(
                    f"Ray {ray.__version__} has no {name}, so envloom cannot keep it on this "
                    f"machine. Start it yourself, with `ray start --head`, and pass address='auto'."
                ) from None
        yield


def _start_no_api_server(node: object, **_: object) -> None:
    vars(node)["_webui_url"] = ""


_PRIVATE = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    "ray._private.node.Node.start_api_server": _start_no_api_server,
}


def _connect(ray: ModuleType, address: str | None, cpus: int) -> None:
    if address is None:
        with kept_on_this_machine():
            ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.WARNING)
        return
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            socket.create_connection(_host_and_port(address), _DIAL_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except OSError as error:
        cure = "Start it with `ray start --head`, and pass the address that it prints."
        raise ServerGone(f"cannot reach Ray at {address}: {error}. {cure}") from None


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise ValueError(f"address: expected 'host:port' or 'auto' but received {address!r:.200}")

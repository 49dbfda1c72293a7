"""Prometheus metrics, from a process of their own that watches the server as any client may.

Anyone who reaches the port can hold connections open. In the coordinator they would use up the
descriptors that it needs to replace a worker, and their threads would make its forks unsafe.
"""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from socketserver import BaseRequestHandler, BaseServer, ThreadingTCPServer
from typing import TYPE_CHECKING, Any, Literal

from setproctitle import setproctitle

from envloom.server import processes
from envloom.shared.errors import EnvloomError, StartError
from envloom.shared.faults.status import Status
from envloom.shared.protocol import endpoints
from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel
from envloom.shared.protocol.messages import GetStats, Hello, Snapshot
from envloom.shared.protocol.stats import LeaseStats, Stats, WorkerStats, env_span
from envloom.shared.text import one_line

if TYPE_CHECKING:
    from prometheus_client import Metric

_Request = socket.socket | tuple[bytes, socket.socket]
logger = logging.getLogger("envloom.server")

MAX_SCRAPERS = 32
MAX_SIGNATURES = 50  # the first ones, so that no series ever gives way to a new one
MAX_TASKS = 100
_SILENCE_SECONDS = 5.0  # from a scraper, or from the coordinator
_FRESH_SECONDS = 0.25  # a flood of scrapes asks the coordinator no more often than this

_Counted = Literal[
    "env_steps", "episodes", "restarts", "recycles", "collateral", "restored", "state_lost"
]
_COUNTERS: dict[_Counted, str] = {
    "env_steps": "Steps taken, summed over the envs.",
    "episodes": "Episodes ended.",
    "restarts": "Workers replaced after a crash, a timeout or a kill.",
    "recycles": "Workers replaced for passing memory_limit.",
    "collateral": "Episodes lost with a worker through no fault of their env.",
    "restored": "Envs that went on exactly after their worker was replaced.",
    "state_lost": "Envs whose state could not be brought back.",
}


def start_exporter(name: str, host: str, port: int) -> None:
    """Bind the port and fork the exporter, which ends with this process."""
    if importlib.util.find_spec("prometheus_client") is None:
        raise StartError(
            "--metrics-port needs prometheus-client. Run: pip install 'envloom[metrics]'"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    shown = f"[{host}]" if ":" in host else host
    if not host:  # a socket takes that for every interface, and it may be an unset variable
        raise StartError("--metrics-host: expected an address, such as 127.0.0.1, but it is empty")
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise StartError(
            f"cannot serve metrics on {shown}:{port}: {error}. "
            "Pick another --metrics-port or --metrics-host."
        ) from None
    with listener:
        processes.fork(lambda: _export(name, listener))
        logger.info("metrics are at http://%s:%d/metrics", shown, listener.getsockname()[1])


def _export(name: str, listener: socket.socket) -> None:
    setproctitle(f"envloom metrics [{name}]")
    processes.close_all_but({listener.fileno()})
    from prometheus_client import CollectorRegistry, MetricsHandler

    registry = CollectorRegistry(support_collectors_without_names=True)  # for `name[]` to filter
    registry.register(_Collector(name))  # type: ignore[arg-type]
    handler = MetricsHandler.factory(registry)
    handler.timeout = _SILENCE_SECONDS  # type: ignore[attr-defined]
    _Scrapers(listener, handler).serve_forever(poll_interval=3600)


class _Scrapers(ThreadingTCPServer):
    """A thread per scraper, up to a limit. More wait in the kernel's queue."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, handler: type[BaseRequestHandler]) -> None:
        BaseServer.__init__(self, listener.getsockname(), handler)
        self.socket = listener
        self._room = threading.Semaphore(MAX_SCRAPERS)

    def process_request(self, request: _Request, client_address: tuple[str, int]) -> None:
        self._room.acquire()
        super().process_request(request, client_address)

    def shutdown_request(self, request: _Request) -> None:
        super().shutdown_request(request)
        self._room.release()

    def handle_error(self, request: _Request, client_address: tuple[str, int]) -> None:
        logger.debug("a scrape failed", exc_info=True)  # scrapers must not be able to fill the log


class _Collector:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._stats: Stats | None = None
        self._asked = -_FRESH_SECONDS

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            if time.monotonic() - self._asked >= _FRESH_SECONDS:
                self._stats, self._asked = _ask_for_stats(self._name), time.monotonic()
            stats = self._stats
        yield _family("gauge", "up", "1 if the coordinator answered.", int(stats is not None))
        if stats is not None:
            yield from _pool_families(stats)
            yield from _learner_families(stats["leases"])
            yield from _worker_families(stats["workers"])


def _ask_for_stats(name: str) -> Stats | None:
    try:
        with contextlib.closing(Channel(endpoints.dial(name))) as channel:
            channel.send(Hello(PROTOCOL_VERSION))
            for descriptor in channel.receive(_SILENCE_SECONDS).fds:
                os.close(descriptor)
            channel.send(GetStats())
            answer = channel.receive(_SILENCE_SECONDS)
            return answer.stats if isinstance(answer, Snapshot) else None
    except (EnvloomError, EOFError, OSError):
        return None


def _pool_families(stats: Stats) -> Iterator[Metric]:
    about = (stats["name"], one_line(stats["env"]), f"{stats['spec_hash']:#x}")
    yield _family("gauge", "info", "What is served.", {about: 1}, "name", "env", "spec_hash")
    yield _family("gauge", "uptime_seconds", "Time since the start.", stats["uptime_seconds"])
    yield _family("gauge", "envs", "Envs in the pool.", stats["num_envs"])
    yield _family("gauge", "learners", "Learners attached.", len(stats["learners"]))
    for key, text in _COUNTERS.items():
        yield _family("counter", key, text, stats[key])
    returns = (stats["mean_return"] or 0.0) * stats["episodes"]
    lengths = (stats["mean_length"] or 0.0) * stats["episodes"]
    yield _family("gauge", "episode_returns", "The sum of ended episodes' returns.", returns)
    yield _family("counter", "episode_steps", "The sum of their lengths.", round(lengths))
    recent = {} if stats["recent_return"] is None else {(): stats["recent_return"]}
    yield _family("gauge", "recent_return", "The mean return of the latest episodes.", recent)
    tasks = list(stats["tasks"].items())[:MAX_TASKS]
    by_task = {(one_line(k),): x["recent_return"] for k, x in tasks if x["recent_episodes"]}
    text = f"The same for each of the first {MAX_TASKS} tasks."
    yield _family("gauge", "task_recent_return", text, by_task, "task")
    for mean in "mean_return", "recent_return":
        seats: Any = enumerate(stats["seats"])
        by_seat = {(str(seat),): x[mean] for seat, x in seats if x[mean] is not None}
        yield _family("gauge", f"seat_{mean}", f"Each seat's {mean}, in a game.", by_seat, "seat")
    # Every status from the start: Prometheus sees no increase in a series that begins at 1.
    faults = [s.name for s in Status if s not in (Status.OK, Status.COLLATERAL, Status.RETIRED)]
    by_status = {(status,): stats["panics_by_status"].get(status, 0) for status in faults}
    yield _family("counter", "panics", "Faults contained.", by_status, "status")
    # No message: it is the user's own text, and other users can reach the port.
    bugs = {(x["signature"], x["status"]): x["count"] for x in stats["signatures"][:MAX_SIGNATURES]}
    text = f"Faults of each of the first {MAX_SIGNATURES} signatures."
    yield _family("counter", "signature_panics", text, bugs, "signature", "status")


def _learner_families(leases: list[LeaseStats]) -> Iterator[Metric]:
    labelled: list[Any] = [((str(x["learner"]), env_span(x)), x) for x in leases]
    for key in "env_steps", "episodes", "panics", "mean_return", "recent_return":
        values = {labels: x[key] for labels, x in labelled if x[key] is not None}
        kind, text = "gauge" if "return" in key else "counter", f"Each learner's own {key}."
        yield _family(kind, f"learner_{key}", text, values, "learner", "envs")


def _worker_families(workers: list[WorkerStats]) -> Iterator[Metric]:
    busy = {(str(x["worker"]),): x["busy_seconds"] for x in workers}
    text = "Time spent on steps, resets and calls."
    yield _family("counter", "worker_busy_seconds", text, busy, "worker")
    memory = {(str(x["worker"]),): x["memory_bytes"] for x in workers}
    text = "Resident memory, with its standby's and without files and shared segments."
    yield _family("gauge", "worker_memory_bytes", text, memory, "worker")
    times = {
        (str(worker["worker"]), rank[1:]): seconds
        for worker in workers
        for rank, seconds in worker["step_seconds"].items()
        if seconds is not None
    }
    text = "Time to step the shard, over its latest steps."
    yield _family("gauge", "worker_step_seconds", text, times, "worker", "percentile")


def _family(
    kind: str, name: str, text: str, values: float | Mapping[Any, Any], *labels: str
) -> Metric:
    """``values`` is one number, or with ``labels`` a number for each tuple of their values."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    make = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
    family = make(f"envloom_{name}", text, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(key, value)
    return family

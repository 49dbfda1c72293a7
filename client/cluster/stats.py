"""The panics and counters of all nodes. They are kept in the learner, so they outlive a node."""

import dataclasses
import functools
import os
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np

from envloom.client.cluster.node_actor import NodeUpdate
from envloom.client.cluster.node_handle import NodeHandle
from envloom.shared.faults.panic import NO_ENV, Alert, Panic
from envloom.shared.faults.panic_log import MAX_RECENT, PanicLog
from envloom.shared.faults.reports import Report
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.options import shard_ranges
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.snapshots import snapshot
from envloom.shared.protocol.stats import (
    EpisodeSums,
    Figures,
    NodeStats,
    Stats,
    WorkerStats,
    recent_stats,
    step_stats,
    summed,
    sums_behind,
)
from envloom.shared.text import clip

_LOST_NODE = f"{hash_bytes(b'a node was lost'):016x}"


class ClusterStats:
    def __init__(self, launch: ResolvedLaunch) -> None:
        self._launch = launch
        self._log = PanicLog(launch.options, lambda _, alert: self._alert(alert))
        self.alerted = [0]  # stands for the word that a coordinator raises
        self.alerts: deque[Alert] = deque(maxlen=MAX_RECENT)
        self._copies: dict[Path | None, Path | None] = {}  # each report, by its path on the node
        self._past: Counter[str] = Counter()  # the counts of servers that were lost
        self._past_tasks: list[tuple[str, EpisodeSums]] = []
        self._past_seats: list[list[EpisodeSums]] = []

    def hear(self, node: NodeHandle, update: NodeUpdate, *, current: bool = True) -> None:
        for panic in update.panics:
            report = functools.partial(self._as_ours, update.reports.get(panic.report_path))
            self._copies[panic.report_path] = self._log.add(0, panic, report).report_path
        for alert in update.alerts:
            if alert.panic:
                path = self._copies.get(alert.panic.report_path)
                alert.panic = dataclasses.replace(alert.panic, report_path=path)
            self._alert(alert)
        if current:  # else it is from an actor that has been replaced
            node.stats = update.stats

    def lose(self, node: NodeHandle, why: str, episodes: int) -> None:
        """Record the loss of a node on which so many episodes were under way."""
        self._past += _counts(node) + Counter(
            panics=1, lost_nodes=1, collateral=episodes, state_lost=len(node.envs)
        )
        self._past_tasks += [(task, EpisodeSums(0, *x[1:4])) for task, x in _task_sums(node)]
        self._past_seats.append([EpisodeSums(0, *x[1:4]) for x in _seat_sums(node)])
        headline, _, details = why.partition("\n")
        panic = Panic(
            *(NO_ENV, 0, 0, self._past["lost_nodes"]),
            code=Status.CRASH,
            signature=_LOST_NODE,
            message=f"{node} on {node.whereabouts.get('host')} was lost: {headline}",
            traceback=clip(details, 4000),
            signal=None,
            last_action=None,
            report_path=None,
            stage="idle",
            time=time.time(),
        )
        options, recipe = node.launch.options.plain(), node.launch.recipe.only(range(0))
        report = Report(panic, options, recipe, None, "a whole node was lost")
        self._alert(Alert(self._log.add(0, panic, lambda: self._as_ours(report))))

    def panics(self) -> list[Panic]:
        return sorted(self._log.since(0), key=lambda panic: panic.time)

    def stats(self, nodes: list[NodeHandle], totals: np.ndarray, spec_hash: int) -> Stats:
        """A local pool's keys, and ``nodes``. ``totals`` has a row per worker."""
        options, counts = self._launch.options, sum(map(_counts, nodes), self._past)
        workers: list[WorkerStats] = []
        first = 0
        for node in nodes:
            own = node.stats["workers"] if node.stats else []  # none while it starts again
            workers += [{**x, "worker": first + x["worker"], "node": node.index} for x in own]
            first += node.groups[-1].stop
        tasks: dict[str, list[EpisodeSums]] = {task: [] for task in self._launch.recipe.task_names}
        for task, sums in [*self._past_tasks, *(x for node in nodes for x in _task_sums(node))]:
            tasks[task].append(sums)
        seats = zip(*filter(None, [*self._past_seats, *map(_seat_sums, nodes)]), strict=True)
        server = next((node.stats for node in nodes if node.stats), None)
        figures: Figures = {
            **step_stats(totals, list(map(len, shard_ranges(options.num_envs, len(totals))))),
            **recent_stats({task: summed(parts) for task, parts in tasks.items()}, seats),
            "panics": counts["panics"],
        }
        pid = server["pid"] if server else 0
        return {
            **snapshot(self._launch, pid, self._log, figures, workers, counts=counts),
            "name": server["name"] if server else "",
            "spec_hash": spec_hash,
            "learners": [os.getpid()],
            "lost_nodes": counts["lost_nodes"],
            "nodes": list(map(_node_stats, nodes)),
        }

    def _as_ours(self, report: Report | None) -> Report | None:
        folder = {"report_dir": self._launch.options.report_dir}
        return report and dataclasses.replace(report, options=report.options | folder)

    def _alert(self, alert: Alert) -> None:
        self.alerts.append(alert)
        self.alerted[0] += 1


def _counts(node: NodeHandle) -> Counter[str]:
    return Counter({key: x for key, x in (node.stats or {}).items() if type(x) is int})


def _task_sums(node: NodeHandle) -> list[tuple[str, EpisodeSums]]:
    tasks = node.stats["tasks"] if node.stats else {}
    return [(task, sums_behind(each)) for task, each in tasks.items()]


def _seat_sums(node: NodeHandle) -> list[EpisodeSums]:
    return list(map(sums_behind, node.stats["seats"])) if node.stats else []


def _node_stats(node: NodeHandle) -> NodeStats:
    return {
        **node.whereabouts,
        "server_pid": node.stats["pid"] if node.stats else None,
        "first_env_id": node.envs.start,
        "num_envs": len(node.envs),
        "messages": node.messages,
        "bytes_sent": node.bytes_sent,
        "bytes_received": node.bytes_received,
    }

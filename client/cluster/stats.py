"""The panics and counters of all nodes. They are kept in the learner, so they outlive a node."""

from __future__ import annotations

import dataclasses
import os
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

import numpy as np

from envloom.client.cluster.node_actor import NodeUpdate
from envloom.client.cluster.node_handle import NodeHandle
from envloom.shared.faults.panic import (
    NO_ENV,
    Panic,
    panic_from_plain,
    panic_to_plain,
    replay_command,
)
from envloom.shared.faults.reports import Report, write_report
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.layout import Total, shard_ranges
from envloom.shared.protocol.channel import Message
from envloom.shared.protocol.endpoints import reports_folder
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import clip

MAX_SIGNATURES = 1000
MAX_RECENT = 10_000
MAX_RECENT_CHARACTERS = 32 << 20
REPORTS_PER_SIGNATURE = 10

_LOST_NODE = f"{hash_bytes(b'a node was lost'):016x}"
_SUMMED = ("panics", "restarts", "recycles", "collateral")


class ClusterStats:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._folder = Path(launch.options.report_dir or reports_folder() / run)
        self._began = time.monotonic()
        self.alerted = [0]  # stands for the word that a coordinator raises
        self.alerts: deque[Message] = deque(maxlen=MAX_RECENT)
        self._recent: deque[Panic] = deque()
        self._characters = 0
        self._firsts: dict[str, Panic] = {}
        self._last_times: dict[str, float] = {}
        self._copies: dict[str, str] = {}  # where each report is, by its path on the node
        self._by_signature: Counter[str] = Counter()
        self._by_status: Counter[str] = Counter()
        self._past: Counter[str] = Counter()  # the counts of servers that were lost

    def hear(self, news: NodeUpdate) -> None:
        for plain in news.panics:
            report = news.reports.get(plain["report_path"])
            if path := self._add(panic_from_plain(plain), report).report_path:
                self._copies[plain["report_path"]] = str(path)
        for alert in news.alerts:
            if "panic" in alert:
                alert["panic"]["report_path"] = self._copies.get(alert["panic"]["report_path"])
            self._alert(alert)

    def lose(self, node: NodeHandle, why: str, episodes: int) -> None:
        """Record the loss of a node on which so many episodes were under way."""
        self._past.update({name: node.stats.get(name, 0) for name in _SUMMED})
        self._past.update(panics=1, lost_nodes=1, collateral=episodes)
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
        panic = self._add(panic, Report(panic, options, recipe, None, "a whole node was lost"))
        self._alert({"panic": panic_to_plain(panic), "exception": None, "streak": 0})

    def panics(self) -> list[Panic]:
        recent = set(map(id, self._recent))
        dropped = [panic for panic in self._firsts.values() if id(panic) not in recent]
        return sorted([*dropped, *self._recent], key=lambda panic: panic.time)

    def stats(self, nodes: list[NodeHandle], totals: np.ndarray, spec_hash: int) -> dict[str, Any]:
        """A local pool's keys, and ``nodes``. ``totals`` has a row per worker."""
        options, summed = self._launch.options, totals.sum(axis=0)
        episodes = int(summed[Total.EPISODES])
        sizes = [len(shard) for shard in shard_ranges(options.num_envs, len(totals))]
        workers, first = [], 0
        for node in nodes:
            own = node.stats.get("workers", [])  # none, while it is being started again
            workers += [{**x, "worker": first + x["worker"], "node": node.index} for x in own]
            first += node.groups[-1].stop
        return {
            **next((node.stats for node in nodes if node.stats), {}),
            "env": self._launch.recipe.name,
            "seed": options.seed,
            "spec_hash": spec_hash,
            "uptime_seconds": time.monotonic() - self._began,
            "learners": [os.getpid()],
            "num_envs": options.num_envs,
            "num_workers": len(totals),
            "env_steps": int(totals[:, Total.STEPS] @ sizes),
            "episodes": episodes,
            "mean_return": float(summed[Total.RETURN] / episodes) if episodes else None,
            "mean_length": float(summed[Total.LENGTH] / episodes) if episodes else None,
            "i16_overflows": int(summed[Total.I16_OVERFLOWS]),
            "event_overflows": int(summed[Total.EVENT_OVERFLOWS]),
            **{x: self._past[x] + sum(node.stats.get(x, 0) for node in nodes) for x in _SUMMED},
            "panics_by_status": dict(self._by_status),
            "signatures": list(map(self._summary, self._firsts.values())),
            "report_dir": str(self._folder),
            "workers": workers,
            "lost_nodes": self._past["lost_nodes"],
            "nodes": [
                {
                    **node.whereabouts,
                    "server_pid": node.stats.get("pid"),
                    "first_env_id": node.envs.start,
                    "num_envs": len(node.envs),
                    **node.traffic,
                }
                for node in nodes
            ],
        }

    def _summary(self, first: Panic) -> dict[str, Any]:
        return {
            "signature": first.signature,
            "count": self._by_signature[first.signature],
            "status": first.code.name,
            "message": first.message[:200],
            "last_time": self._last_times[first.signature],
            "replay": replay_command(first),
        }

    def _add(self, panic: Panic, report: Report | None) -> Panic:
        signature = panic.signature
        counted = signature in self._firsts or len(self._firsts) < MAX_SIGNATURES
        has_room = counted and self._by_signature[signature] < REPORTS_PER_SIGNATURE
        path = self._write(panic, report) if report and has_room else None
        panic = dataclasses.replace(panic, report_path=path)
        if counted:
            self._firsts.setdefault(signature, panic)
            self._by_signature[signature] += 1
            self._last_times[signature] = panic.time
        self._by_status[panic.code.name] += 1
        self._recent.append(panic)
        self._characters += len(repr(panic)) + len(panic.traceback)
        while len(self._recent) > MAX_RECENT or self._characters > MAX_RECENT_CHARACTERS:
            oldest = self._recent.popleft()
            self._characters -= len(repr(oldest)) + len(oldest.traceback)
        return panic

    def _write(self, panic: Panic, report: Report) -> Path | None:
        path = self._folder / f"{panic.signature}-{panic.fingerprint:016x}.json"
        options = {**report.options, "report_dir": self._launch.options.report_dir}
        try:
            write_report(dataclasses.replace(report, options=options), path)
        except OSError as error:
            self._alert({"warning": f"cannot write reports to {self._folder}: {error.strerror}"})
            return None
        return path

    def _alert(self, alert: Message) -> None:
        self.alerts.append(alert)
        self.alerted[0] += 1

"""The keys of ``Pool.stats``, which docs/operations.md explains."""

from typing import TypedDict


class WorkerStats(TypedDict):
    worker: int
    pid: int
    num_envs: int
    env_steps: int
    busy_seconds: float
    memory_bytes: int
    step_seconds: dict[str, float | None]


class SignatureSummary(TypedDict):
    signature: str
    count: int
    status: str
    message: str
    last_time: float
    replay: str | None


class NodeStats(TypedDict, total=False):
    node_id: str
    host: str
    actor_pid: int
    server_pid: int | None
    first_env_id: int
    num_envs: int
    messages: int
    bytes_sent: int
    bytes_received: int


class _ClusterStats(TypedDict, total=False):
    lost_nodes: int
    nodes: list[NodeStats]


class Stats(_ClusterStats):
    name: str
    env: str
    pid: int
    private: bool
    seed: int
    spec_hash: int
    uptime_seconds: float
    learners: list[int | None]
    num_envs: int
    num_workers: int
    env_steps: int
    episodes: int
    mean_return: float | None
    mean_length: float | None
    i16_overflows: int
    event_overflows: int
    panics: int
    panics_by_status: dict[str, int]
    restarts: int
    recycles: int
    collateral: int
    signatures: list[SignatureSummary]
    report_dir: str
    workers: list[WorkerStats]

"""The pool: what a learner holds. It checks each call, and its core has it carried out."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from gymnasium import Space

import envloom
from envloom.client.batch import Batch
from envloom.client.core import addressing, rolling
from envloom.client.core.addressing import EnvIds, Seed
from envloom.client.core.pool_core import PoolCore
from envloom.client.core.rolling import RolloutHandle, Where
from envloom.client.core.states import checkpoint_of, get_states, load_checkpoint, set_states
from envloom.client.core.transport import Transport
from envloom.client.per_env import pickled_options
from envloom.client.rollout import Rollout
from envloom.shared.checks import Integer
from envloom.shared.faults.panic import Panic
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.protocol.stats import Stats
from envloom.shared.saving.checkpoint import Checkpoint, StrPath

if TYPE_CHECKING:
    from envloom.client.adapters.gymnasium_env import VectorEnv
    from envloom.client.adapters.sb3 import VecEnv
    from envloom.client.adapters.tianshou_env import TianshouEnv
    from envloom.client.adapters.torchrl_env import TorchRLEnv
    from envloom.client.learning.evaluation import Evaluation
    from envloom.client.learning.match import Match


class Pool:
    """Envs that step in worker processes. Get one from :func:`make` or :func:`connect`.

    A pool is a context manager, and is for one thread at a time.
    """

    def __init__(self, transport: Transport, *, batch_size: Integer | None, copy: bool) -> None:
        self._core = PoolCore(transport, batch_size=batch_size, copy=copy)

    @property
    def num_envs(self) -> int:
        """How many envs this learner steps."""
        return len(self._core.env_ids)

    @property
    def env_ids(self) -> range:
        """Their ids: ``range(num_envs)``, unless the pool is a lease of part of a server."""
        return self._core.env_ids

    @property
    def agents(self) -> tuple[Any, ...]:
        """The names of simultaneous agents, which have a row each in every env; else empty."""
        return self._core.layout.spec.agents

    @property
    def single_observation_space(self) -> Space:
        """One row's observation space, as the env declares it, or as ``pad`` has joined them."""
        return self._core.layout.spec.observation_space

    @property
    def single_action_space(self) -> Space:
        """One row's action space."""
        return self._core.layout.spec.action_space

    @property
    def reward_space(self) -> Space | None:
        """One row's, where rewards are vectors; else None."""
        return self._core.layout.spec.reward_space

    @property
    def observation_spaces(self) -> tuple[Space, ...]:
        """Each row's own observation space, before any padding."""
        return tuple(x.observation_space for x in self._core.layout.spec.own_spaces(self.env_ids))

    @property
    def action_spaces(self) -> tuple[Space, ...]:
        """Each row's own action space, before any padding."""
        return tuple(x.action_space for x in self._core.layout.spec.own_spaces(self.env_ids))

    @property
    def spec_hash(self) -> int:
        """A hash of the spaces and the layout, the same in every process and run."""
        return self._core.layout.spec_hash

    @property
    def server_pid(self) -> int:
        """The coordinator's process id; in a cluster, the first node's current one."""
        return self._core.server_pid()

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids. One changes when its worker is replaced."""
        return self._core.free_transport().worker_pids()

    def reset(
        self, *, seed: Seed = None, options: Any = None, env_ids: EnvIds | None = None
    ) -> Batch:
        """Begin new episodes, in every env or in ``env_ids``.

        Args:
            seed: Env ``i`` gets ``seed + i``; or a list with a seed or None for each env reset.
                With none, the first reset uses the pool's seed and later ones go on from there.
            options: Passed to each env's ``reset``. It, or any of its entries, may be a
                :class:`PerEnv`.
            env_ids: The envs to reset. The others keep their rows, which are then not ``valid``.
        """
        envs = addressing.positions(env_ids, self._core.env_ids)
        return self._core.reset(envs, seed, pickled_options(options, len(envs)))

    def step(self, actions: Any, env_ids: EnvIds | None = None) -> Batch:
        """Step the envs, and return the next batch: ``send``, then ``recv``.

        ``actions`` has a row for each row of the last batch, nested as the action space is, or
        is an :class:`ActionMap`. Wrong actions are refused before any env steps.

        With ``env_ids``, only those envs step, and ``actions`` has their rows, in that order.
        The batch still has every row: the others repeat, and are not ``valid``.
        """
        core = self._core
        if env_ids is not None:
            return core.step_some(actions, env_ids)
        scheduler, target = core.scheduler, core.plain_actions
        if not scheduler.fast_path_ok:
            try:
                self.send(actions)
                return self.recv()
            except KeyboardInterrupt:
                scheduler.fast_path_ok, scheduler.interrupted = False, True
                raise
        plain = type(actions) is np.ndarray and actions.dtype == target.dtype
        if plain and actions.shape == target.shape:
            target[...] = actions
        else:
            core.write_actions(actions, slice(None), core.env_ids)
        return scheduler.step_everyone()

    def step_chunk(self, actions: Any) -> Batch:
        """Have each env take several actions in turn, and stop where its episode ends.

        ``actions`` is ``[rows, horizon, ...]``. The batch is of each env's last step, with the sum
        of its rewards, and ``steps_taken``.
        """
        return self._core.step_chunk(actions)

    def rollout(
        self, policy: Any, steps: Integer, *, state: Any = None, where: Where = "workers"
    ) -> Rollout:
        """Take so many steps of every env under a policy, and return what they showed.

        Args:
            policy: ``policy(batch, rng)`` gets some rows' batch and a seeded NumPy generator, and
                returns actions, or ``(actions, {name: array})``. It may be a torch module. Or the
                actions themselves, as ``[steps, rows, ...]``.
            steps: How many steps.
            state: A recurrent policy's: an array or a dict of arrays, with an entry for each row.
                The call is then ``policy(batch, rng, state)``, and it returns
                ``(actions, extras, state)``. ``Rollout.state`` is the last one.
            where: With ``"workers"``, each worker runs a copy of the policy on its own shard. With
                ``"learner"`` it runs in this process, on one of the pool's ``groups`` at a time.
        """
        return rolling.rollout(self._core, policy, steps, state, where)

    def start_rollout(
        self, policy: Any, steps: Integer, *, state: Any = None, where: Where = "workers"
    ) -> RolloutHandle:
        """Start a ``rollout``, and return at once with a handle that has ``done`` and ``result``.

        Until the result is taken, the pool may be saved, closed or asked for its statistics and
        panics. Any other call raises :class:`UsageError`.
        """
        return rolling.start_rollout(self._core, policy, steps, state, where)

    def send(self, actions: Any, env_ids: EnvIds | None = None) -> None:
        """Start a step and return at once; ``recv`` gives its result.

        ``env_ids`` says which env each action is for, and must cover whole shards, as a
        batch's ``env_id`` does. By default the actions are for the last batch's rows.
        """
        core = self._core
        scheduler, target = core.begin(), core.plain_actions
        workers, envs, ids = core.addresses.of(env_ids, scheduler.returned)
        scheduler.check_idle(workers)
        if core.layout.options.autoreset == "disabled":
            core.refuse_ended(workers)
        plain = type(actions) is np.ndarray and actions.dtype == target.dtype
        if plain and actions.shape == (len(ids), *target.shape[1:]):
            target[envs] = actions
        else:
            core.write_actions(actions, envs, ids)
        scheduler.start(workers)

    def recv(self, timeout: float | None = None) -> Batch:
        """Wait for the step that ``send`` started, or for the first ``batch_size`` envs of it.

        Raises TimeoutError after ``timeout`` seconds, and may then be called again.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected 0 or more seconds but received {timeout!r}")
        return self._core.begin(wait=False).collect(timeout)

    def evaluate(
        self,
        policy: Callable[[Batch, np.random.Generator], Any],
        episodes: Integer,
        *,
        seed: Integer = 0,
        options: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        record: bool = False,
        video: str | os.PathLike[str] | None = None,
    ) -> Evaluation:
        """Play exactly so many episodes, episode ``k`` from ``reset(seed=seed + k)``.

        Args:
            policy: ``policy(batch, rng)`` runs in this process, and returns every row's action.
            episodes: How many episodes.
            seed: The first episode's seed.
            options: For each episode's ``reset``: one dict for all, or a list with one for each.
            record: Keep each episode's observations, actions and rewards.
            video: A folder for a video of each episode.
        """
        evaluation = importlib.import_module("envloom.client.learning.evaluation")
        return evaluation.evaluate(
            self, policy, episodes, seed=seed, options=options, record=record, video=video
        )

    def match(
        self,
        policies: Sequence[Callable[[Batch, np.random.Generator], Any]],
        games: Integer,
        seed: Integer = 0,
    ) -> Match:
        """Play so many games of a turn-based game, with a policy for each seat.

        Each seed from ``seed`` on is played in every order of seats. The policies are called as
        in ``evaluate``, and each one's actions count in the rows where its seat is to act.
        """
        matches = importlib.import_module("envloom.client.learning.match")
        return matches.match(self, policies, games, seed)

    def call(
        self, name: str, /, *args: Any, env_ids: EnvIds | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each env, found through its wrappers, and return the results.

        An attribute that is not callable is returned as it is. If an env raises, so does this.
        An argument that is a :class:`PerEnv` gives each env its own value.
        """
        return self._core.call_each("call", name, (args, kwargs), env_ids)

    def get_attr(self, name: str, env_ids: EnvIds | None = None) -> list[Any]:
        """Each env's attribute, found through its wrappers."""
        return self._core.call_each("get", name, None, env_ids)

    def set_attr(self, name: str, value: Any, env_ids: EnvIds | None = None) -> None:
        """Set an attribute on the wrapper or env that has it. It is set again after a rebuild.

        A dotted name reaches into objects and dicts. A name that is not there is set with a
        warning. The value may be a :class:`PerEnv`.
        """
        self._core.call_each("set", name, value, env_ids)

    def render(self, env_ids: EnvIds | None = None) -> list[Any]:
        """The image of each env, or of those named. Pass ``render_mode`` in ``env_kwargs``."""
        query = operator.methodcaller("render"), ()
        return self._core.call_each("query", "render", query, env_ids)

    def get_state(self, env_ids: EnvIds | None = None) -> list[bytes]:
        """For each env, all that it and its wrappers need to go on. It holds pickles.

        Raises :class:`StateError` if a state would be incomplete.
        """
        self._core.refuse_while_rolling()
        return get_states(self._core, addressing.positions(env_ids, self._core.env_ids))

    def set_state(self, states: Sequence[bytes], env_ids: EnvIds | None = None) -> Batch:
        """Put each state into an env of its kind, which then goes on as the state's source would.

        Returns a batch as a partial reset does. **A state is code: load only those you trust.**
        """
        return set_states(self._core, states, addressing.positions(env_ids, self._core.env_ids))

    def state_dict(self) -> dict[str, Any]:
        """The whole pool as plain values, which ``torch.save`` and ``torch.load`` take."""
        return checkpoint_of(self._core).plain()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> Batch:
        """Go on from what ``state_dict`` returned. Returns the batch that was current then.

        With ``strict=False`` it loads what fits, and warns of the rest.
        """
        return load_checkpoint(self._core, Checkpoint.of_plain(state), strict=strict)

    def save(self, path: StrPath) -> None:
        """Write the whole pool to one file. An older file there is replaced whole, or stays."""
        checkpoint_of(self._core).write(path)

    def load(self, path: StrPath, *, strict: bool = True) -> Batch:
        """``load_state_dict`` for a file of ``save``. **It is code: load only those you trust.**"""
        return load_checkpoint(self._core, Checkpoint.read(path), strict=strict)

    def obs_fingerprints(self) -> np.ndarray:
        """uint64 per row: ``hash_bytes`` of its current observation, before any narrowing."""
        frame = self._core.begin().current_frame()
        leaves = [frame.per_row(f"obs.{k}") for k in range(len(frame.layout.spec.obs_leaves))]
        return _hash_rows(leaves, frame.num_rows)

    def state_fingerprints(self) -> np.ndarray:
        """uint64 per env: ``hash_bytes`` of its ``state_bytes()``, or else of its observation."""
        frame = self._core.begin().current_frame()
        leaves = [frame.per_env(f"obs.{k}") for k in range(len(frame.layout.spec.obs_leaves))]
        own = self._core.call_each("fingerprint", "state", None, None)
        pairs = zip(own, _hash_rows(leaves, frame.size).tolist(), strict=True)
        return np.array([of_obs if given is None else given for given, of_obs in pairs], np.uint64)

    def events_fingerprints(self) -> np.ndarray:
        """uint64 per env: a hash of its latest events, with none redacted."""
        self._core.begin().current_frame()
        return np.array(self._core.call_each("fingerprint", "events", None, None), np.uint64)

    def panics(self) -> list[Panic]:
        """The latest 10,000 panics and the first of each signature, oldest first."""
        return self._core.free_transport().panics()

    def stats(self) -> Stats:
        """A snapshot of counters: steps, episodes and their means, panics, each worker's load."""
        return self._core.free_transport().stats()

    def as_gymnasium(self, *, copy: bool = True) -> VectorEnv:
        """This pool as a ``gymnasium.vector.VectorEnv``, in the pool's autoreset mode."""
        return envloom.VectorEnv(self, copy=copy)

    def as_sb3(self) -> VecEnv:
        """This pool as a Stable-Baselines3 ``VecEnv``. It needs ``autoreset="same_step"``."""
        return envloom.VecEnv(self)

    def as_torchrl(self) -> TorchRLEnv:
        """This pool as a batched ``torchrl.envs.EnvBase``."""
        return importlib.import_module("envloom.client.adapters.torchrl_env").TorchRLEnv(self)

    def as_tianshou(self) -> TianshouEnv:
        """This pool as a Tianshou vector env."""
        return importlib.import_module("envloom.client.adapters.tianshou_env").TianshouEnv(self)

    def close(self) -> None:
        """Stop a private server, or leave a named one. Batches and views stay readable."""
        self._core.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be pickled: serve one and connect() from each process")

    def __repr__(self) -> str:
        return f"<Pool of {self.num_envs} envs{', closed' if self._core.refusal else ''}>"


def core_of(pool: Pool) -> PoolCore:
    """The way in for envloom's own adapters and tools."""
    return pool._core  # noqa: SLF001


def _hash_rows(leaves: Iterable[np.ndarray | Sequence[bytes]], rows: int) -> np.ndarray:
    def row_bytes(row: int) -> bytes:
        return b"".join(x[row].tobytes() if isinstance(x, np.ndarray) else x[row] for x in leaves)

    return np.array([hash_bytes(row_bytes(row)) for row in range(rows)], np.uint64)

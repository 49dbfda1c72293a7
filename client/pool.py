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
from envloom.client.core.countdown import Countdown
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
from envloom.shared.speedups import store_clean

if TYPE_CHECKING:
    from envloom.client.adapters.gymnasium_env import VectorEnv
    from envloom.client.adapters.sb3 import VecEnv
    from envloom.client.adapters.tianshou_env import TianshouEnv
    from envloom.client.adapters.torchrl_env import TorchRLEnv
    from envloom.client.learning.evaluation import Evaluation
    from envloom.client.learning.match import Match


class Pool:
    """A pool is a set of envs that step in worker processes.

    Get one from :func:`make`, :func:`connect` or :func:`make_cluster`. It is a context manager,
    and is for one thread at a time. Any call raises :class:`ServerGone` once the server has
    stopped or died, and :class:`UsageError` after ``close``.
    """

    def __init__(self, transport: Transport, *, batch_size: Integer | None, copy: bool) -> None:
        self._core = PoolCore(transport, batch_size=batch_size, copy=copy)

    @property
    def num_envs(self) -> int:
        """How many envs this learner steps."""
        return len(self._core.env_ids)

    @property
    def env_ids(self) -> range:
        """The envs' ids, which are ``range(num_envs)`` unless the pool is part of a server."""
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
        """One row's reward space where rewards are vectors, and otherwise None."""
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

        Returns:
            A :class:`Batch` of all the envs.

        Raises:
            UsageError: The first reset is not of all the envs.
            EnvPanic: An env faulted under ``on_fault="raise"``.
            FaultBudgetError: An env faulted too often in a row.
        """
        envs = addressing.positions(env_ids, self._core.env_ids)
        return self._core.reset(envs, seed, pickled_options(options, len(envs)))

    def step(self, actions: Any, env_ids: EnvIds | None = None) -> Batch:
        """Step the envs, and return the next batch.

        Args:
            actions: A row for each row of the last batch, nested as the action space is, or an
                :class:`ActionMap`.
            env_ids: Step only these envs, whose rows ``actions`` has in this order. The other rows
                of the batch repeat, and are not ``valid``.

        Returns:
            A :class:`Batch`.

        Raises:
            ValueError: The actions do not fit the space. No env has stepped.
            UsageError: There has been no reset, or an env has ended under ``autoreset="disabled"``.
            EnvPanic: An env faulted under ``on_fault="raise"``.
            FaultBudgetError: An env faulted too often in a row.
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
        if not store_clean(target, actions):
            core.write_actions(actions, slice(None), core.env_ids)
        return scheduler.step_everyone()

    def step_chunk(self, actions: Any) -> Batch:
        """Have each env take several actions in turn, and stop where its episode ends.

        Args:
            actions: ``[rows, horizon, ...]``, with a horizon of at most 4,096.

        Returns:
            A :class:`Batch` of each env's last step, with the sum of its rewards, and
            ``steps_taken``.

        Raises:
            UsageError: The pool has a game, a batched env or events. Otherwise as for ``step``.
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

        Returns:
            A :class:`Rollout`.

        Raises:
            TypeError: The policy uses something that cannot be pickled.
            MemoryError: The rollout is larger than the free memory.
            Exception: Whatever the policy raises, and what ``step`` does.
        """
        return rolling.rollout(self._core, policy, steps, state, where)

    def start_rollout(
        self, policy: Any, steps: Integer, *, state: Any = None, where: Where = "workers"
    ) -> RolloutHandle:
        """Start a ``rollout``, with the same arguments, and return at once.

        Until the result is taken, the pool may be saved, closed or asked for its statistics and
        panics. Any other call raises :class:`UsageError`.

        Returns:
            A handle, with ``done()`` and ``result(timeout=None)``.
        """
        return rolling.start_rollout(self._core, policy, steps, state, where)

    def send(self, actions: Any, env_ids: EnvIds | None = None) -> None:
        """Start a step and return at once; ``recv`` gives its result.

        ``env_ids`` says which env each action is for: with ``batch_size``, any envs that are not
        stepping. By default the actions are for the last batch's rows.
        """
        core = self._core
        scheduler, target = core.begin(), core.plain_actions
        env_ids = scheduler.returned_ids if env_ids is None else env_ids
        workers, envs, ids, is_whole = core.addresses.of(env_ids, scheduler.returned)
        if not is_whole or scheduler.env_steps.steps:
            core.send_some(actions, ids)
            return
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
        """Wait for the step that ``send`` started.

        Args:
            timeout: Seconds to wait. By default, until the step is done.

        Returns:
            A :class:`Batch` of all the envs, of the next group, or of the first ``batch_size``
            envs that are ready.

        Raises:
            TimeoutError: The step goes on, and ``recv`` may be called again.
            UsageError: No step is under way. Faults raise as in ``step``.
        """
        countdown = Countdown(timeout)
        return self._core.begin(wait=False).collect(countdown)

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

        Returns:
            An :class:`Evaluation`. Reset the pool before you step it again.

        Raises:
            ValueError: The envs of a batched shard cannot be seeded one by one, or ``video`` was
                given for envs that do not render.
            UsageError: Every env has been retired.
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
        """Play games of a turn-based game, with a policy for each seat.

        Args:
            policies: One for each seat. Each is called as in ``evaluate``, and its actions count in
                the rows where its seat is to act.
            games: How many games. Each seed is played in every order of seats, so give a multiple
                of 2 for two seats, and of 6 for three.
            seed: The first game's seed.

        Returns:
            A :class:`Match`.

        Raises:
            ValueError: The env is no turn-based game, or the numbers do not fit its seats.
        """
        matches = importlib.import_module("envloom.client.learning.match")
        return matches.match(self, policies, games, seed)

    def call(
        self, name: str, /, *args: Any, env_ids: EnvIds | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each env, found through its wrappers.

        Args:
            name: The method. An attribute that is not callable is returned as it is.
            *args: Its arguments. One that is a :class:`PerEnv` gives each env its own value.
            env_ids: The envs, in the order of the results. By default, all.
            **kwargs: Its keyword arguments, in the same way.

        Returns:
            A list with each env's result.

        Raises:
            Exception: What an env raised, with the worker's traceback as its cause.
        """
        return self._core.call_each("call", name, (args, kwargs), env_ids)

    def get_attr(self, name: str, env_ids: EnvIds | None = None) -> list[Any]:
        """Read an attribute of each env, found through its wrappers.

        Args:
            name: The attribute. A dotted name reaches into objects and dicts.
            env_ids: The envs, in the order of the results. By default, all.

        Returns:
            A list with a copy of each env's value.

        Raises:
            AttributeError: An env has no such attribute.
            StateError: There can be no true copy of the value, as of a Box2D env.
        """
        return self._core.call_each("get", name, None, env_ids)

    def set_attr(self, name: str, value: Any, env_ids: EnvIds | None = None) -> None:
        """Set an attribute on the wrapper or env that has it. It lasts through a recovery.

        Args:
            name: The attribute. A dotted name reaches into objects and dicts. One that is not
                there is set with a warning, which gives the nearest name.
            value: One value for all the envs, or a :class:`PerEnv`.
            env_ids: The envs. By default, all.
        """
        self._core.call_each("set", name, value, env_ids)

    def render(self, env_ids: EnvIds | None = None) -> list[Any]:
        """Return a list of each env's image. It needs a ``render_mode`` in ``env_kwargs``."""
        query = operator.methodcaller("render"), ()
        return self._core.call_each("query", "render", query, env_ids)

    def get_state(self, env_ids: EnvIds | None = None) -> list[bytes]:
        """Take the states of envs: all that each and its wrappers need to go on.

        Args:
            env_ids: The envs, in the order of the results. By default, all.

        Returns:
            A list with ``bytes`` for each env.

        Raises:
            StateError: A state cannot be shown to be whole. The error names the cure.
        """
        envs = addressing.positions(env_ids, self._core.env_ids)
        self._core.refuse_while_rolling()
        self._core.take_waiting_steps(envs)
        return get_states(self._core, envs)

    def set_state(self, states: Sequence[bytes], env_ids: EnvIds | None = None) -> Batch:
        """Put each state into an env of its kind, which then goes on as the state's source would.

        **A state is code: load only those you trust.**

        Args:
            states: What ``get_state`` returned, in this pool or another.
            env_ids: The env for each state. By default, all.

        Returns:
            A :class:`Batch`, as from a partial reset.

        Raises:
            StateError: A state is damaged, or does not fit its env.
        """
        return set_states(self._core, states, addressing.positions(env_ids, self._core.env_ids))

    def state_dict(self) -> dict[str, Any]:
        """Return the whole pool as plain values, which ``torch.save`` and ``torch.load`` take."""
        return checkpoint_of(self._core).plain()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> Batch:
        """Go on from what ``state_dict`` returned. **It is code: load only those you trust.**

        Args:
            state: The saved pool.
            strict: With False, load the envs that fit, and warn of the rest.

        Returns:
            The :class:`Batch` that was current when the pool was saved.

        Raises:
            StateError: The state is damaged, or is of other envs or options.
        """
        return load_checkpoint(self._core, Checkpoint.of_plain(state), strict=strict)

    def save(self, path: StrPath) -> None:
        """Write the whole pool to a checkpoint.

        Args:
            path: The file. One that is there is replaced whole, or stays as it was.

        Raises:
            OSError: The file cannot be written.
        """
        checkpoint_of(self._core).write(path)

    def load(self, path: StrPath, *, strict: bool = True) -> Batch:
        """Go on from a checkpoint. **It is code: load only those you trust.**

        Args:
            path: A file that ``save`` wrote.
            strict: With False, load the envs that fit, and warn of the rest.

        Returns:
            The :class:`Batch` that was current when the pool was saved.

        Raises:
            StateError: The file is damaged, or is of other envs or options.
        """
        return load_checkpoint(self._core, Checkpoint.read(path), strict=strict)

    def obs_fingerprints(self) -> np.ndarray:
        """Return a uint64 for each row: ``hash_bytes`` of its current observation.

        The parts of a nested one are joined in the space's order, before any narrowing to int16.
        """
        frame = self._core.begin().current_frame()
        leaves = [frame.per_row(f"obs.{k}") for k in range(len(frame.layout.spec.obs_leaves))]
        return _hash_rows(leaves, frame.num_rows)

    def state_fingerprints(self) -> np.ndarray:
        """Return a uint64 for each env: a hash of its ``state_bytes()``, or of its observation."""
        frame = self._core.begin().current_frame()
        leaves = [frame.per_env(f"obs.{k}") for k in range(len(frame.layout.spec.obs_leaves))]
        own = self._core.call_each("fingerprint", "state", None, None)
        pairs = zip(own, _hash_rows(leaves, frame.size).tolist(), strict=True)
        return np.array([of_obs if given is None else given for given, of_obs in pairs], np.uint64)

    def events_fingerprints(self) -> np.ndarray:
        """Return a uint64 for each env: a hash of its latest events, with none redacted."""
        self._core.begin().current_frame()
        return np.array(self._core.call_each("fingerprint", "events", None, None), np.uint64)

    def panics(self) -> list[Panic]:
        """Return the latest 10,000 :class:`Panic` records and each bug's first, oldest first."""
        return self._core.free_transport().panics()

    def stats(self) -> Stats:
        """Return a dict of counters: steps, episodes and their means, panics, workers' loads."""
        return self._core.free_transport().stats()

    def as_gymnasium(self, *, copy: bool = True) -> VectorEnv:
        """Return this pool as a :class:`VectorEnv`, in the pool's autoreset mode.

        Args:
            copy: False spares the copy of a large observation, unless you keep it.

        Raises:
            ValueError: The pool does not step all its envs together, or may retire one. The other
                three adapters refuse the same.
        """
        return envloom.VectorEnv(self, copy=copy)

    def as_sb3(self) -> VecEnv:
        """Return this pool as a :class:`VecEnv`. It needs ``autoreset="same_step"``."""
        return envloom.VecEnv(self)

    def as_torchrl(self) -> TorchRLEnv:
        """Return this pool as a batched ``torchrl.envs.EnvBase``."""
        return importlib.import_module("envloom.client.adapters.torchrl_env").TorchRLEnv(self)

    def as_tianshou(self) -> TianshouEnv:
        """Return this pool as a Tianshou vector env."""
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

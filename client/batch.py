"""A batch: what one step or reset returned, with a row per env."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NoReturn, overload

import numpy as np

from envloom.client.core.frames import Frame
from envloom.shared.errors import StaleBatch
from envloom.shared.events import Event, seen_by
from envloom.shared.memory.info_codec import decode_infos
from envloom.shared.memory.layout import Discovered, Phase
from envloom.shared.spaces.leaves import assemble
from envloom.shared.spaces.masks import pack_ids
from envloom.shared.spaces.spec import Spec


class _Stale:
    def __getattr__(self, name: str) -> NoReturn:
        raise StaleBatch(
            "this batch's shared memory has been reused: a batch lasts until the second later "
            "step or reset. Keep one for longer with batch.copy(), or pass copy=True."
        )


STALE: Any = _Stale()


def _field(name: str, text: str) -> Any:
    if hasattr(Frame, name):
        return property(attrgetter(f"_frame.{name}"), doc=text)
    return property(lambda batch: batch._frame.per_row(name), doc=text)


class Batch:
    """The rows of one step or reset, as NumPy views of shared memory.

    A batch is valid until the second later ``step`` or ``reset``. After that, reading a field
    raises :class:`StaleBatch`, but **arrays already taken from it change without warning**.
    ``copy()`` keeps one for longer. A field that the pool does not have is None.

    ``obs``, ``masks``, ``actor``, ``decision_*``, ``episode_index`` and ``episode_seed`` describe
    the next decision. ``rewards``, the flags and the episode's totals describe the step just taken.
    """

    __slots__ = ("_decoded", "_fences", "_frame")

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._decoded: dict[str, Any] = {}
        self._fences: tuple[Callable[[], None], ...] = ()  # copies to a GPU that read the slot

    rewards: np.ndarray = _field("rewards", "float32: the reward of the seat that acted.")
    terminated: np.ndarray = _field("terminated", "bool: the episode reached a terminal state.")
    truncated: np.ndarray = _field("truncated", "bool: the episode was cut short, or faulted.")
    valid: np.ndarray = _field("valid", "bool: the row is a real transition to learn from.")
    engine_status: np.ndarray = _field("engine_status", "uint8: a :class:`Status` code.")
    actor: np.ndarray = _field("actor", "int8: the seat to act, -1 for none.")
    last_actor: np.ndarray = _field("last_actor", "int8: the seat that acted, -1 for none.")
    decision_kind: np.ndarray = _field("decision_kind", "int8: the env's own code, -1 for none.")
    decision_id: np.ndarray = _field("decision_id", "uint32: steps into the episode, by default.")
    spec_hash: np.ndarray = _field("spec_hash", "uint64: the pool's ``spec_hash``.")
    env_id: np.ndarray = _field("env_id", "uint32: which env the row belongs to.")
    episode_index: np.ndarray = _field("episode_index", "uint32: the env's episodes before this.")
    episode_seed: np.ndarray = _field("episode_seed", "uint64: of the env's last seeded reset.")
    episode_return: np.ndarray = _field("episode_return", "float64: of the step's episode so far.")
    episode_length: np.ndarray = _field("episode_length", "uint32: of the step's episode so far.")
    final_actor: Any = _field("final_actor", "int8: ``actor`` where an episode ended.")
    seat_rewards: Any = _field("seat_rewards", "float32 ``[n, seats]``: every seat's reward.")
    agent_id: Any = _field("agent_id", "uint32: the row's index into ``pool.agents``.")
    needs_action: Any = _field("needs_action", "bool: the row's agent is alive and must act.")
    state_fingerprint: Any = _field("state_fingerprint", "uint64, on every Nth step, else 0.")
    events_fingerprint: Any = _field("events_fingerprint", "uint64, on every Nth step, else 0.")
    mask_fingerprint: Any = _field("mask_fingerprint", "uint64, on every Nth step, else 0.")
    event_counts: Any = _field("event_counts", "uint16: how many of ``event_codes`` are set.")
    event_codes: Any = _field("event_codes", "uint32 ``[n, event_capacity]``, oldest first.")

    @property
    def obs(self) -> Any:
        """Observations: arrays, nested as the space is. Text and the like come as tuples."""
        frame = self._frame
        return frame.first_obs if frame.layout.plain_obs else self._observations("")

    @property
    def final_obs(self) -> Any:
        """Under ``same_step``, the last observation where an episode ended; other rows are junk."""
        return self._observations("final_") if self._frame.layout.same_step else None

    @property
    def masks(self) -> Any:
        """bool ``[n, actions]``: the legal actions, under ``mask_format="dense"``."""
        return self._dense_masks() if self._mask_format == "dense" else None

    @property
    def mask_bits(self) -> Any:
        """uint64 ``[n, words]``, under ``mask_format="bits"``: word k, bit j is action 64k + j."""
        return self._frame.per_row("mask_bits") if self._mask_format == "bits" else None

    @property
    def legal_ids(self) -> Any:
        """uint16, under ``mask_format="ids"``: every row's legal actions, one after another."""
        return self._packed_ids()[0]

    @property
    def legal_offsets(self) -> Any:
        """uint32 ``[n + 1]``: row i has ``legal_ids[legal_offsets[i]:legal_offsets[i + 1]]``."""
        return self._packed_ids()[1]

    @property
    def final_masks(self) -> Any:
        """bool ``[n, actions]`` in every format: the mask that goes with ``final_obs``."""
        return self._frame.per_row("final_masks") if self._mask_format else None

    @property
    def reward_components(self) -> Any:
        """float32 ``[n, k]``, in the debug layout: the env's ``info["reward_components"]``."""
        parts = self._frame.per_row("reward_components")
        return (
            None if parts is None else parts[:, : self._frame.found[Discovered.REWARD_COMPONENTS]]
        )

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The info keys named in ``columns``, from the step's info; 0 where it had no such key."""
        frame = self._frame
        return {key: frame.per_row(f"column.{key}") for key in frame.layout.columns}

    @property
    def infos(self) -> Sequence[dict[Any, Any]]:
        """The info that goes with each row's ``obs``, decoded when read."""
        return _Infos(self, final=False)

    @property
    def final_infos(self) -> Any:
        """The info that goes with ``final_obs``; empty for the other rows."""
        return _Infos(self, final=True) if self._frame.layout.same_step else None

    def events(self, row: int) -> list[Event]:
        """The row's events since the batch before, as the seat to act may see them."""
        env, agent = self._locate(row)
        frame = self._frame
        capacity = frame.layout.options.event_capacity
        data = frame.per_env("events")[env] if capacity else b""
        if not data:  # an engine has only codes, and has redacted them itself
            codes = self.event_codes[row, : self.event_counts[row]] if capacity else ()
            return [Event("engine", int(code)) for code in codes]
        return seen_by(pickle.loads(data), int(self.actor[row]) if agent is None else agent)

    def copy(self) -> Batch:
        """A batch that owns its data, never goes stale and can be pickled."""
        return Batch(self._frame.copy())

    def torch(self, device: Any = "cpu") -> Any:
        """The same fields as torch tensors. On the CPU they share the batch's memory."""
        from envloom.client.adapters.torch_batch import tensors_of

        return tensors_of(self, device)

    def __len__(self) -> int:
        return self._frame.size * (len(self._spec.agents) or 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._frame.copy(),)

    def __repr__(self) -> str:
        return "<stale Batch>" if self._frame is STALE else f"<Batch of {len(self)} rows>"

    @property
    def _spec(self) -> Spec:
        return self._frame.layout.spec

    @property
    def _mask_format(self) -> str | None:
        options = self._frame.layout.options
        shown = self._frame.found[Discovered.MASKS] and options.layout != "minimal_nomask"
        return options.mask_format if shown else None

    def _expire(self) -> None:
        for wait in self._fences:
            wait()
        self._frame = STALE

    def _dense_masks(self) -> Any:
        return self._frame.per_row("masks") if self._mask_format else None

    def _packed_ids(self) -> tuple[Any, Any]:
        if self._mask_format != "ids":
            return None, None
        if "ids" not in self._decoded:
            self._decoded["ids"] = pack_ids(self._dense_masks())
        return self._decoded["ids"]

    def _observations(self, prefix: str) -> Any:
        frame = self._frame
        columns = []
        for k, leaf in enumerate(frame.layout.spec.obs_leaves):
            narrow = frame.per_row(f"{prefix}obs_i16.{k}")
            name = f"{prefix}obs.{k}"
            if leaf.opaque:
                columns.append(self._unpickled(name, final=bool(prefix)))
            else:
                columns.append(frame.per_row(name) if narrow is None else narrow)
        return assemble(frame.layout.spec.observation_space, columns)

    def _unpickled(self, name: str, *, final: bool) -> tuple[Any, ...]:
        if name not in self._decoded:
            wanted = self.terminated | self.truncated | (not final)
            pairs = zip(self._frame.per_env(name), wanted, strict=True)
            self._decoded[name] = tuple(pickle.loads(x) if x and ok else None for x, ok in pairs)
        return self._decoded[name]

    def _locate(self, row: int) -> tuple[int, int | None]:
        """A row's env within the batch, and its agent."""
        try:
            row = range(len(self))[row]
        except IndexError:
            raise IndexError(f"expected a row below {len(self)} but received {row}") from None
        agents = len(self._spec.agents)
        return divmod(row, agents) if agents else (row, None)

    def _env_infos(self, kind: str) -> dict[int, dict[Any, Any]]:
        frame = self._frame
        if kind not in self._decoded:
            self._decoded[kind] = {
                start + i: info
                for start, data in frame.info_blobs(kind)
                for i, info in decode_infos(data).items()
            }
        return self._decoded[kind]

    def _info(self, row: int, *, final: bool) -> dict[Any, Any]:
        env, agent = self._locate(row)
        if final and not (self.terminated[row] or self.truncated[row]):
            return {}
        was_reset = not final and self._frame.per_env("phase")[env] == Phase.FRESH
        info = self._env_infos("reset_infos" if was_reset else "step_infos").get(env, {})
        return info if agent is None else info.get(agent, {})


class _Infos(Sequence[dict[Any, Any]]):
    def __init__(self, batch: Batch, *, final: bool) -> None:
        self._batch, self._final, self._rows = batch, final, range(len(batch))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, row: int) -> dict[Any, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> list[dict[Any, Any]]: ...
    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in self._rows[row]]
        return self._batch._info(row, final=self._final)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

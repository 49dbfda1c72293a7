"""A batch: what one step or reset returned, with a row per env."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from envloom.shared.checks import Integer
from envloom.shared.events import Event, seen_by
from envloom.shared.memory.fields import Discovered, Phase
from envloom.shared.spaces.masks import pack_ids
from envloom.shared.speedups import read_field

if TYPE_CHECKING:
    from envloom.client.adapters.torch_batch import Tensors
    from envloom.client.frames import Frame

_FRESH = int(Phase.FRESH)
_Scalar = TypeVar("_Scalar", bound=np.generic)
# A field that a pool may lack. `| None` would make users check what their own options decide.
IfAny: TypeAlias = NDArray[_Scalar] | Any
# The way in for envloom's own adapters and tools.
frame_of: Callable[[Batch], Frame] = attrgetter("_frame")


def _field(name: str, text: str) -> Any:
    return property(partial(read_field, frame_of, name), doc=text)


class Batch:
    """The rows of one step or reset, as NumPy arrays.

    A batch, and every array taken from it, keeps its values for as long as anything holds it.
    A field that the pool does not have is None.

    ``obs``, ``masks``, ``actor``, ``decision_*``, ``episode_index`` and ``episode_seed`` describe
    the next decision. ``rewards``, the flags and the episode's totals describe the step just taken.

    Flags are bool, rewards float32 and ``episode_return`` float64. Seats and ``decision_kind`` are
    int8, ``engine_status`` is uint8 and ``event_counts`` uint16. Seeds, hashes and fingerprints are
    uint64, and the other ids and counts uint32.
    """

    __slots__ = ("_frame",)

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    rewards: NDArray[np.float32] = _field("rewards", "The reward of the seat that acted.")
    terminated: NDArray[np.bool_] = _field("terminated", "The episode reached a terminal state.")
    truncated: NDArray[np.bool_] = _field("truncated", "The episode was cut short, or faulted.")
    valid: NDArray[np.bool_] = _field("valid", "The row is a real transition to learn from.")
    engine_status: NDArray[np.uint8] = _field("engine_status", "A :class:`Status` code.")
    actor: NDArray[np.int8] = _field("actor", "The seat to act, -1 for none.")
    last_actor: NDArray[np.int8] = _field("last_actor", "The seat that acted, -1 for none.")
    decision_kind: NDArray[np.int8] = _field(
        "decision_kind", "The env's own code for the decision, -1 for none."
    )
    decision_id: NDArray[np.uint32] = _field(
        "decision_id", "Steps into the episode, unless the env numbers its decisions."
    )
    spec_hash: NDArray[np.uint64] = _field("spec_hash", "The pool's ``spec_hash``.")
    env_id: NDArray[np.uint32] = _field("env_id", "Which env the row belongs to.")
    episode_index: NDArray[np.uint32] = _field(
        "episode_index", "How many episodes the env began before this one."
    )
    episode_seed: NDArray[np.uint64] = _field(
        "episode_seed", "The seed of the env's last seeded reset."
    )
    episode_return: NDArray[np.float64] = _field(
        "episode_return", "The return so far of the step's episode."
    )
    episode_length: NDArray[np.uint32] = _field(
        "episode_length", "The length so far of the step's episode."
    )
    final_actor: IfAny[np.int8] = _field("final_actor", "``actor`` where an episode ended.")
    seat_rewards: IfAny[np.float32] = _field(
        "seat_rewards", "Every seat's reward, as ``[n, seats]``."
    )
    agent_id: IfAny[np.uint32] = _field("agent_id", "The row's index into ``pool.agents``.")
    needs_action: IfAny[np.bool_] = _field("needs_action", "The row's agent is alive and must act.")
    state_fingerprint: IfAny[np.uint64] = _field(
        "state_fingerprint", "A hash of the env's state on every Nth step, and else 0."
    )
    events_fingerprint: IfAny[np.uint64] = _field(
        "events_fingerprint", "A hash of the events, with none redacted, in the same way."
    )
    mask_fingerprint: IfAny[np.uint64] = _field(
        "mask_fingerprint", "A hash of the mask in its format, in the same way."
    )
    event_counts: IfAny[np.uint16] = _field("event_counts", "How many of ``event_codes`` are set.")
    event_codes: IfAny[np.uint32] = _field(
        "event_codes", "The events' type ids, oldest first, as ``[n, event_capacity]``."
    )

    @property
    def obs(self) -> Any:
        """The observations, as arrays nested as the space is. Text and the like are tuples."""
        if self._frame.layout.plain_obs:
            return read_field(frame_of, "obs.0", self)
        return self._frame.observations()

    @property
    def actions(self) -> Any:
        """The action that led to each row, nested as the space is; 0 where there was no step."""
        return self._frame.actions()

    @property
    def steps_taken(self) -> IfAny[np.uint32]:
        """How many of its actions each env took, in a batch of ``step_chunk``."""
        return self._frame.steps_taken

    @property
    def is_first(self) -> NDArray[np.bool_]:
        """Whether ``obs`` is the first of its episode, where a recurrent policy starts afresh."""
        return self._frame.per_row("phase") == _FRESH

    @property
    def final_obs(self) -> Any:
        """Under ``same_step``, the last observation where an episode ended; other rows are junk."""
        return self._frame.observations(final=True) if self._frame.layout.same_step else None

    @property
    def masks(self) -> IfAny[np.bool_]:
        """The legal actions, as bool ``[n, actions]``, under ``mask_format="dense"``."""
        return self._frame.per_row("masks") if self._frame.mask_format == "dense" else None

    @property
    def mask_bits(self) -> IfAny[np.uint64]:
        """Under ``"bits"``, the masks as uint64 ``[n, words]``. Word k, bit j is action 64k + j."""
        return self._frame.per_row("mask_bits") if self._frame.mask_format == "bits" else None

    @property
    def legal_ids(self) -> IfAny[np.uint16]:
        """Under ``mask_format="ids"``, every row's legal actions in turn, as uint16."""
        return self._packed_ids()[0]

    @property
    def legal_offsets(self) -> IfAny[np.uint32]:
        """Where each row's ``legal_ids`` begin and the last one's end, as uint32 ``[n + 1]``."""
        return self._packed_ids()[1]

    @property
    def final_masks(self) -> IfAny[np.bool_]:
        """The mask that goes with ``final_obs``, as bool ``[n, actions]`` in every format."""
        return self._frame.per_row("final_masks") if self._frame.mask_format else None

    @property
    def reward_components(self) -> IfAny[np.float32]:
        """The env's ``info["reward_components"]`` as float32 ``[n, k]``, in the debug layout."""
        parts = self._frame.per_row("reward_components")
        count = self._frame.discovered[Discovered.REWARD_COMPONENTS]
        return None if parts is None else parts[:, :count]

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The info keys named in ``columns``, from the step's info; 0 where it had no such key."""
        frame = self._frame
        return {key: frame.per_row(f"column.{key}") for key in frame.layout.columns}

    @property
    def infos(self) -> _Infos:
        """The info that goes with each row's ``obs``, decoded when read."""
        return _Infos(self, final=False)

    @property
    def final_infos(self) -> _Infos | Any:
        """The info that goes with ``final_obs``; empty for the other rows."""
        return _Infos(self, final=True) if self._frame.layout.same_step else None

    def events(self, row: Integer) -> list[Event]:
        """Return a row's :class:`Event` list since the batch before, as its actor may see it."""
        env, agent = self._frame.locate(row)
        frame = self._frame
        capacity = frame.layout.options.event_capacity
        data = frame.per_env("events")[env] if capacity else b""
        if not data:  # an engine has only codes, and has redacted them itself
            codes = self.event_codes[row, : self.event_counts[row]] if capacity else ()
            return [Event("engine", int(code)) for code in codes]
        return seen_by(pickle.loads(data), int(self.actor[row]) if agent is None else agent)

    def copy(self) -> Batch:
        """Return a batch with arrays of its own, which writes to this one do not reach."""
        return Batch(self._frame.copy())

    def torch(self, device: object = "cpu") -> Tensors:
        """Return the same fields as torch tensors, each converted when it is first read.

        Args:
            device: Where they go. On the CPU they share the batch's memory.

        Returns:
            An object with the batch's attributes. Dtypes are kept, and infos and text come as they
            are.
        """
        return importlib.import_module("envloom.client.adapters.torch_batch").Tensors(self, device)

    def __len__(self) -> int:
        return self._frame.num_rows

    def __reduce__(self) -> tuple[type[Batch], tuple[Frame]]:
        return Batch, (self._frame.copy(),)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} rows>"

    def _packed_ids(self) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
        frame = self._frame
        if frame.mask_format != "ids":
            return None, None
        if "ids" not in frame.decoded:
            frame.decoded["ids"] = pack_ids(frame.per_row("masks"))
        return frame.decoded["ids"]


class _Infos(Sequence[dict[Any, Any]]):
    def __init__(self, batch: Batch, *, final: bool) -> None:
        self._batch, self._final, self._rows = batch, final, range(len(batch))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, row: Integer) -> dict[Any, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> list[dict[Any, Any]]: ...
    def __getitem__(self, row: Integer | slice) -> dict[Any, Any] | list[dict[Any, Any]]:
        if isinstance(row, slice):
            return [self[each] for each in self._rows[row]]
        return frame_of(self._batch).info(row, final=self._final)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

"""Saves and loads the state of MuJoCo's ``MjModel`` and ``MjData``."""

import functools
import itertools
import operator
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_ASSET_BYTES = 1 << 15  # a model's larger arrays are textures and meshes, saved only if changed
_POINTERS = ("plugin", "plugin_data")
_AWAKE = ("ntree_awake", "nbody_awake", "nparent_awake", "nv_awake")
_LOOKS = ("global_", "headlight", "map", "quality", "rgba", "scale")
_SETTINGS = ("opt", "stat", *(f"vis.{name}" for name in _LOOKS))
_fields: dict[type, list[str]] = {}


def _arrays_of(handle: Any) -> dict[str, np.ndarray]:
    """Finds those that stay in place. An array in the arena is a new object at each access."""
    if type(handle) not in _fields:
        _fields[type(handle)] = [
            name
            for name in dir(handle)
            if isinstance(array := getattr(handle, name), np.ndarray)
            and array is getattr(handle, name)
            and name not in _POINTERS
        ]
    return {name: array for name in _fields[type(handle)] if (array := getattr(handle, name)).size}


def _joined(arrays: Mapping[str, Any]) -> tuple[str, bytes]:
    return " ".join(arrays), b"".join(arrays.values())


def _plan_arrays(handle: Any, names: str, raw: bytes) -> Callable[[], None]:
    arrays = [_at(handle, name) for name in names.split()]
    ends = [0, *itertools.accumulate(array.nbytes for array in arrays)]
    if ends[-1] != len(raw):
        raise ValueError("its MuJoCo model has other sizes")
    pairs = [(x.data.cast("B"), raw[k : k + x.nbytes]) for x, k in zip(arrays, ends, strict=False)]

    def apply() -> None:
        for target, source in pairs:
            target[:] = source

    return apply


@functools.lru_cache(256)
def _one_copy(asset: bytes) -> bytes:
    """Returns equal bytes, which the envs of a worker then share."""
    return asset


class Model:
    """This handles an ``MjModel``. Make it while the model is as it was built."""

    kind = "model"

    def __init__(self, handle: Any) -> None:
        self.handle, self.arrays = handle, _arrays_of(handle)
        self._assets = {
            name: _one_copy(array.tobytes())
            for name, array in self.arrays.items()
            if array.nbytes > _ASSET_BYTES and name != "hfield_data"
        }
        places = [f"{x}.{name}" for x in _SETTINGS for name in _public(_at(handle, x))]
        settings = {place: _at(handle, place) for place in places}
        self._saved = self.arrays | {k: x for k, x in settings.items() if type(x) is np.ndarray}
        self._numbers = [place for place in places if place not in self._saved]
        self._read_numbers = operator.attrgetter(*self._numbers)
        self.as_built = self.save()

    def save(self) -> tuple[Any, ...]:
        """Returns the arguments of ``plan``."""
        arrays = dict(self._saved)
        for name, raw in self._assets.items():
            if raw.startswith(arrays[name].data):
                del arrays[name]
        numbers = dict(zip(self._numbers, self._read_numbers(self.handle), strict=True))
        return *_joined(arrays), pickle.dumps(numbers, 5)

    def plan(self, names: str, raw: bytes, settings: Any) -> Callable[[], None]:
        """Checks that a state fits, and returns the call that loads it."""
        if (names, raw, settings) == self.save():  # as it mostly is, and reading is the quicker
            return lambda: None
        write = _plan_arrays(self.handle, names, raw)
        if isinstance(settings, bytes):  # a state of version 1 has them as they are used here
            settings = {tuple(k.rsplit(".", 1)): x for k, x in pickle.loads(settings).items()}

        def apply() -> None:
            _plan_arrays(self.handle, *_joined(self._assets))()
            write()
            for (group, name), value in settings.items():
                setattr(_at(self.handle, group), name, value)

        return apply


def _at(handle: Any, place: str) -> Any:
    return operator.attrgetter(place)(handle)


def _public(group: Any) -> list[str]:
    return [name for name in dir(group) if name[0] != "_"]


class Data:
    """This handles an ``MjData``."""

    kind = "data"

    def __init__(self, handle: Any) -> None:
        self.handle, self.arrays = handle, _arrays_of(handle)
        self._mujoco = sys.modules["mujoco"]

    def save(self) -> tuple[Any, ...]:
        """Returns the arguments of ``plan``. MuJoCo's own pickle lacks which bodies sleep."""
        data = self.handle
        arena = data.contact.pos.tobytes(), data.efc_force.tobytes()
        awake = [(name, getattr(data, name)) for name in _AWAKE if hasattr(data, name)]
        return *_joined(self.arrays), data.time, *arena, awake

    def plan(
        self, names: str, raw: bytes, time: float, contacts: bytes, forces: bytes, awake: Any = ()
    ) -> Callable[[], None]:
        """Checks that a state fits, and returns the call that loads it."""
        mujoco, data, model = self._mujoco, self.handle, self.handle.model
        write_arrays = _plan_arrays(data, names, raw)

        def write() -> None:
            write_arrays()
            for name, value in ("time", time), *awake:
                setattr(data, name, value)

        def apply() -> None:
            # Contacts and constraints lie in an arena that only MuJoCo can lay out.
            write()
            mujoco.mj_forward(model, data)
            write()
            # A step leaves the contacts of before it integrated.
            if data.contact.pos.tobytes() != contacts:
                for stage in "collision", "makeConstraint", "island", "projectConstraint":
                    getattr(mujoco, f"mj_{stage}")(model, data)
                mujoco.mj_referenceConstraint(model, data)
                write()
            if data.efc_force.nbytes == len(forces):
                data.efc_force[:] = np.frombuffer(forces)

        return apply

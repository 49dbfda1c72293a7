"""Takes an env's state: one pickle of everything, and a closer look only if that fails."""

from __future__ import annotations

import io
import pickle
import random
import sys
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from envloom.server.state.handles import addresses_in, is_surely_address
from envloom.server.state.kinds import ATOMS, Kind, is_display, is_plain, kind_of, may_be_state
from envloom.server.state.loader import (
    Path,
    follow,
    generator_of,
    has_own_snapshot,
    inner_layers,
    members,
)
from envloom.server.state.pickling import DeepPickler, HoldsAddress, Own, TooLarge, Whole
from envloom.server.state.survey import NO_STATE, PHYSICS_PARTS, Survey, may_be_handle
from envloom.shared.env_state import EnvState, LayerState, Omission, OmissionKind

_BYPASSED = NO_STATE | {"step", "reset"}  # the pool plants these two on Gymnasium's checkers
_ADDRESS = "holds an address in this process's memory"


class Capturer:
    """Make it right after the env is built, and keep it as long as the env."""

    def __init__(self, env: Any) -> None:
        self._survey = Survey(env)

    def capture(self, *, limit: int, generators: bool = False) -> EnvState:
        """An attribute that pickles to more than ``limit`` bytes is left out.

        ``generators`` adds the global ones of ``random``, NumPy and, if it is imported, torch.
        """
        return _Capture(self._survey, limit).finish(_global_generators() if generators else ())


def _global_generators() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state().numpy() if torch else None
    return random.getstate(), np.random.get_state(legacy=False), torch_state


class _Capture:
    def __init__(self, survey: Survey, limit: int) -> None:
        self.survey, self.limit, self.layers = survey, limit, survey.layers
        self.own: Own = dict(survey.own)
        self.cores = [k for k, layer in enumerate(self.layers) if not inner_layers(layer)]
        self.left_out: dict[Path, Omission] = {}
        self.unchanged: list[Path] = []
        self.holders: list[tuple[Path, Any, dict[Any, Any], list[Any]]] = []
        self.as_built: list[tuple[Path, Any]] = []
        self.snapshots: dict[int, Any] = {}
        self.generators: dict[int, Any] = {}
        self.ids: dict[int, tuple[Any, ...]] = {}
        for index in self.cores:
            if (generator := generator_of(self.layers[index])) is not None:
                self.generators[index] = generator
                self.ids[id(generator)] = "generator", index, pickle.dumps(generator, 5)
        for index, layer in enumerate(self.layers):
            self._take_snapshot(index, layer)
        for path, holder in survey.holders.items():
            if path[0] not in self.snapshots:
                self._add_holder(path, holder)

    def _leave(self, path: Path, kind: OmissionKind, reason: str, is_loss: bool = True) -> None:
        self.left_out[path] = Omission(".".join(map(str, path[1:])), kind, reason, is_loss)

    def _take_snapshot(self, index: int, layer: Any) -> None:
        if has_own_snapshot(layer):
            try:
                self.snapshots[index] = layer.snapshot()
            except Exception as error:
                self._leave(
                    (index, "snapshot()"), OmissionKind.UNPICKLABLE, f"raised {error!r:.200}"
                )
        elif not is_plain(type(layer)):
            reason = "the class keeps fields in slots or in C"
            self._leave((index, "__slots__"), OmissionKind.UNPICKLABLE, reason)

    def _add_holder(self, path: Path, holder: Any) -> None:
        hidden: Any = _BYPASSED if type(holder) in (OrderEnforcing, PassiveEnvChecker) else NO_STATE
        if kind_of(holder) is not Kind.OBJECT:
            hidden = (
                PHYSICS_PARTS
                if kind_of(holder) is Kind.BINDING
                else NO_STATE
                if len(path) == 1
                else ()
            )
        values, kept, built = {}, list(hidden), self.survey.built
        for name, value in members(holder).items():
            here = (*path, name)
            if name in hidden:
                continue
            is_built = here in built and may_be_handle(value) and _same(built[here], value)
            if any(is_surely_address(name, x) for x in addresses_in(value)):
                self._leave(here, OmissionKind.RESOURCE, _ADDRESS)
            elif is_built:
                reason = "is as it was built, and may name the old env's resource"
                self._leave(here, OmissionKind.RESOURCE, reason, is_loss=False)
                self.as_built.append((here, holder))
            elif type(value) in ATOMS or self._is_wanted(here, value):
                values[name] = value
                if self.survey.is_default(here, value):
                    self.unchanged.append(here)
                continue
            kept.append(name)
        self.holders.append((path, holder, values, kept))

    def _is_wanted(self, path: Path, value: Any) -> bool:
        kind, first = kind_of(value), self.own.get(id(value), (None,))[0]
        if first is not None and len(first) == 1:
            return True  # a layer, whatever its name
        if kind is Kind.RESOURCE:
            self._leave_resource(path, value)
            return False
        if (
            first is None
            and type(value).__name__ == "Surface"
            and self._draws_observations(path[0])
        ):
            reason = "is a surface that observations may be drawn on"
            self._leave(path, OmissionKind.UNPICKLABLE, reason)
        return not (is_display(value) or (kind is Kind.SPACE and first == path))

    def _draws_observations(self, index: int) -> bool:
        """Whether a layer that was not asked to render has pictures in its spaces."""
        return getattr(self.layers[index], "render_mode", None) is None and any(
            path[0] == index and space.dtype == np.uint8 and len(space.shape or ()) == 3
            for path, space in self.survey.spaces.items()
        )

    def _leave_resource(self, path: Path, value: Any) -> None:
        reason = f"cannot be pickled: a {type(value).__name__}"
        self._leave(path, OmissionKind.RESOURCE, reason, may_be_state(value))

    def _wholes(self, of_natives: bool) -> list[Whole]:
        found: list[Whole] = []
        for native in self.survey.natives.values() if of_natives else ():
            found += [(array, native.handle, name) for name, array in native.arrays.items()]
        for _, _, values, _ in self.holders:
            arrays = [x for x in values.values() if type(x) is np.ndarray and x.flags.c_contiguous]
            found += [(array, array, None) for array in arrays]
        return found

    def _dump(self, value: Any, limit: float) -> tuple[bytes, Own]:
        file = io.BytesIO()

        def write(chunk: Any) -> None:
            if file.tell() + memoryview(chunk).nbytes > limit:
                raise TooLarge
            file.write(chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk)

        pickler = DeepPickler(write, self.own, self.ids, self._wholes)
        pickler.dump(value)
        return file.getvalue(), pickler.met

    def _sift(self) -> None:
        """Try each attribute alone. An object that fails joins the holders, and has its turn."""
        for path, _, values, kept in self.holders:
            for name, value in list(values.items()):
                if type(value) in ATOMS and type(value) not in (str, bytes):
                    continue
                try:
                    self._dump(value, self.limit)
                except Exception as error:
                    if not self._open((*path, name), value, error):
                        del values[name]
                        kept.append(name)

    def _open(self, path: Path, value: Any, error: Exception) -> bool:
        """Load it in place if the target has such an object too. If not, say why it is left out."""
        is_large = isinstance(error, TooLarge)
        if self.survey.types.get(path) is type(value) and (
            kind_of(value) is Kind.OBJECT
            or (type(value) is dict and not is_large and all(type(key) is str for key in value))
        ):
            self.own[id(value)] = path, value
            self._add_holder(path, value)
            return True
        if isinstance(error, HoldsAddress):
            self._leave(path, OmissionKind.RESOURCE, _ADDRESS)
            return False
        if not is_large:
            self._leave(path, OmissionKind.UNPICKLABLE, f"cannot be pickled: {error!s:.200}")
            return False
        unchanged = self.survey.is_unchanged(path, value)
        since = "and is as it was built" if unchanged else "and has changed since the build"
        reason = f"is larger than {self.limit} bytes, {since}"
        self._leave(path, OmissionKind.TOO_LARGE, reason, not unchanged)
        if unchanged:
            self.own[id(value)] = path, value  # for the others who hold it
        return False

    def _aliases(self) -> list[tuple[Path, Path]]:
        found = []
        for path, first in self.survey.aliases.items():
            try:
                if follow(self.layers, path) is follow(self.layers, first):
                    found.append((path, first))
            except KeyError:
                continue
        return found

    def finish(self, global_generators: tuple[Any, ...]) -> EnvState:
        natives = [
            (path, native.kind, native.handle, native.save())
            for path, native in self.survey.natives.items()
            if path[0] not in self.snapshots
        ]
        natives.sort(key=lambda entry: entry[1] != "model")  # data is worked out from the model
        for path, kind, _, saved in natives:
            if kind == "ale" and saved[1] is None:
                reason = "this build of ALE hides its screen and last action"
                self._leave(path, OmissionKind.UNPICKLABLE, reason)
            if self.survey.natives[path].is_as_built(saved):
                self.unchanged.append(path)
        payload = {
            "holders": self.holders,
            "as_built": self.as_built,
            "unchanged": self.unchanged,
            "spaces": [
                (path, space, generator)
                for path, space in self.survey.spaces.items()
                if (generator := vars(space).get("_np_random")) is not None
            ],
            "natives": natives,
            "snapshots": self.snapshots,
            "generators": self.generators,
            "aliases": self._aliases(),
            "globals": global_generators,
        }
        try:
            data, met = self._dump(payload, self.limit)
        except Exception:
            self._sift()
            data, met = self._dump(payload, float("inf"))
        for path, value in met.values():
            if len(path) > 1 and kind_of(value) is Kind.RESOURCE:
                self._leave_resource(path, value)
        return self._describe(data)

    def _describe(self, data: bytes) -> EnvState:
        omissions: list[list[Omission]] = [[] for _ in self.layers]
        has_core = True
        for path, omission in self.left_out.items():
            omissions[path[0]].append(omission)
            is_large = omission.kind is OmissionKind.TOO_LARGE
            if omission.is_loss and path[0] in self.cores and not is_large:
                has_core = False
        layers = zip(self.layers, omissions, strict=True)
        return EnvState(
            tuple(LayerState(type(x).__name__, tuple(y)) for x, y in layers), has_core, data
        )


def _same(built: Any, value: Any) -> bool:
    return type(built) is type(value) and bool(built == value)

"""Python values as source text, for a test that must stand on its own."""

import dataclasses
import functools
import keyword
import math
import operator
import sys
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.envs.registration import EnvSpec


class Literals:
    """Call it on a value. It remembers the modules that its expressions need."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.has_frozen_code = False  # of something that can be imported from nowhere

    def __call__(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind is list:
            return f"[{', '.join(map(self, value))}]"
        if kind is tuple:
            return f"({', '.join(map(self, value))}{',' * (len(value) == 1)})"
        if kind is dict:
            return f"{{{', '.join(f'{self(k)}: {self(v)}' for k, v in value.items())}}}"
        if (kind is np.ndarray or isinstance(value, np.generic)) and _is_plain(value):
            self.modules.add("numpy")
            numbers, dtype = self(value.tolist()), value.dtype.name
            if kind is np.ndarray:
                return f"numpy.array({numbers}, {dtype!r})"
            return f"numpy.{'bool_' if dtype == 'bool' else dtype}({numbers})"
        if kind is functools.partial:
            return self.call(functools.partial, (value.func, *value.args), value.keywords)
        if kind is EnvSpec and not value.additional_wrappers:
            return self.call(EnvSpec, (), _chosen_fields(value))
        return self._by_name(value) or self._pickled(value)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> str:
        return f"{self(function)}({self.arguments(args, kwargs)})"

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        named = [f"{name}={self(value)}" for name, value in kwargs.items()]
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in kwargs):
            named = [f"**{self(kwargs)}"]
        return ", ".join([*map(self, args), *named])

    def _by_name(self, value: Any) -> str | None:
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if module == "__main__" or module not in sys.modules or not isinstance(name, str):
            return None
        try:
            if operator.attrgetter(name)(sys.modules[module]) is not value:
                return None
        except AttributeError:
            return None
        self.modules.add(module)
        return f"{module}.{name}"

    def _pickled(self, value: Any) -> str:
        data = cloudpickle.dumps(value)
        self.modules.add("pickle")
        self.has_frozen_code |= b"cloudpickle" in data
        return f"pickle.loads({data!r})"


def _is_plain(array: Any) -> bool:
    """Whether Python's own numbers hold it exactly, and its shape with them."""
    return array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and array.size > 0


def _chosen_fields(spec: EnvSpec) -> dict[str, Any]:
    blank = EnvSpec("Blank-v0")
    names = [field.name for field in dataclasses.fields(spec) if field.init]
    chosen = {name: getattr(spec, name) for name in names if name != "vector_entry_point"}
    return {name: value for name, value in chosen.items() if value != getattr(blank, name)}

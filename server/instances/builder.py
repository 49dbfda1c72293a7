"""From a recipe to envs. Loading a recipe imports the env's modules and builds nothing."""

import contextlib
import importlib
import importlib.util
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator

from envloom.server.envs import OTHERS, register_bundled
from envloom.shared.errors import Refused
from envloom.shared.options import suggestion
from envloom.shared.recipe import Recipe

WEISS = "weiss"

# Packages that register their ids only when imported, by how those ids begin.
_FAMILIES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}
_EXTRAS = {
    "ale_py": "atari",
    "mujoco": "mujoco",
    "imageio": "mujoco",
    "minigrid": "minigrid",
    "pettingzoo": "pettingzoo",
    "weiss_sim": "weiss",
}


def install_hint(error: BaseException) -> str:
    """The command that installs the extra whose absence caused ``error``, or nothing."""
    cause: BaseException | None = error
    for _ in range(10):
        if isinstance(cause, ModuleNotFoundError):
            extra = _EXTRAS.get((cause.name or "").partition(".")[0])
            if extra:
                return f"{cause.name} is not installed. Run: pip install 'envloom[{extra}]'"
        cause = cause and (cause.__cause__ or cause.__context__)
    return ""


def enter_recipe(recipe: Recipe) -> None:
    """Take on the learner's path and working directory."""
    sys.path[:] = dict.fromkeys([*recipe.path, *sys.path])
    with contextlib.suppress(OSError):  # a report may come from another machine
        os.chdir(recipe.cwd)


class Builder:
    def __init__(self, recipe: Recipe) -> None:
        warnings.filterwarnings("ignore", message=".*Overriding environment.*already in registry")
        self.name = recipe.name
        self.is_weiss = not recipe.makers and recipe.name == WEISS
        register_bundled()
        self._kwargs, self._originals = recipe.kwargs, recipe.originals
        if self._originals:
            self._makers, wrappers = self._originals.makers, self._originals.wrappers
        elif recipe.unpicklable:
            raise Refused(f"the env was inherited, and cannot be pickled: {recipe.unpicklable}")
        else:
            self._makers = [pickle.loads(maker) for maker in recipe.makers]
            self.kwargs(0)  # for the imports
            wrappers = pickle.loads(recipe.wrappers)
            _register(recipe.registrations)
        self.wrappers = [_attribute(each) if isinstance(each, str) else each for each in wrappers]
        self.registered: EnvSpec | None = None
        if self.is_weiss:
            importlib.import_module("weiss_sim")
        elif not self._makers and recipe.name in OTHERS:
            self._makers = [_attribute(OTHERS[recipe.name])]
        elif not self._makers:
            self._resolve(recipe)

    def _resolve(self, recipe: Recipe) -> None:
        module, _, name = recipe.name.rpartition(":")
        if module and recipe.name not in gymnasium.registry:
            _import(module)
        elif name not in gymnasium.registry:
            _import_family(name)
        own = {name: recipe.registrations[name]} if name in recipe.registrations else {}
        if not self._originals:
            _register(own)  # again, so that the learner's entry wins over one made by an import
        self.registered = _registered(recipe.name) or _registered(name)
        if self.registered is None and module:
            self._makers = [_attribute(recipe.name)]
        elif self.registered is None:
            prefixed = (f"{prefix}{name}" for prefix in ("ALE/", "envloom/"))
            hint = next((f" Did you mean {x!r}?" for x in prefixed if x in gymnasium.registry), "")
            hint = hint or suggestion(name, [*gymnasium.registry, *OTHERS, WEISS])
            raise Refused(
                f"unknown env id {name!r}.{hint} "
                f"If a module registers it, name that too: 'module:{name}'."
            )
        elif isinstance(self.registered.entry_point, str):
            load_env_creator(self.registered.entry_point)

    def kwargs(self, env: int) -> dict[str, Any]:
        """A new copy each time, so that no two envs share an argument that was pickled."""
        if self._originals:
            given = self._originals.kwargs
            return dict(given[env if len(given) > 1 else 0])
        return pickle.loads(self._kwargs[env if len(self._kwargs) > 1 else 0])

    def build(self, env: int) -> Any:
        if self.registered is not None:
            return self._wrap(gymnasium.make(self.registered, **self.kwargs(env)))
        return self._wrap(self.maker(env)(**self.kwargs(env)))

    def build_batched(self, envs: range) -> Any:
        kwargs = self.kwargs(envs.start)
        if self.registered is None:
            return self._wrap(self.maker(envs.start)(len(envs), **kwargs))
        if self.registered.vector_entry_point is None:
            raise Refused(f"batched=True: {self.name} has no vector entry point")
        batched = gymnasium.make_vec(self.registered, len(envs), "vector_entry_point", **kwargs)
        return self._wrap(batched)

    def maker(self, env: int) -> Callable[..., Any]:
        return self._makers[env if len(self._makers) > 1 else 0]

    def _wrap(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env


def _register(registrations: dict[str, bytes]) -> None:
    for name, spec in registrations.items():
        # An entry that cannot be loaded here matters only if an env asks for it.
        with contextlib.suppress(Exception):
            gymnasium.registry[name] = pickle.loads(spec)


def _registered(name: str) -> EnvSpec | None:
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    namespace, _, bare = name.rpartition("/")
    version = find_highest_version(namespace or None, bare)
    return None if version is None else gymnasium.registry[f"{name}-v{version}"]


def _import_family(name: str) -> None:
    family = next((module for prefix, module in _FAMILIES.items() if name.startswith(prefix)), None)
    if family or importlib.util.find_spec("ale_py"):  # its older ids, such as PongNoFrameskip-v4
        importlib.import_module(family or "ale_py")


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if install_hint(error) or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Refused(f"no module named {module!r} is on the path") from None


def _attribute(reference: str) -> Callable[..., Any]:
    module_name, _, name = reference.rpartition(":")
    module = _import(module_name)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        hint = suggestion(name, [*dir(module), *gymnasium.registry])
        raise Refused(f"{module_name} neither has nor registers {name!r}.{hint}") from None
    if not callable(found):
        raise Refused(f"{reference}: expected a callable but received {found!r:.80}")
    return found

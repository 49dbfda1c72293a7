"""From a recipe to envs. Loading a recipe imports the env's modules and builds nothing."""

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import operator
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator

from envloom.server.envs import OTHERS, register_bundled
from envloom.server.instances.neighbours import Neighbours
from envloom.server.instances.unpacking import Unpacker
from envloom.server.state import layers_of
from envloom.server.tracebacks import remember_sources
from envloom.shared.errors import Refused
from envloom.shared.options import suggestion
from envloom.shared.recipe import Recipe

WEISS = "weiss"
_Value = TypeVar("_Value")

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
    """Take on the learner's path, working directory, arguments and authkey."""
    sys.path[:] = dict.fromkeys([*recipe.path, *sys.path])
    with contextlib.suppress(OSError):  # a report may come from another machine
        os.chdir(recipe.cwd)
    sys.argv = list(recipe.argv) or sys.argv
    if recipe.authkey:
        multiprocessing.current_process().authkey = recipe.authkey
    remember_sources(recipe.sources)


class Builder:
    def __init__(self, recipe: Recipe) -> None:
        warnings.filterwarnings("ignore", message=".*Overriding environment.*already in registry")
        self.name, self._recipe, self._originals = recipe.name, recipe, recipe.originals
        self.is_weiss = not recipe.makers and recipe.name == WEISS
        self._neighbours = Neighbours()
        register_bundled()
        if self._originals:
            self._makers, wrappers = self._originals.makers, self._originals.wrappers
        elif recipe.unpicklable:
            raise Refused(f"the env was inherited, and cannot be pickled: {recipe.unpicklable}")
        else:
            remember_sources(recipe.sources)
            self._makers = list(map(self._unpacker.load, recipe.makers))
            self.kwargs(0)  # for the imports
            wrappers = self._unpacker.load(recipe.wrappers)
            self._register(recipe.registrations)
        self.wrappers = [_attribute(each) if isinstance(each, str) else each for each in wrappers]
        self._unused = set(range(len(self._makers)))  # the callables that no env was built by
        self.registered: EnvSpec | None = None
        if self.is_weiss:
            importlib.import_module("weiss_sim")
        elif not self._makers and recipe.name in OTHERS:
            self._makers = [_attribute(OTHERS[recipe.name])]
        elif not self._makers:
            self._resolve(recipe)

    @property
    def runs_user_setup(self) -> bool:
        """Whether an env comes from more than its constructor, called in the same way for all."""
        has_function = not all(isinstance(maker, type) for maker in self._makers)
        return has_function or bool(self.wrappers) or len(self._recipe.kwargs) > 1

    @functools.cached_property
    def _unpacker(self) -> Unpacker:
        return Unpacker(self._recipe.parts)

    def _register(self, registrations: dict[str, bytes]) -> None:
        for name, spec in registrations.items():
            # An entry that cannot be loaded here matters only if an env asks for it.
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = self._unpacker.load(spec)

    def _resolve(self, recipe: Recipe) -> None:
        module, _, name = recipe.name.rpartition(":")
        if module and recipe.name not in gymnasium.registry:
            _import(module)
        elif name not in gymnasium.registry:
            _import_family(name)
        own = {name: recipe.registrations[name]} if name in recipe.registrations else {}
        if not self._originals:
            self._register(own)  # again, so that the learner's wins over one made by an import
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
            return dict(_of_env(self._originals.kwargs, env))
        return self._unpacker.load(_of_env(self._recipe.kwargs, env))

    def build(self, env: int) -> Any:
        built = self._make(self._own_maker(env), self.kwargs(env))
        if self._originals and _holds_any(built, self._originals.contested):
            maker = self._copy_of_maker(env) if self._recipe.makers else self._own_maker(env)
            built = self._make(maker, self._unpacker.load(_of_env(self._recipe.kwargs, env)))
        return self._finish(env, built)

    def _make(self, maker: Callable[..., Any] | None, kwargs: dict[str, Any]) -> Any:
        if maker is None:
            assert self.registered is not None
            return gymnasium.make(self.registered, **kwargs)
        return maker(**kwargs)

    def _own_maker(self, env: int) -> Callable[..., Any] | None:
        """None for an id. An env object that a callable has captured is new each time."""
        if self.registered is not None:
            return None
        index = env if len(self._makers) > 1 else 0
        if self._recipe.holds_env and not self._originals and index not in self._unused:
            return self._copy_of_maker(env)
        self._unused.discard(index)
        return self.maker(env)

    def _copy_of_maker(self, env: int) -> Callable[..., Any]:
        return self._unpacker.load(_of_env(self._recipe.makers, env))

    def build_batched(self, envs: range) -> Any:
        kwargs = self.kwargs(envs.start)
        if self.registered is None:
            return self._finish(envs.start, self.maker(envs.start)(len(envs), **kwargs))
        if self.registered.vector_entry_point is None:
            raise Refused(f"batched=True: {self.name} has no vector entry point")
        batched = gymnasium.make_vec(self.registered, len(envs), "vector_entry_point", **kwargs)
        return self._finish(envs.start, batched)

    def maker(self, env: int) -> Callable[..., Any]:
        return _of_env(self._makers, env)

    def _finish(self, index: int, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = wrapper(env)
        self._neighbours.admit(index, env)
        return env


def _of_env(values: list[_Value], env: int) -> _Value:
    return values[env if len(values) > 1 else 0]


def _holds_any(env: Any, wanted: dict[int, Any]) -> bool:
    """Whether one of these objects is the env, one of its layers, or an attribute of a layer."""
    near = (
        x for layer in layers_of(env) for x in (layer, *getattr(layer, "__dict__", {}).values())
    )
    return bool(wanted) and not wanted.keys().isdisjoint(map(id, near))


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

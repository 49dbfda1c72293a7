"""From a recipe to envs. Loading a recipe imports the env's modules and builds nothing."""

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import operator
import os
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec, get_env_id, load_env_creator

from envloom.server.capture import layers_of
from envloom.server.envs import OTHERS, register_bundled
from envloom.server.instances.conversions import conversion_for, is_for_gymnasium
from envloom.server.instances.neighbours import Neighbours
from envloom.server.instances.padded import Padded
from envloom.server.instances.unpacking import Unpacker
from envloom.server.tracebacks import remember_sources
from envloom.shared.errors import Refused
from envloom.shared.options import ENVPOOL, suggestion
from envloom.shared.recipe import Recipe
from envloom.shared.spaces.joining import RowSpaces
from envloom.shared.spaces.spec import Spec

WEISS = "weiss"
Maker = Callable[..., Any] | EnvSpec
_Value = TypeVar("_Value")

# Packages that register their ids only when imported, by how those ids begin.
_FAMILIES = {
    ("ALE/",): ("ale_py",),
    ("MiniGrid-", "BabyAI-"): ("minigrid",),
    ("dm_control/",): ("dm_control", "shimmy"),
    (
        *("mo-", "deep-sea-treasure-", "fruit-tree-", "resource-gathering-", "four-room-"),
        *("fishwood-", "minecart-", "breakable-bottles-", "water-reservoir-"),
    ): ("mo_gymnasium",),
}
_PACKAGES = {"dm_control": "dm_control 'envloom[shimmy]'", "mo_gymnasium": "mo-gymnasium"}
_EXTRAS = {
    "ale_py": "atari",
    "envpool": "envpool",
    "mujoco": "mujoco",
    "imageio": "mujoco",
    "minigrid": "minigrid",
    "pettingzoo": "pettingzoo",
    "shimmy": "shimmy",
    "weiss_sim": "weiss",
}


def install_hint(error: BaseException) -> str:
    """The command that installs the extra whose absence caused ``error``, or nothing."""
    cause: BaseException | None = error
    for _ in range(10):
        if isinstance(cause, ModuleNotFoundError):
            module = (cause.name or "").partition(".")[0]
            wanted = f"'envloom[{_EXTRAS[module]}]'" if module in _EXTRAS else _PACKAGES.get(module)
            if wanted:
                return f"{cause.name} is not installed. Run: pip install {wanted}"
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
        self.neighbours = Neighbours()
        self.applied: list[Callable[[Any], Any]] = []  # to the latest env: wrappers, a conversion
        self._padded: weakref.WeakSet[Padded] = weakref.WeakSet()
        register_bundled()
        if self._originals:
            makers, wrappers = self._originals.makers, self._originals.wrappers
        elif recipe.unpicklable:
            raise Refused(f"the env was inherited, and cannot be pickled: {recipe.unpicklable}")
        else:
            remember_sources(recipe.sources)
            makers = [
                self._unpacker.load(data) if data else _of_env(recipe.tasks, env)
                for env, data in enumerate(recipe.makers)
            ]
            self.kwargs(0)  # for the imports
            wrappers = self._unpacker.load(recipe.wrappers)
            self._register(recipe.registrations)
        self.wrappers = [_attribute(each) if isinstance(each, str) else each for each in wrappers]
        self._target = RowSpaces(*pickle.loads(recipe.padding)) if recipe.padding else None
        self._unused = set(range(len(makers)))  # the callables that no env was built by
        self._makers: list[Maker] = []
        if self.is_weiss:
            importlib.import_module("weiss_sim")
        else:
            resolve = functools.cache(self._resolve)
            self._makers = [resolve(x) if isinstance(x, str) else x for x in makers or [self.name]]
        for maker in self._makers:  # these run no code before their import, so it can be shared
            if type(maker) is functools.partial and maker.func is gymnasium.make:
                with contextlib.suppress(Exception):  # which its call will raise again
                    _import_entry_point(maker.args[0])

    @property
    def runs_user_setup(self) -> bool:
        """Whether an env comes from more than its constructor, called in the same way for all."""
        has_function = not all(isinstance(maker, (type, EnvSpec)) for maker in self._makers)
        return has_function or bool(self.wrappers) or len(self._recipe.kwargs) > 1

    @functools.cached_property
    def _unpacker(self) -> Unpacker:
        return Unpacker(self._recipe.parts, writes_files=self._recipe.writes_files)

    def _register(self, registrations: dict[str, bytes]) -> None:
        for name, spec in registrations.items():
            # An entry that cannot be loaded here matters only if an env asks for it.
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = self._unpacker.load(spec)

    def _resolve(self, env_id: str) -> Maker:
        if env_id == WEISS:
            raise Refused(f"{WEISS!r} runs whole shards, so it cannot be one of several tasks")
        if env_id.startswith(ENVPOOL):
            from envloom.server.instances.envpool_env import envpool_spec  # needs the extra

            return envpool_spec(env_id)
        if env_id in OTHERS:
            return _attribute(OTHERS[env_id])
        recipe, (module, _, name) = self._recipe, env_id.rpartition(":")
        module = "" if env_id in gymnasium.registry else module
        if module:
            _registered_by(module)
        elif name not in gymnasium.registry:
            _import_family(name)
        own = {name: recipe.registrations[name]} if name in recipe.registrations else {}
        if not self._originals:
            self._register(own)  # again, so that the learner's wins over one made by an import
        registered = gymnasium.registry.get(env_id) or _registered(name, module)
        if registered is None and module:
            return _attribute(env_id)
        if registered is None:
            prefixed = (f"{prefix}{name}" for prefix in ("ALE/", "envloom/"))
            hint = next((f" Did you mean {x!r}?" for x in prefixed if x in gymnasium.registry), "")
            hint = hint or suggestion(name, [*gymnasium.registry, *OTHERS, WEISS])
            raise Refused(
                f"unknown env id {name!r}.{hint} "
                f"If a module registers it, name that too: 'module:{name}'."
            )
        _import_entry_point(registered)
        return registered

    def kwargs(self, env: int) -> dict[str, Any]:
        """A new copy each time, so that no two envs share an argument that was pickled."""
        if self._originals:
            return dict(_of_env(self._originals.kwargs, env))
        return self._unpacker.load(_of_env(self._recipe.kwargs, env))

    def build(self, env: int, more_kwargs: dict[str, Any] | None = None) -> Any:
        built = _make(self._own_maker(env), self.kwargs(env) | (more_kwargs or {}))
        if self._originals and _holds_any(built, self._originals.contested):
            kwargs = self._unpacker.load(_of_env(self._recipe.kwargs, env))
            built = _make(self._copy_of_maker(env), kwargs)
        built = self._finish(env, built)
        return self._pad(built) if self._recipe.pad else built

    def _pad(self, env: Any) -> Any:
        if "pettingzoo" in sys.modules and not isinstance(env, gymnasium.Env):
            from envloom.server.instances.pettingzoo import as_gymnasium

            env = as_gymnasium(env, is_padded=True)
        if isinstance(env, gymnasium.Env):  # anything else is about to be refused
            self._padded.add(env := Padded(env, self._target))
        return env

    def pad_to(self, spec: Spec) -> None:
        """The pool's spaces are known. They hold for the envs built so far, and for later ones."""
        self._target = spec.joined
        for env in self._padded:
            env.pad_to(spec.joined)

    def _own_maker(self, env: int) -> Maker:
        """An env object that a callable has captured is new each time."""
        index = env if len(self._makers) > 1 else 0
        if self._recipe.holds_env and not self._originals and index not in self._unused:
            return self._copy_of_maker(env)
        self._unused.discard(index)
        return self.maker(env)

    def _copy_of_maker(self, env: int) -> Maker:
        data = _of_env(self._recipe.makers or [b""], env)
        return self._unpacker.load(data) if data else self.maker(env)

    def build_batched(self, envs: range, for_envpool: dict[str, Any]) -> Any:
        """Builds one vector env. EnvPool gets those arguments, unless the user gave others."""
        kwargs, maker = self.kwargs(envs.start), self.maker(envs.start)
        tasks = sorted({_of_env(self._recipe.tasks, env) for env in envs})
        if len(tasks) > 1 and any(isinstance(self.maker(env), EnvSpec) for env in envs):
            raise Refused(f"batched=True: expected one task in a shard but received {tasks!r:.200}")
        if not isinstance(maker, EnvSpec):
            return self._finish(envs.start, maker(len(envs), **kwargs))
        if maker.vector_entry_point is None:
            raise Refused(f"batched=True: {tasks[0]} has no vector entry point. Leave that out.")
        if maker.id.startswith(ENVPOOL):
            kwargs = for_envpool | kwargs
        batched = gymnasium.make_vec(maker, len(envs), "vector_entry_point", **kwargs)
        return self._finish(envs.start, batched)

    def maker(self, env: int) -> Maker:
        return _of_env(self._makers, env)

    def _finish(self, index: int, env: Any) -> Any:
        self.applied = []
        for wrapper in self.wrappers:
            env = wrapper(self._converted(env) if is_for_gymnasium(wrapper) else env)
            self.applied.append(wrapper)
        if not self._recipe.is_async:  # which has no neighbours
            self.neighbours.admit(index, env)
        return self._converted(env)

    def _converted(self, env: Any) -> Any:
        if (conversion := conversion_for(env)) is None:
            return env
        self.applied.append(conversion)
        return conversion(env)


def _make(maker: Maker, kwargs: dict[str, Any]) -> Any:
    return gymnasium.make(maker, **kwargs) if isinstance(maker, EnvSpec) else maker(**kwargs)


def _import_entry_point(given: str | EnvSpec) -> None:
    spec = given if isinstance(given, EnvSpec) else gymnasium.registry[given]
    if isinstance(spec.entry_point, str):
        load_env_creator(spec.entry_point)
    if spec is not given:  # the learner's entry wins over one that this import has made
        gymnasium.registry[spec.id] = spec


def _of_env(values: list[_Value], env: int) -> _Value:
    return values[env if len(values) > 1 else 0]


def _holds_any(env: Any, wanted: dict[int, Any]) -> bool:
    """Whether one of these objects is the env, one of its layers, or an attribute of a layer."""
    near = (
        x for layer in layers_of(env) for x in (layer, *getattr(layer, "__dict__", {}).values())
    )
    return bool(wanted) and not wanted.keys().isdisjoint(map(id, near))


def _registered(name: str, module: str) -> EnvSpec | None:
    """The entry of exactly this id, or else its latest version that ``module``, if any, made."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    specs = [
        x for x in gymnasium.registry.values() if get_env_id(x.namespace, x.name, None) == name
    ]
    if module and (ids := _registered_by(module)) is not None:
        specs = [x for x in specs if x.id in ids]
    elif module and hasattr(sys.modules[module], name):  # only their entry points can tell
        specs = [x for x in specs if _package(x.entry_point) == _package(module)]
    return max(specs, key=lambda spec: spec.version or 0, default=None)


@functools.cache
def _registered_by(module: str) -> set[str] | None:
    """Import a module, and return the ids that this registers. None if it was imported before."""
    is_new, before = module not in sys.modules, dict(gymnasium.registry)
    _import(module)
    return {k for k, x in gymnasium.registry.items() if before.get(k) is not x} if is_new else None


def _package(code: object) -> str:
    path = code if isinstance(code, str) else getattr(code, "__module__", "")
    return path.replace(":", ".").partition(".")[0]


def _import_family(name: str) -> None:
    family = next((x for prefixes, x in _FAMILIES.items() if name.startswith(prefixes)), ())
    for module in family:
        importlib.import_module(module)
    if not family and importlib.util.find_spec("ale_py"):  # older ids, such as PongNoFrameskip-v4
        importlib.import_module("ale_py")


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if install_hint(error) or not f"{module}.".startswith(f"{error.name}."):
            raise
        cure = "Install it, run in its folder, or set PYTHONPATH."
        raise Refused(f"no module named {module!r} is on the path. {cure}") from None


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

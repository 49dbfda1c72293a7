"""How to build the envs, in a form that travels to the server and into panic reports."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import multiprocessing
import operator
import os
import pickle
import secrets
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, TypeGuard, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envloom.shared.errors import StartError
from envloom.shared.options import Options
from envloom.shared.packing import Packed, Packer, WouldBeCopied, parts_for
from envloom.shared.pickling import by_value
from envloom.shared.spaces.spec import Spec

MAX_RECIPE = 1 << 29
_NEVER_STORED = ("variants", "authkey", "originals_key", "seed_is_drawn", "writes_files")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_PLAIN = {str, int, float, bool, type(None)}
_NAMED_TASKS = 3
_Entry = TypeVar("_Entry")


@dataclass(eq=False)
class Originals:
    """The learner's own objects, for envs that are built in its process or in a fork of it."""

    makers: list[Any]  # callables, and the ids of a list
    kwargs: list[dict[str, Any]]
    wrappers: list[Any]
    # By id, the env objects that several rows can reach, and of which the pickles hold true copies.
    contested: dict[int, Any] = field(default_factory=dict)


_ORIGINALS: weakref.WeakValueDictionary[str, Originals] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Recipe:
    """``makers``, ``kwargs`` and ``tasks`` hold one entry for all envs, or one for each."""

    name: str  # the id, or a label for the tasks
    makers: list[bytes]  # empty for one id. An empty pickle stands for its task's id.
    kwargs: list[bytes]
    wrappers: bytes
    registrations: dict[str, bytes]
    path: list[str]
    cwd: str
    argv: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)  # an id, or a callable's label
    variants: list[str] = field(default_factory=list)  # each env's task, if their kwargs differ
    parts: dict[str, bytes] = field(default_factory=dict)  # large data, cut out of the pickles
    sources: dict[str, str] = field(default_factory=dict)  # by file, the pickled code's lines
    holds_env: bool = False  # a callable has captured an env object
    drop_in: bool = False  # the envs were written for another library's vector env
    is_async: bool = False  # each env is opened by itself, in an async pool
    workdir: bool = False  # and runs in a folder of its own
    pad: bool = False
    padding: bytes = b""  # the pickled spaces of a whole pool, for a part of it to pad to
    unpicklable: str = ""  # why the pickles are empty, which only an inherited recipe allows
    seed_is_drawn: bool = False  # the user gave the pool none
    writes_files: bool = False  # through a captured np.memmap, which a replay must not do
    authkey: bytes = field(default=b"", repr=False)  # multiprocessing's
    originals_key: str = ""

    def __post_init__(self) -> None:
        if not self.tasks:  # an older report has none
            object.__setattr__(self, "tasks", [self.name])
        # Not a field, so it never travels. It lives as long as any recipe with its key.
        object.__setattr__(self, "_originals", self.originals)

    @property
    def task_names(self) -> list[str]:
        """The tasks as statistics show them, where unlike ``env_kwargs`` set envs apart too."""
        return self.variants or self.tasks

    @property
    def originals(self) -> Originals | None:
        """Of an inherited recipe, in the process that made it and in that one's forks."""
        return _ORIGINALS.get(self.originals_key)

    @classmethod
    def of(cls, env: Any, options: Options, *, inherited: bool = False) -> Recipe:
        """With ``inherited``, envs are built from the objects themselves, which need not pickle."""
        cwd = working_folder()
        makers = list(map(_from_main, env if is_list(env) else [env]))
        if not makers or not all(isinstance(x, str) or callable(x) for x in makers):
            raise TypeError(
                "env: expected a Gymnasium id, 'module:callable', a callable or a list of "
                f"these but received {env!r:.200}"
            )
        tasks = _one_if_alike(list(map(_label, makers)))
        if len(tasks) == 1 and all(isinstance(x, str) for x in makers):
            makers = []
        kwargs = options.env_kwargs or {}
        given = Originals(
            makers,
            kwargs if isinstance(kwargs, list) else [kwargs],
            list(map(_from_main, options.wrappers)),
        )
        recipe = cls(
            name=_name_of(tasks),
            tasks=tasks,
            makers=[b""] if makers else [],
            kwargs=[b""],
            wrappers=b"",
            registrations={},
            path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            cwd=cwd,
            argv=list(map(str, sys.argv)),
            pad=options.pad,
            seed_is_drawn=options.seed is None,
            writes_files=True,
            authkey=bytes(multiprocessing.current_process().authkey),
            originals_key=_keep(given) if inherited else "",
        )
        try:
            return _with_pickles(recipe, given, options.num_envs)
        except (TypeError, ValueError) as error:
            if not inherited:
                raise
            tasks = _numbered(makers, [id(x) for x in makers]) or tasks
            variants = _variants(tasks, [id(x) for x in given.kwargs])
            why = str(error.__cause__ or error)
            return replace(recipe, tasks=tasks, variants=variants, unpicklable=why)

    def only(self, envs: range) -> Recipe:
        """The recipe for some of the envs, numbered from 0."""

        def cut(entries: list[_Entry]) -> list[_Entry]:
            return entries[envs.start : envs.stop] if len(entries) > 1 else entries

        makers, tasks = cut(self.makers), _one_if_alike(cut(self.tasks)) or [self.name]
        if len(tasks) == 1 and not (any(makers) or self.unpicklable):
            makers = []
        some = replace(self, name=_name_of(tasks), tasks=tasks, makers=makers)
        some = replace(some, kwargs=cut(self.kwargs), variants=cut(self.variants), originals_key="")
        return _with_parts(some, self.parts)

    def padded_to(self, spec: Spec) -> Recipe:
        """For envs that are to show the spaces of this spec's pool, without its other envs."""
        return replace(self, padding=by_value(tuple(spec.joined))) if self.pad else self

    def stored(self) -> dict[str, Any]:
        """What a report holds of it."""
        return {
            x.name: getattr(self, x.name)
            for x in fields(self)
            if x.name not in _NEVER_STORED
            and (x.name != "tasks" or self.tasks != [self.name])
            and (getattr(self, x.name) or x.default is x.default_factory is MISSING)
        }


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise StartError("the working folder has been deleted: change to one that exists") from None


def is_list(env: object) -> TypeGuard[Sequence[Any]]:
    """Whether ``make``'s ``env`` names each env by itself."""
    return isinstance(env, Sequence) and not isinstance(env, (str, bytes))


def _one_if_alike(tasks: list[str]) -> list[str]:
    return tasks[:1] if len(set(tasks)) == 1 else tasks


def _numbered(makers: list[Any], contents: Sequence[Hashable]) -> list[str]:
    """Each env's task. Callables of one name that hold different things get a number each."""
    labels = list(map(_label, makers))
    numbers: dict[str, dict[Hashable, int]] = {label: {} for label in labels}
    for label, maker, content in zip(labels, makers, contents, strict=True):
        key = maker if isinstance(maker, str) else content
        numbers[label].setdefault(key, len(numbers[label]) + 1)
    return _one_if_alike(
        [
            label
            if isinstance(maker, str) or len(numbers[label]) == 1
            else f"{label} #{numbers[label][content]}"
            for label, maker, content in zip(labels, makers, contents, strict=True)
        ]
    )


def _variants(tasks: list[str], kwargs: Sequence[Hashable]) -> list[str]:
    """Numbers the envs of each task by their arguments. It is empty if all have the same."""
    if len(set(kwargs)) == 1:
        return []
    pairs = list(zip(itertools.cycle(tasks), kwargs))
    numbers: dict[str, dict[Hashable, int]] = {task: {} for task in tasks}
    for task, given in pairs:
        numbers[task].setdefault(given, len(numbers[task]) + 1)
    return [x if len(numbers[x]) == 1 else f"{x} #{numbers[x][given]}" for x, given in pairs]


def _name_of(tasks: list[str]) -> str:
    distinct = list(dict.fromkeys(tasks))
    more = len(distinct) - _NAMED_TASKS
    return ", ".join(distinct[:_NAMED_TASKS]) + (f" and {more} more" if more > 0 else "")


def _keep(originals: Originals) -> str:
    key = secrets.token_hex(8)
    _ORIGINALS[key] = originals
    return key


def _with_pickles(recipe: Recipe, given: Originals, num_envs: int) -> Recipe:
    packer = Packer(copies_shared_memory=bool(recipe.originals_key))
    makers, kwargs = _pack(packer, given.makers, "env"), _pack(packer, given.kwargs, "env_kwargs")
    ids = {x for x in given.makers or [recipe.name] if isinstance(x, str)}
    pairs = zip(given.makers, makers, strict=True)
    tasks = _numbered(given.makers, [x.data for x in makers]) or recipe.tasks
    recipe = replace(
        recipe,
        tasks=tasks,
        variants=_variants(tasks, [x.data for x in kwargs]),
        makers=[b"" if isinstance(maker, str) else x.data for maker, x in pairs],
        kwargs=[x.data for x in kwargs],
        wrappers=_pack(packer, [given.wrappers], "wrappers")[0].data,
        registrations=_registrations(packer, ids),
        holds_env=any(x.envs for x in makers),
    )
    recipe = _with_parts(replace(recipe, sources=packer.sources()), packer.parts)
    size = sum(map(len, [*recipe.makers, *recipe.kwargs, recipe.wrappers, *recipe.parts.values()]))
    if size > MAX_RECIPE:
        raise ValueError(
            f"env: expected at most {MAX_RECIPE:,} bytes when pickled but received {size:,}. "
            "Load large data in the env's constructor, or pass start_method='fork'."
        )
    if not packer.has_copied_shared_memory:
        given.contested = _contested(makers, num_envs) | _contested(kwargs, num_envs)
    return recipe


def _with_parts(recipe: Recipe, parts: dict[str, bytes]) -> Recipe:
    pickles = [*recipe.makers, *recipe.kwargs, recipe.wrappers, *recipe.registrations.values()]
    return replace(recipe, parts=parts_for(pickles, parts))


def _contested(packed: list[Packed], num_envs: int) -> dict[int, Any]:
    envs = [env for each in packed for env in each.envs]
    rows = Counter(map(id, envs))
    return {id(env): env for env in envs if rows[id(env)] > 1 or len(packed) < num_envs}


def _from_main(reference: Any) -> Any:
    """What ``"__main__:name"`` means here: the server's ``__main__`` is not the learner's."""
    if isinstance(reference, str) and reference.startswith("__main__:"):
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(reference.partition(":")[2])(sys.modules["__main__"])
    return reference


def _label(maker: Any) -> str:
    if isinstance(maker, functools.partial) and maker.func is gymnasium.make and maker.args:
        maker = getattr(maker.args[0], "id", maker.args[0])  # of an EnvSpec
    if isinstance(maker, str):
        return str(maker)
    maker = getattr(maker, "func", maker)  # of a functools.partial
    return str(getattr(maker, "__qualname__", type(maker).__name__))


def _pack(packer: Packer, values: Sequence[Any], what: str) -> list[Packed]:
    distinct = {id(value): value for value in values}
    try:
        packed = {key: packer.pack(value) for key, value in distinct.items()}
    except WouldBeCopied as error:
        raise TypeError(
            f"{what} cannot be sent to the workers: it holds {error}, which they would not share. "
            "Pass start_method='fork' (context='fork' to VectorEnv) for the envs to inherit it, "
            "or use a multiprocessing.Manager. If a copy will do, give them a copy."
        ) from error
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to the workers: {error}. Create locks, files and "
            "connections inside the env's constructor, or pass start_method='fork'."
        ) from error
    return [packed[id(value)] for value in values]


def _registrations(packer: Packer, ids: set[str]) -> dict[str, bytes]:
    """The learner's Gymnasium registry: a callable, or an env inside an env, may use any of it."""
    found, pickled = {}, functools.cache(by_value)
    for name, spec in list(gymnasium.registry.items()):
        if _is_plain(spec):  # as hundreds are, for which the packer would take ten times as long
            found[name] = pickle.dumps(spec, 5)
            continue
        spec = copy.copy(spec)
        spec.entry_point = _from_main(spec.entry_point)
        spec.vector_entry_point = _from_main(spec.vector_entry_point)
        try:
            if name not in ids and _is_a_librarys_function(spec.entry_point):
                spec.entry_point = _loaded_when_called(spec.entry_point, pickled)
            found[name] = _pack(packer, [spec], f"the registration of {name}")[0].data
        except (TypeError, pickle.PicklingError):
            if name in ids:  # any other matters only if an env asks for it
                raise
    return found


def _is_plain(spec: EnvSpec) -> bool:
    """Whether an entry holds only numbers and strings, and none that names the script."""
    values = {**vars(spec), "kwargs": None, "additional_wrappers": None}.values()
    return (
        (type(spec), type(spec.kwargs), spec.additional_wrappers) == (EnvSpec, dict, ())
        and _PLAIN.issuperset(map(type, (*values, *spec.kwargs, *spec.kwargs.values())))
        and "__main__:" not in f"{spec.entry_point}{spec.vector_entry_point}"
    )


def _is_a_librarys_function(entry_point: object) -> bool:
    """Loading one imports its library, such as dm_control, which most pools have no use for."""
    function = getattr(entry_point, "func", entry_point)
    return isinstance(function, types.FunctionType) and not _LIBRARY_FOLDERS.isdisjoint(
        function.__code__.co_filename.split(os.sep)
    )


def _loaded_when_called(function: Any, pickled: Callable[[Any], bytes]) -> Callable[..., Any]:
    if type(function) is functools.partial:  # many share one function, which is slow to pickle
        inner = _loaded_when_called(function.func, pickled)
        function = functools.partial(inner, *function.args, **function.keywords)
    return functools.partial(_call_pickled, pickled(function))


def _call_pickled(function: bytes, /, *args: Any, **kwargs: Any) -> Any:
    return pickle.loads(function)(*args, **kwargs)

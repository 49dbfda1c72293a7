"""A handle holds one env, and does to it all that the pool does apart from stepping."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import operator
import pickle
import sys
from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from msgspec.structs import replace

from envloom.server.capture import Capturer, layers_of, load_state
from envloom.server.capture.kinds import Kind, has_finalizer, kind_of, package_of
from envloom.server.capture.known import is_known
from envloom.server.capture.new_core import close_core
from envloom.server.instances import capping
from envloom.server.instances.attributes import get_attribute, set_attribute
from envloom.server.instances.padded import Padded
from envloom.shared.errors import Refused, StateError
from envloom.shared.events import Event, EventLog, events_fingerprint
from envloom.shared.faults.episode import NotRecorded, RecordedCall, Seed
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import Call
from envloom.shared.memory.mailbox import dumps
from envloom.shared.own_generators import OwnGenerators
from envloom.shared.spaces.spec import Spec
from envloom.shared.speedups import Stepper
from envloom.shared.state.env_state import EnvState, Reason
from envloom.shared.state.recording import Reset
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")

_STATELESS = (TimeLimit, OrderEnforcing, PassiveEnvChecker, Padded)  # as far as outlives an episode
_TIME_LIMIT_STEP = TimeLimit.step  # before any env's module could replace it
_DATA = (int, float, str, bytes, list, tuple, dict, set, np.ndarray, np.generic)
GENERATOR = "_np_random"  # behind Gymnasium's `np_random`, which would make one if read
_GENERATOR_SEED = "_np_random_seed"
_USUAL_BYTES, _MOST_BYTES = 16 << 20, 128 << 20  # of one attribute in a saved state
_OUTLINED, _OUTLINED_DEPTH = 64, 3  # values of each container, and objects within objects
_Outline = tuple[list[object], object]  # compared by identity, and by value


class EnvHandle:
    """This holds anything shaped like a Gymnasium env, vector envs too."""

    def __init__(self, env: Any, generators: OwnGenerators | None = None) -> None:
        """``generators`` are those that it was built with. By default they are the process's."""
        self.env, self.generators = env, generators or OwnGenerators()
        self._set_by_calls: set[str] = set()  # the core's attributes
        self._capturer: Capturer | None = None
        self._limit = 0
        self._look_at_its_core()

    def _look_at_its_core(self) -> None:
        self.core = getattr(self.env, "unwrapped", self.env)
        self.is_game = self.holds_game(self.core)
        self.layers = [self.env]
        while self.layers[-1] is not self.core and hasattr(self.layers[-1], "env"):
            self.layers.append(self.layers[-1].env)
        *in_game, self._innermost = layers_of(self.core.game) if self.is_game else [self.core]
        self.is_bare = all(type(x) in _STATELESS for x in self.layers[:-1]) and all(
            package_of(type(x)) == "pettingzoo" for x in in_game
        )
        self._needs_options = any(map(_requires_options, self.layers))
        self._bypass_checks()
        self._look_again()
        masks = self._method("action_masks")
        self.action_masks = masks and self._drawing(masks)
        self.state_bytes = self._method("state_bytes")
        self.latest_events: list[Event] = []
        self._restore = self._method("restore")
        self.takes_snapshots = bool(self._method("snapshot") and self._restore)
        self._replace_core: Callable[[Any], None] | None = None  # once it is closed
        self.was_reset = False
        self.call_left_a_trace = False  # on the core

    @classmethod
    def of(cls, env: Any, generators: OwnGenerators | None = None) -> EnvHandle:
        if "pettingzoo" in sys.modules and not isinstance(env, gymnasium.Env):
            from envloom.server.instances.pettingzoo import as_gymnasium

            env = as_gymnasium(env)
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise Refused("expected one env but received a vector env: pass batched=True")
        if not isinstance(env, gymnasium.Env):
            raise Refused(f"expected a Gymnasium or PettingZoo env but received {env!r:.100}")
        return cls(env, generators)

    @staticmethod
    def holds_game(env: object) -> bool:
        """Tells whether this is envloom's adapter around a PettingZoo env."""
        return getattr(type(env), "adapts_pettingzoo", False)

    def _bypass_checks(self) -> None:
        """The pool checks outputs and the order of calls itself, so these two only cost time."""
        for layer in reversed(self.layers):
            if type(layer) in (OrderEnforcing, PassiveEnvChecker) and "step" not in vars(layer):
                layer.step = layer.env.step  # type: ignore[method-assign]
            if type(layer) is PassiveEnvChecker and "reset" not in vars(layer):
                layer.reset = layer.env.reset  # type: ignore[method-assign]

    def _look_again(self) -> None:
        """Notes whether all its layers are known to be exact, and to touch nothing outside."""
        self.is_known = is_known(self.env)
        self._may_draw = not (self.generators.is_alone or self.is_known)

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return self.env.action_space

    def stepper(self) -> Stepper:
        env, step = self.env, self.env.step
        if (capped := capping.checked(step)) is not step:
            return Stepper(self._drawing(capped))
        if (
            type(env) is TimeLimit
            and "step" not in vars(env)
            and TimeLimit.step is _TIME_LIMIT_STEP
        ):
            return Stepper(self._drawing(env.step), self._drawing(env.env.step), vars(env))
        return Stepper(self._drawing(env.step))

    def step(self, action: Any) -> Any:
        return self._drawing(self.env.step)(action)

    def _drawing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns it on the env's own global generators. A known env draws from none."""
        return self.generators.around(function) if self._may_draw else function

    def saved_generators(self) -> bytes:
        return b"" if self.is_known else self.generators.saved()

    def find(self, name: str, default: Any = None) -> Any:
        """Returns the outermost attribute of that name."""
        for layer in self.layers:
            if hasattr(layer, name):
                return getattr(layer, name)
        return default

    def _method(self, name: str) -> Callable[..., Any] | None:
        found = self.find(name)
        return found if callable(found) else None

    def spec(self, *, foreign: bool = False) -> Spec:
        """A ``foreign`` env was not written for envloom, and may mean other things by its names."""
        env = self.env
        limits = [vars(x)["_max_episode_steps"] for x in self.layers if isinstance(x, TimeLimit)]
        try:
            metadata = pickle.loads(dumps(dict(env.metadata)))
        except Exception:
            metadata = {}
        return Spec(
            env.observation_space,
            env.action_space,
            metadata,
            env.render_mode,
            time_limit=min(limits, default=None),
            seats=0 if foreign else int(self.find("num_seats") or 0),
            agents=() if foreign else getattr(self.core, "simultaneous_agents", ()),
            foreign=foreign,
        )

    def was_seeded(self) -> bool:
        """Tells whether somebody chose its generator. A seed that NumPy draws has 128 bits."""
        has_generator = getattr(self.core, GENERATOR, None) is not None
        return has_generator and (getattr(self.core, _GENERATOR_SEED, None) or 0) < 1 << 64

    def ensure_generator(self, seed: int) -> int:
        """Seeds its generator if it has none, so that an anchor can hold it. Returns the seed."""
        if getattr(self.core, GENERATOR, None) is None:
            setattr(self.core, GENERATOR, np.random.default_rng(seed))
            setattr(self.core, _GENERATOR_SEED, seed)
        own = getattr(self.core, _GENERATOR_SEED, None)
        return own if isinstance(own, int) and 0 <= own < 1 << 64 else seed

    def prepare_captures(self, limit: int) -> None:
        """Call it on a new env. An attribute of more than ``limit`` bytes will be left out."""
        if not hasattr(self.env, "__dict__"):  # a native engine, which its shard restores
            return
        try:
            self._capturer, self._limit = Capturer(self.env), limit or _USUAL_BYTES
        except Exception as error:
            _warn_uncaptured(error)

    def give_up_captures(self) -> None:
        self._capturer = None

    def kind(self) -> tuple[tuple[str, ...], str]:
        """Returns the class names of its layers, and its id if it has one."""
        name = getattr(getattr(self.core, "__dict__", {}).get("spec"), "id", "")
        return tuple(type(layer).__name__ for layer in layers_of(self.env)), str(name)

    def whole_state(self, *, core: bool, large: bool) -> EnvState:
        """Captures it for the learner, who with ``large`` waits for it however large it is."""
        if self._capturer is None:
            raise NotRecorded("an earlier attempt to capture it failed, or ended its worker")
        capture = functools.partial(self._capturer.capture, core=core, is_used=self.was_reset)
        state = capture(limit=self._limit)
        if large and any(x.reason in (Reason.TOO_LARGE, Reason.GROWN) for x in state.omissions):
            state = capture(limit=_MOST_BYTES)
        return replace(state, is_known=self.is_known)

    def capture(self, *, core: bool = True) -> EnvState | None:
        """Captures it, or gives up capturing it for good."""
        try:
            return self.whole_state(core=core, large=False) if self._capturer else None
        except Exception as error:
            self._capturer = None
            _warn_uncaptured(error)
            return None

    def contents(self) -> set[object]:
        """Names the kinds of things in its last capture."""
        return self._capturer.contents() if self._capturer else set()

    @property
    def has_a_lasting_world(self) -> bool:
        return bool(self._capturer and self._capturer.lasting_worlds())

    def load(self, state: EnvState, *, core: bool = True) -> None:
        load_state(self.env, state if core else state.only_wrappers())
        if not (self.is_known and state.is_known):
            self._look_again()

    def close_core(self) -> None:
        """Closes a core that has crashed, before its successor is built."""
        self._replace_core = self._replace_core or close_core(self.env)

    def with_core_of(self, fresh: EnvHandle) -> EnvHandle:
        """Puts the other's core under its wrappers, with what calls did to the old one."""
        old = getattr(self._innermost, "__dict__", {})
        settings = {
            name: old[name] for name in self._set_by_calls & old.keys() if _is_data(old[name])
        }
        assert self._replace_core
        try:
            self._replace_core(fresh.env)
        except StateError as error:
            if not self.is_bare:
                logger.warning("a crashed env's wrappers start afresh: %s", one_line(str(error)))
            fresh.prepare_captures(self._limit)
            return fresh
        for layer in self.layers:
            if type(layer) in (OrderEnforcing, PassiveEnvChecker):
                vars(layer).pop("step", None), vars(layer).pop("reset", None)
        self._look_at_its_core()
        getattr(self._innermost, "__dict__", {}).update(settings)
        return self

    def coming_reset(self, seed: Seed, options: bytes | None) -> Reset:
        """Returns what such a reset would depend on now."""
        generator: Any = getattr(self.core, GENERATOR, None) if seed is None else None
        is_numpys = type(generator) is np.random.Generator
        return Reset(
            seed, options, generator.bit_generator.state if is_numpys else deepcopy(generator)
        )

    def reset(self, seed: Seed, options: bytes | None) -> Any:
        if self._may_draw:
            return self.generators.call(self._reset, seed, options)
        return self._reset(seed, options)

    def _reset(self, seed: Seed, options: bytes | None) -> Any:
        self.was_reset, reset = True, capping.checked(self.env.reset)
        if options is not None or self._needs_options:
            return reset(seed=seed, options=options and pickle.loads(options))
        return reset(seed=seed)  # many envs written for Stable-Baselines3 take no more

    def reset_as(self, reset: Reset) -> Any:
        """Makes a recorded reset again."""
        if reset.seed is None:
            self._set_generator(reset.generator)
        if reset.snapshot is not None:
            restore: Any = self._restore if self.takes_snapshots else self.core.restore_state
            restore(reset.snapshot)
        return self.reset(reset.seed, reset.options)

    def _set_generator(self, saved: Any) -> None:
        if isinstance(saved, dict):
            current: Any = getattr(self.core, GENERATOR, None)
            kind = getattr(np.random, saved["bit_generator"])
            if not isinstance(getattr(current, "bit_generator", None), kind):
                current = np.random.Generator(kind())
                setattr(self.core, GENERATOR, current)
            current.bit_generator.state = saved  # in place, for those who hold on to it
        elif saved is not None:
            setattr(self.core, GENERATOR, saved)

    def event_log(self) -> EventLog | None:
        log = self.find("events")
        return log if isinstance(log, EventLog) else None

    def drain_events(self) -> tuple[list[Event], int]:
        """Returns the events since the last drain, and how many more the log had no room for."""
        log = self.event_log()
        if log is None:
            return [], 0
        drained = log.export(), log.dropped
        log.clear()
        return drained

    def forget_events(self) -> None:
        """Drops those of a call that faulted, which belong to no row."""
        self.drain_events()
        self.latest_events = []

    def acts(self, call: Call) -> bool:
        """Tells whether it may change the env. Gymnasium reads an attribute by calling it."""
        return call.recorded and (call.kind != "call" or callable(self.find(call.name, callable)))

    def invoke(self, call: Call) -> Any:
        if not self.acts(call) or call.name == "render":
            self.call_left_a_trace = False
            return self.generators.call(capping.checked(self._invoke), call)
        before = _outline(self._innermost)
        result = self.generators.call(capping.checked(self._invoke), call)
        self._look_again()
        changed = {
            name
            for name, outline in _outline(self._innermost).items()
            if name not in before or _has_changed(before[name], outline)
        }
        self._set_by_calls |= changed
        self.call_left_a_trace = bool(changed)
        return result

    def repeat(self, calls: Iterable[RecordedCall]) -> None:
        """Makes the learner's calls again. It warns of a setting that the env now refuses."""
        for recorded in calls:
            try:
                self.invoke(recorded.call)
            except Exception as error:
                if recorded.persistent:
                    why = recorded.name, one_line(repr(error))
                    logger.warning("a rebuilt env refused the earlier setting %r: %s", *why)

    def _invoke(self, call: Call) -> Any:
        if call.kind == "fingerprint":
            return self._fingerprint(call.name)
        if call.kind == "get":
            return get_attribute(self.env, call.name)
        payload = pickle.loads(call.payload)
        if call.kind == "query":
            return payload[0](self.env, *payload[1])
        if call.kind == "call":
            found = get_attribute(self.env, call.name)
            return found(*payload[0], **payload[1]) if callable(found) else found
        return set_attribute(self.env, call.name, payload, outermost=call.kind == "set_outer")

    def close(self) -> None:
        with contextlib.suppress(BaseException):  # the other envs must still be closed
            self.env.close()

    def _fingerprint(self, of: str) -> int | None:
        if of == "state":
            return hash_bytes(bytes(self.state_bytes())) if self.state_bytes else None
        log = self.event_log()
        return events_fingerprint(self.latest_events + (log.export() if log else []))


def _requires_options(layer: Any) -> bool:
    """Gymnasium's vector envs pass ``options=None``, so an env can do without a default."""
    try:
        if "options" in (getattr(layer.reset, "__kwdefaults__", None) or ()):  # which is quicker
            return False
        options = inspect.signature(layer.reset).parameters["options"]
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return options.default is options.empty and options.kind is not options.VAR_KEYWORD


def _outline(holder: object, depth: int = _OUTLINED_DEPTH) -> dict[str, _Outline]:
    """Notes enough of each attribute to see that it was replaced, or changed in place."""
    found: dict[str, _Outline] = {}
    for name, x in getattr(holder, "__dict__", {}).items():
        if type(x) in (list, dict, set):
            found[name] = [x, *islice(x.values() if type(x) is dict else x, _OUTLINED)], len(x)
        elif depth and kind_of(x) is Kind.OBJECT:
            parts = _outline(x, depth - 1).values()
            found[name] = [x, *(y for held, _ in parts for y in held)], [size for _, size in parts]
        else:
            found[name] = [x], type(x) is np.ndarray and x.size <= _OUTLINED and x.tobytes()
    return found


def _is_data(value: object, depth: int = _OUTLINED_DEPTH) -> bool:
    if depth and kind_of(value) is Kind.OBJECT and not has_finalizer(type(value)):
        return all(_is_data(x, depth - 1) for x in vars(value).values())
    return value is None or isinstance(value, _DATA)


def _has_changed(old: _Outline, new: _Outline) -> bool:
    return old[1] != new[1] or any(map(operator.is_not, old[0], new[0]))


def _warn_uncaptured(error: Exception) -> None:
    logger.warning("an env's state cannot be captured: %s", one_line(repr(error)))

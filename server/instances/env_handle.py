"""One env, and the things that the pool does to it apart from stepping."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from envloom.server.slots.generators import RAW, raw_state
from envloom.shared.errors import Refused
from envloom.shared.events import Event, EventLog, events_fingerprint
from envloom.shared.faults.episode import Anchor
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import Call
from envloom.shared.memory.mailbox import dumps
from envloom.shared.spaces.spec import Spec

Seed = int | list[int | None] | np.ndarray | None
_GENERATOR = "_np_random"  # behind Gymnasium's `np_random`, which would make one if read


class EnvHandle:
    """Works on anything shaped like a Gymnasium env, vector envs too."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.is_game = self.holds_game(env)
        self.core = getattr(env, "unwrapped", env)
        self.layers = [env]
        while self.layers[-1] is not self.core and hasattr(self.layers[-1], "env"):
            self.layers.append(self.layers[-1].env)
        self._bypass_checks()
        self.action_masks = self._method("action_masks")
        self.state_bytes = self._method("state_bytes")
        self.latest_events: list[Event] = []
        self._snapshot = self._method("snapshot")
        self._restore = self._method("restore")
        self._is_atari = hasattr(self.core, "ale") and hasattr(self.core, "clone_state")
        self.takes_snapshots = bool(self._snapshot and self._restore)
        self._only_generator = not (self.takes_snapshots or self._is_atari)
        self._generator: Any = None  # held, since `_raw_state` points into it
        self._raw_state: memoryview | None = None

    @classmethod
    def of(cls, env: Any) -> EnvHandle:
        if "pettingzoo" in sys.modules and not isinstance(env, gymnasium.Env):
            from envloom.server.instances.pettingzoo import as_gymnasium

            env = as_gymnasium(env)
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise Refused("expected one env but received a vector env: pass batched=True")
        if not isinstance(env, gymnasium.Env):
            raise Refused(f"expected a Gymnasium or PettingZoo env but received {env!r:.100}")
        return cls(env)

    @staticmethod
    def holds_game(env: object) -> bool:
        """Whether this is envloom's adapter around a PettingZoo env."""
        return getattr(type(env), "adapts_pettingzoo", False)

    def _bypass_checks(self) -> None:
        """The pool checks outputs and the order of calls itself, so these two only cost time."""
        for layer in reversed(self.layers):
            if type(layer) in (OrderEnforcing, PassiveEnvChecker) and "step" not in vars(layer):
                layer.step = layer.env.step  # type: ignore[method-assign]
            if type(layer) is PassiveEnvChecker and "reset" not in vars(layer):
                layer.reset = layer.env.reset  # type: ignore[method-assign]

    def find(self, name: str, default: Any = None) -> Any:
        """The outermost attribute of that name."""
        for layer in self.layers:
            if hasattr(layer, name):
                return getattr(layer, name)
        return default

    def _method(self, name: str) -> Callable[..., Any] | None:
        found = self.find(name)
        return found if callable(found) else None

    def spec(self) -> Spec:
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
            seats=int(self.find("num_seats") or 0),
            agents=getattr(env, "simultaneous_agents", ()),
        )

    def anchor(self, seed: Seed, options: bytes | None) -> bytes:
        """All that the reset about to be made depends on. ``full_anchor`` makes it a pickle."""
        if seed is None and options is None and self._only_generator:
            generator = getattr(self.core, _GENERATOR, None)
            if generator is not self._generator:
                self._generator, self._raw_state = generator, raw_state(generator)
            if self._raw_state is not None:
                return RAW + self._raw_state
        snapshot = generator = None
        if seed is None:
            generator = getattr(self.core, _GENERATOR, None)
            if type(generator) is np.random.Generator:
                generator = generator.bit_generator.state
        if self._snapshot and self._restore:
            snapshot = self._snapshot()
        elif self._is_atari and seed is None:  # sticky actions draw from the emulator's own RNG
            snapshot = self.core.clone_state(include_rng=True)
        return Anchor(seed, options, generator, snapshot).pack()

    def reset(self, seed: Seed, options: bytes | None) -> Any:
        if options is None:  # many envs written for Stable-Baselines3 do not take any
            return self.env.reset(seed=seed)
        return self.env.reset(seed=seed, options=pickle.loads(options))

    def reset_from(self, anchor: bytes, episode_seed: int) -> Any:
        """Make the reset that ``anchor`` was taken before, on a new env."""
        seed, options, generator, snapshot = Anchor.unpack(anchor)
        if seed is None:
            # The original had a seeded reset behind it, which may have drawn a level or an RNG.
            self.reset(episode_seed, options)
            self._set_generator(generator)
        if snapshot is not None:
            restore: Any = self._restore if self.takes_snapshots else self.core.restore_state
            restore(snapshot)
        self.drain_events()
        return self.reset(seed, options)

    def _set_generator(self, saved: Any) -> None:
        if isinstance(saved, dict):
            current: Any = getattr(self.core, _GENERATOR, None)
            kind = getattr(np.random, saved["bit_generator"])
            if not isinstance(getattr(current, "bit_generator", None), kind):
                current = np.random.Generator(kind())
                setattr(self.core, _GENERATOR, current)
            current.bit_generator.state = saved  # in place, for those who hold on to it
        elif saved is not None:
            setattr(self.core, _GENERATOR, saved)

    def event_log(self) -> EventLog | None:
        log = self.find("events")
        return log if isinstance(log, EventLog) else None

    def drain_events(self) -> tuple[list[Event], int]:
        """The events since the last drain, and how many more the log had no room for."""
        log = self.event_log()
        if log is None:
            return [], 0
        drained = log.export(), log.dropped
        log.clear()
        return drained

    def forget_events(self) -> None:
        """Those of a call that faulted belong to no row."""
        self.drain_events()
        self.latest_events = []

    def invoke(self, call: Call) -> Any:
        if call.kind == "fingerprint":
            return self._fingerprint(call.name)
        if call.kind == "get":
            return self._get(call.name)
        payload = pickle.loads(call.payload)
        if call.kind == "query":
            return payload[0](self.env, *payload[1])
        if call.kind == "call":
            found = self._get(call.name)
            return found(*payload[0], **payload[1]) if callable(found) else found
        if call.kind == "set" and hasattr(self.env, "set_wrapper_attr"):
            self.env.set_wrapper_attr(call.name, payload)
        else:
            holders = [x for x in self.layers if call.kind == "set" and hasattr(x, call.name)]
            setattr((holders or self.layers)[0], call.name, payload)
        return None

    def _get(self, name: str) -> Any:
        if hasattr(self.env, "get_wrapper_attr"):
            return self.env.get_wrapper_attr(name)
        return getattr(next((x for x in self.layers if hasattr(x, name)), self.core), name)

    def _fingerprint(self, of: str) -> int | None:
        if of == "state":
            return hash_bytes(bytes(self.state_bytes())) if self.state_bytes else None
        log = self.event_log()
        return events_fingerprint(self.latest_events + (log.export() if log else []))

    def close(self) -> None:
        with contextlib.suppress(BaseException):  # the other envs must still be closed
            self.env.close()

"""Writing a report as a pytest file that needs the env and not envloom."""

import contextlib
import functools
import inspect
import keyword
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envloom.diagnosis.replay.anchors import Loading, recordings_in, without_state
from envloom.diagnosis.replay.debugger import built_here
from envloom.diagnosis.replay.literals import Literals
from envloom.diagnosis.replay.player import episode_of, options_of
from envloom.diagnosis.replay.state_source import MODULES, state_parts
from envloom.server.capture.survey import Survey
from envloom.server.instances.attributes import get_attribute
from envloom.server.instances.builder import Builder
from envloom.server.instances.conversions import Conversion
from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.padded import Padded
from envloom.server.instances.player import needs_a_first_reset
from envloom.server.worker.reward_space import RewardSpaces
from envloom.shared.errors import Refused
from envloom.shared.faults.episode import Opening, RecordedCall, Step, steps_and_calls
from envloom.shared.faults.reports import Report
from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.options import Options
from envloom.shared.spaces.leaves import entry_of
from envloom.shared.spaces.padding import LackedAction
from envloom.shared.state.env_state import EnvState
from envloom.shared.state.recording import Recording, Reset

_HEADER = '"""Written by `envloom replay --emit-test`. It fails until the bug is fixed."""\n'

_FROZEN = (
    "Part of the env was a lambda, or was defined in a script or a notebook. The test holds a "
    "pickled copy of that code, which a fix will not reach: import it in make_env() instead."
)

_PASSES = "The test passes as it stands: the bug is fixed, or does not show outside a pool."
_CALL_MARK = "<the next call of the trial>"
Run = subprocess.CompletedProcess[str]

_LAYERS = """
def holder(env, name):
    \"\"\"The wrapper, or the env itself, that has this attribute.\"\"\"
    while name not in vars(env) and (inner := vars(env).get("env") or vars(env).get("aec_env")):
        env = inner
    return env
"""

_PADDED = """
class Wrapper:
    def __init__(self, env):
        self.env = env


class Padded(Wrapper):
    \"\"\"A stand-in for the pool's outermost layer, which the captured state counts.\"\"\"
"""

_CHECKS = """
def check_obs(space, obs):
    if isinstance(space, gymnasium.spaces.Dict):
        for key, part in space.spaces.items():
            check_obs(part, obs[key])
    elif isinstance(space, gymnasium.spaces.Tuple):
        for index, part in enumerate(space.spaces):
            check_obs(part, obs[index])
    elif space.shape is not None:
        obs = numpy.asarray(obs)
        assert obs.shape == space.shape, f"expected shape {space.shape} but received {obs.shape}"
        stored = obs.astype(space.dtype)
        if stored.dtype.kind == "f":
            assert ALLOW_NAN or not numpy.isnan(obs).any(), "the observation holds NaN"
            assert (numpy.isinf(stored) == numpy.isinf(obs)).all(), f"it overflows {space.dtype}"
        else:
            assert (stored == obs).all(), f"{space.dtype} cannot hold {obs}"


def check_reward(reward, shape=None):
    if shape is not None:
        assert numpy.shape(reward) == shape, f"expected rewards of {shape} but received {reward}"
        parts = numpy.ravel(reward)
    else:
        parts = [reward.item() if isinstance(reward, numpy.ndarray) else reward]
    for part in parts:
        assert abs(float(part)) <= 3.4028234e38, f"expected a finite reward but received {reward}"
"""

_IN_A_CHILD = """
def test_{name}():
    # In a process of its own, so that a crash or a hang does not take pytest with it.
    command = [sys.executable, "-X", "faulthandler", __file__]
    variables = {{**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}}
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
    assert run.returncode == 0 and "played to the end" in run.stdout, run.stderr
"""

_IN_PLACE = """
def test_{name}():
    play()
"""

_MAIN = """
if __name__ == "__main__":
    play()
    print("played to the end")
"""


class _Dialect(NamedTuple):
    """How to play one kind of env. Lines that begin with ``check_`` are for bad outputs only."""

    reset: str
    step: str


_GYMNASIUM = _Dialect(
    reset="obs, info = env.reset({})\ncheck_obs(env.observation_space, obs)",
    step="""obs, reward, terminated, truncated, info = env.step(action)
check_obs(env.observation_space, obs)
check_reward(reward)
if terminated or truncated:
    break""",
)
_OBSERVE = """obs = env.observe(env.agent_selection)
check_obs(env.observation_space(env.agent_selection), obs)"""
_TURN_BASED = _Dialect(
    reset="env.reset({})\n" + _OBSERVE,
    step=f"""env.step(action)
check_reward(sum(env.rewards.values()))
while any(playing := [not (env.terminations[x] or env.truncations[x]) for x in env.agents]):
    if playing[env.agents.index(env.agent_selection)]:
        break
    env.step(None)
{_OBSERVE}
if not any(playing):
    break""",
)
_PADDED_TURNS = _TURN_BASED._replace(
    step=_TURN_BASED.step.replace("(action)", "(action[env.agent_selection])")
)
_EACH_OBS = "check_obs(gymnasium.spaces.Dict({{x: env.observation_space(x) for x in obs}}), obs)"
_PARALLEL = _Dialect(
    reset="obs, infos = env.reset({})\n" + _EACH_OBS,
    step=f"""obs, rewards, _, _, infos = env.step({{x: action[x] for x in env.agents}})
{_EACH_OBS.format()}
check_reward(sum(rewards.values()))
if not env.agents:
    break""",
)


def emit_test(
    report: Report, *, timeout: float | None = None, loading: Loading = Loading.CHANGED
) -> tuple[str, str | None]:
    """The test's source, and a warning about it if there is one.

    It holds the report's state only if it does not fail in the same way without.
    """
    panic, episode, warnings = report.panic, episode_of(report), []
    if panic.code == Status.ACTION_ERROR:
        raise Refused("--emit-test: the illegal action never reached the env, so it has no bug")
    with built_here(report, "--emit-test") as (builder, handle):
        write = functools.partial(_Writer, report, options_of(report, timeout), builder, handle)
        (whole,) = recordings_in(episode.anchor, loading)
        anchor = without_state(whole)
        if whole.state or panic.code == Status.BAD_OUTPUT:
            run = _try(write(anchor, is_trial=True))
            if whole.state and not _fails_alike(run, report):
                anchor = whole
                run = _try(write(anchor, is_trial=True))
            # A mask, a column or an info may be at fault too, by rules that only the pool has.
            if _passes(run) and panic.code == Status.BAD_OUTPUT:
                raise Refused(
                    "--emit-test: a test checks observations and rewards, and this output is "
                    f"wrong in another way: {panic.message}"
                )
            warnings += [_PASSES] * _passes(run)
        writer = write(anchor, is_trial=False)
        source = writer.source()
    source += _last_line(source.encode())
    return source, " ".join(warnings + [_FROZEN] * writer.text.has_frozen_code) or None


def is_unedited(contents: bytes) -> bool:
    """Whether a file is just as ``emit_test`` wrote it, so that nothing in it is the user's."""
    source = contents[: -len(_last_line(b""))]
    return contents == source + _last_line(source).encode()


def _last_line(source: bytes) -> str:
    return f"# Once this file is edited, --emit-test leaves it alone. {hash_bytes(source):016x}\n"


def _try(writer: "_Writer") -> Run:
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.py")
        path.write_text(writer.source(), encoding="utf-8")
        command = [sys.executable, str(path)]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=variables
        )


def _passes(run: Run) -> bool:
    return run.returncode == 0 and "played to the end" in run.stdout


def _fails_alike(run: Run, report: Report) -> bool:
    """In the same call, and with the same exception, signal or hang."""
    panic = report.panic
    if _passes(run) or run.stderr.count(_CALL_MARK) != episode_of(report).steps + 1:
        return False
    last = run.stderr.rpartition(_CALL_MARK)[2]
    if panic.code == Status.TIMEOUT:
        return "Timeout (" in last
    if panic.code in DEATHS:
        exited = run.returncode >= 0 and "Traceback (" not in last and "Timeout (" not in last
        return run.returncode == -panic.signal if panic.signal else exited
    return (", in check_" if panic.code == Status.BAD_OUTPUT else panic.message[:200]) in last


class _Writer:
    def __init__(
        self,
        report: Report,
        options: Options,
        builder: Builder,
        handle: EnvHandle,
        anchor: Recording,
        *,
        is_trial: bool,
    ) -> None:
        """A trial marks the reset and each step on stderr, and cannot hang in them."""
        self._report, self._options = report, options
        self._anchor, self._is_trial = anchor, is_trial
        self._builder, self._handle = builder, handle
        self._code, index = report.panic.code, report.panic.episode_index
        self._script = list(episode_of(report).script(handle.env.action_space, index))
        self._is_game, self._agents = handle.is_game, handle.spec().agents
        game = _PARALLEL if self._agents else _TURN_BASED
        self._dialect = game if self._is_game else _GYMNASIUM
        self._paddings = handle.env.paddings() if isinstance(handle.env, Padded) else []
        if self._paddings and self._dialect is _TURN_BASED:
            self._dialect = _PADDED_TURNS
        if rewards := RewardSpaces(np.zeros(1, np.int64).data).of(handle, batched=False):
            step = self._dialect.step.replace("(reward)", f"(reward, {rewards.shape})")
            self._dialect = self._dialect._replace(step=step)
        self._needs_holder = False
        self._classes: list[str] = []  # copies of envloom's own
        self.text = Literals()

    def source(self) -> str:
        panic = self._report.panic
        fatal = self._code in DEATHS
        parts = [self._actions(), _function("make_env", self._making())]
        parts.append(_function("play", self._playing()))
        parts[1:1] = self._classes
        if self._needs_holder:
            parts.insert(1, _LAYERS)
        if self._paddings and self._anchor.state is not None:
            parts.insert(1, _PADDED)
        if self._code == Status.BAD_OUTPUT:
            self.text.modules |= {"gymnasium", "numpy"}
            parts[0] += f"\nALLOW_NAN = {self._options.allow_nan}"
            parts.insert(1, _CHECKS)
        if fatal:
            self.text.modules |= {"os", "subprocess", "sys"}
        name = f"fault_{panic.fingerprint:016x}"
        parts += [(_IN_A_CHILD if fatal else _IN_PLACE).format(name=name)]
        parts += [*self._state(), _MAIN]
        remarks = [str(panic), *([_FROZEN] if self.text.has_frozen_code else [])]
        comment = "".join(f"# {line}\n" for text in remarks for line in textwrap.wrap(text, 98))
        body = "\n\n\n".join(part.strip("\n") for part in parts)
        return f"{_HEADER}\n{comment}\n{self._imports()}\n\n{body}\n"

    def _imports(self) -> str:
        folders = _own_folders(self._report.recipe.path)
        modules = self.text.modules | ({"sys"} if folders else set())
        standard = modules & sys.stdlib_module_names
        blocks = [
            "\n".join(f"import {module}" for module in sorted(group))
            for group in (standard, modules - standard)
        ]
        if folders:
            comment = "# Where the env's modules were in the run; not needed once it is installed."
            blocks.insert(1, f"{comment}\nsys.path += {folders!r}")
        return "\n\n".join(filter(None, blocks))

    def _as_the_env_takes(self, actions: Iterable[Any]) -> list[Any]:
        if self._agents or (self._is_game and self._paddings):
            return list(map(self._by_agent, actions))
        return [self._paddings[0].action(x) if self._paddings else x for x in actions]

    def _by_agent(self, action: Any) -> dict[Any, Any]:
        """Only the run tells who acts, but it is no agent that lacks the action."""
        actions = {}
        for k, agent in enumerate(self._handle.core.game.possible_agents):
            own = entry_of(action, k) if self._agents else action
            with contextlib.suppress(LackedAction):
                actions[agent] = self._paddings[k].action(own) if self._paddings else own
        return actions

    def _state(self) -> list[str]:
        if self._anchor.state is None:
            return []
        env, state, lead_in = self._handle.env, self._anchor.state, []
        for x in self._anchor.stretches[:-1]:
            steps = steps_and_calls(env.action_space, x.steps, x.actions, ())
            actions = self._as_the_env_takes(y.action for y in steps if isinstance(y, Step))
            lead_in.append((_reset_arguments(x.reset or Reset(None)), actions))
        self.text.modules |= MODULES
        holders = list(survey.holders) if (survey := Survey.of(env)) else []
        recorded = state.layers, state.data, holders, self._anchor.generators, lead_in
        return state_parts(recorded, type(self._handle.core).__name__ if self._is_game else None)

    def _actions(self) -> str:
        actions = self._as_the_env_takes(x.action for x in self._script if isinstance(x, Step))
        return "\n".join(["ACTIONS = [", *(f"    {self.text(x)}," for x in actions), "]"])

    def _making(self) -> list[str]:
        builder, text = self._builder, self.text
        kwargs, maker = builder.kwargs(0), builder.maker(0)
        if not isinstance(maker, EnvSpec):
            made = text.call(maker, (), kwargs)
        else:
            text.modules.add("gymnasium")
            module, _, _ = builder.name.rpartition(":")
            text.modules |= {module} & sys.modules.keys()  # it may register inner envs too
            if self._anchor.state is None:  # a state has a layer for the checker
                kwargs = {**kwargs, "disable_env_checker": True}  # as in a pool
            made = f"gymnasium.make({text.arguments([maker], kwargs)})"
        return [f"env = {made}", *map(self._wrapping, builder.applied), "return env"]

    def _wrapping(self, wrapper: Any) -> str:
        if not isinstance(wrapper, Conversion):
            return f"env = {self.text(wrapper)}(env)"
        kind = wrapper.kind
        if kind.__module__.startswith("envloom."):
            if isinstance(kind, type):  # the wrapper of a dm_env
                self.text.modules |= {"gymnasium", "shimmy.utils.dm_env"}
            self._classes.append(f"from typing import Any\n\n\n{inspect.getsource(kind)}")
            return f"env = {kind.__name__}(env)"
        arguments = filter(None, ["env=env", self.text.arguments((), wrapper.keywords)])
        return f"env = {self.text(kind)}({', '.join(arguments)})"

    def _playing(self) -> list[str]:
        lines, calls = ["env = make_env()"], []
        if self._anchor.state is not None:
            lines += [
                "names, state, holders, generators, earlier_episodes = recorded()",
                "stack = Padded(layered(env))" if self._paddings else "stack = layered(env)",
                "notes = {}, note_defaults(stack, holders), {}",
            ]
        loop = self._before_a_call(self._options.step_timeout)
        header = "for action in ACTIONS:"
        for item in self._script:
            if isinstance(item, RecordedCall):
                calls.append(self._call(item))
                continue
            if isinstance(item, Opening):
                lines += [*calls, *self._resetting()]
            elif calls:
                header = "for step, action in enumerate(ACTIONS):"
                loop += [f"if step == {item.number}:", *(f"    {call}" for call in calls)]
            calls = []
        lines.append(header)
        lines += [f"    {line}" for line in loop + self._dialect.step.splitlines()]
        lines.append("env.close()")
        checks = self._code == Status.BAD_OUTPUT
        return [line for line in lines if checks or not line.lstrip().startswith("check_")]

    def _before_a_call(self, seconds: float | None) -> list[str]:
        if not self._is_trial:
            return self._deadline(seconds)
        self.text.modules.add("os")
        return [f"os.write(2, b{_CALL_MARK!r})", *self._deadline(seconds)]

    def _deadline(self, seconds: float | None) -> list[str]:
        if not (self._code == Status.TIMEOUT or self._is_trial) or seconds is None:
            return []
        self.text.modules.add("faulthandler")
        return [f"faulthandler.dump_traceback_later({seconds:g}, exit=True)"]

    def _resetting(self) -> list[str]:
        """Returns the source of what ``player.moves`` does up to the last stretch's steps."""
        anchor, text, lines = self._anchor, self.text, []
        first, reset = anchor.stretches[0].reset or Reset(None), anchor.stretches[-1].reset
        if needs_a_first_reset(self._handle, anchor):
            first = Reset(self._report.panic.episode_seed, first.options)
            lines += self._deadline(self._options.reset_timeout)
            lines.append(f"env.reset({text.arguments((), _reset_arguments(first))})")
        if anchor.state is not None:
            lines += self._leading_in(anchor.state, len(anchor.stretches) > 1)
        if reset is None:
            return lines + self._before_a_call(self._options.reset_timeout)
        if reset.seed is None:
            lines += self._generator(reset.generator)
        if reset.snapshot is not None and self._handle.takes_snapshots:
            lines.append(f"{self._attribute('restore')}({text(reset.snapshot)})")
        elif reset.snapshot is not None:
            lines.append(f"env.unwrapped.restore_state({text(reset.snapshot)})")
        lines += self._before_a_call(self._options.reset_timeout)
        arguments = text.arguments((), _reset_arguments(reset))
        return lines + self._dialect.reset.format(arguments).splitlines()

    def _leading_in(self, state: EnvState, has_episodes: bool) -> list[str]:
        lines = [f"plan(stack, names, state, {state.has_core}, {state.changes_only}, notes)()"]
        lines += ["put_back(generators)"] * bool(self._anchor.generators)
        if has_episodes:
            reset = self._dialect.reset.format("**arguments").splitlines()
            step = self._deadline(self._options.step_timeout) + self._dialect.step.splitlines()
            body = [*self._deadline(self._options.reset_timeout), *reset, "for action in actions:"]
            body += [f"    {line}" for line in step]
            lines.append("for arguments, actions in earlier_episodes:")
            lines += [f"    {line}" for line in body if not line.lstrip().startswith("check_")]
        return lines

    def _generator(self, saved: Any) -> list[str]:
        found = getattr(type(self._handle.core), "np_random", None)
        # An env that overrides the property, as shimmy's do, keeps another generator behind it.
        own = "np_random" if found is gymnasium.Env.np_random else "_np_random"
        generator = f"env.unwrapped.{own}"
        if not isinstance(saved, dict):
            return [] if saved is None else [f"{generator} = {self.text(saved)}"]
        lines = [f"{generator}.bit_generator.state = {self.text(saved)}"]
        if saved["bit_generator"] != "PCG64":
            self.text.modules.add("numpy")
            new = f"numpy.random.Generator(numpy.random.{saved['bit_generator']}())"
            lines.insert(0, f"{generator} = {new}")
        return lines

    def _attribute(self, name: str) -> str:
        return f"getattr(env, {name!r})" if self._is_game else f"env.get_wrapper_attr({name!r})"

    def _call(self, call: RecordedCall) -> str:
        value = pickle.loads(call.payload)
        nested = self._nested(call.name)
        if nested and call.kind != "call":
            return f"{nested} = {self.text(value)}"
        if call.kind == "call":
            found = nested or self._attribute(call.name)
            is_data = not callable(self._handle.find(call.name, callable))
            return found if is_data else f"{found}({self.text.arguments(*value)})"
        if call.kind == "set" and not self._is_game:
            return f"env.set_wrapper_attr({call.name!r}, {self.text(value)})"
        self._needs_holder |= call.kind == "set"
        target = f"holder(env, {call.name!r})" if call.kind == "set" else "env"
        return f"setattr({target}, {call.name!r}, {self.text(value)})"

    def _nested(self, name: str) -> str | None:
        """The expression for a dotted name, if it leads anywhere."""
        first, *rest = name.split(".")
        source, path = self._attribute(first), first
        for part in rest:
            try:
                holder = get_attribute(self._handle.env, path)
            except AttributeError:
                return None
            if isinstance(holder, Mapping) and (part in holder or not hasattr(holder, part)):
                source += f"[{part!r}]"
            elif part.isidentifier() and not keyword.iskeyword(part):
                source += f".{part}"
            else:
                return None
            path += f".{part}"
        return source if rest else None


def _reset_arguments(reset: Reset) -> dict[str, Any]:
    seed, options = reset[:2]
    return {"seed": seed} if options is None else {"seed": seed, "options": pickle.loads(options)}


def _function(name: str, lines: list[str]) -> str:
    return "\n    ".join([f"def {name}():", *lines])


def _own_folders(path: list[str]) -> list[str]:
    """The folders of ``path`` that are no part of Python, and that gave a module now loaded."""
    homes = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name != "__main__" and name.partition(".")[0] != "envloom":
            depth = name.count(".") + 1 + (os.path.basename(file) == "__init__.py")
            homes.add(file.rsplit(os.sep, depth)[0])
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return [x for x in dict.fromkeys(path) if x in homes and not x.startswith(installed)]

"""Panic reports: versioned JSON files, in the format that docs/faults.md gives.

Reading one never unpickles. It checks every field, so that a damaged file is refused by name.
"""

from __future__ import annotations

import base64
import dataclasses
import errno
import json
import os
import platform
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from envloom.shared.errors import Refused
from envloom.shared.faults.episode import Episode, RecordedCall
from envloom.shared.faults.panic import Panic, panic_from_plain, panic_to_plain
from envloom.shared.memory.control import Stage
from envloom.shared.protocol.recipe import Recipe
from envloom.shared.text import one_line

FORMAT = "envloom-panic-report"
VERSION = 1
MAX_REPORT = 1 << 30

_NONE = type(None)
_PANIC_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("env_id", "episode_index", "episode_seed", "decision_id"), (int,)),
    **dict.fromkeys(("code", "fingerprint"), (int,)),
    **dict.fromkeys(("signature", "message", "traceback", "stage"), (str,)),
    "signal": (int, _NONE),
    "time": (float, int),
}
_NOTE_TYPES = (int, int, str, str, dict, bool)
_LAST_TIME = 253_402_000_000  # the year 9999


def current_versions() -> dict[str, str]:
    """Of what most often keeps a report from replaying elsewhere."""
    return {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "gymnasium": gymnasium.__version__,
    }


@dataclass(frozen=True)
class Report:
    """A panic, with all that it takes to make its fault happen again."""

    panic: Panic
    options: dict[str, Any]
    recipe: Recipe  # for this one env, or for a batched shard
    episode: Episode | None
    cannot_replay: str | None  # why there is no episode
    versions: dict[str, str] = field(default_factory=current_versions)


def write_report(report: Report, path: Path) -> None:
    """Write the whole file or none of it, readable by its owner alone. Raises OSError."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "panic": {**panic_to_plain(report.panic), "report_path": None},
        "cannot_replay": report.cannot_replay,
        "versions": report.versions,
        "options": report.options,
        "recipe": report.recipe.plain(),
        "episode": report.episode
        and {key.replace("calls", "notes"): x for key, x in vars(report.episode).items()},
    }
    text = json.dumps(document, default=_encode, indent=1) + "\n"
    if len(text) > MAX_REPORT:
        raise OSError(errno.EFBIG, f"a report may have at most {MAX_REPORT:,} bytes")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".part")
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(text)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def read_report(path: str | os.PathLike[str]) -> Report:
    """Raises ``Refused``, with the file's name and what is wrong with it."""
    path = Path(path)
    document = _load(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Refused(f"{path} is not an envloom panic report")
    version = document.get("version")
    if type(version) is not int or version != VERSION:
        newer = " A newer envloom may read it." if type(version) is int and version > 1 else ""
        raise Refused(
            f"{path}: expected report version {VERSION} but received {version!r:.20}.{newer}"
        )
    try:
        return _report(_Part(document, ""), path)
    except ValueError as error:
        raise Refused(f"{path} is a damaged panic report: {one_line(str(error), 400)}") from None


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = b""
            while len(data) <= MAX_REPORT and (more := file.read(max(len(data), 1 << 20))):
                data += more
        if len(data) > MAX_REPORT:
            raise ValueError(f"it is larger than {MAX_REPORT:,} bytes")
        return json.loads(data)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is cut off, or is not an envloom panic report: {error}") from None


class _Part:
    """A value in the document that knows its own place, for the error."""

    def __init__(self, value: Any, place: str) -> None:
        self._value, self._place = value, place

    def __getitem__(self, key: str) -> _Part:
        place = f"{self._place}.{key}".lstrip(".")
        if key not in self.of(dict):
            raise ValueError(f"{place} is missing")
        return _Part(self._value[key], place)

    def wrong(self, expected: str, received: Any) -> ValueError:
        return ValueError(f"{self._place}: expected {expected} but received {received!r:.60}")

    def of(self, *kinds: type) -> Any:
        if type(self._value) not in kinds:
            names = ("null" if kind is _NONE else kind.__name__ for kind in kinds)
            raise self.wrong(" or ".join(names), self._value)
        return self._value

    def entries(self) -> list[_Part]:
        return [_Part(each, f"{self._place}[{k}]") for k, each in enumerate(self.of(list))]

    def binary(self) -> bytes:
        text = self["$bytes"].of(str)
        try:
            return base64.b64decode(text, validate=True)
        except ValueError:
            raise self.wrong("base64", text) from None

    def array(self) -> np.ndarray:
        data, name = self["$array"].binary(), self["dtype"].of(str)
        shape = [each.of(int) for each in self["shape"].entries()]
        try:
            array = np.frombuffer(data, name).reshape(shape)
        except (TypeError, ValueError, SyntaxError):
            array = None
        if array is None or array.dtype.kind not in "biuf" or list(array.shape) != shape:
            raise self.wrong("numbers that fill its shape", (name, shape, f"{len(data)} bytes"))
        return array


def _report(document: _Part, path: Path) -> Report:
    has_episode = document["episode"].of(dict, _NONE) is not None
    versions = document["versions"]
    return Report(
        _panic(document["panic"], path),
        document["options"].of(dict),
        _recipe(document["recipe"]),
        _episode(document["episode"]) if has_episode else None,
        document["cannot_replay"].of(_NONE if has_episode else str),
        {name: versions[name].of(str) for name in versions.of(dict)},
    )


def _panic(part: _Part, path: Path) -> Panic:
    plain = {name: part[name].of(*kinds) for name, kinds in _PANIC_TYPES.items()}
    if not 0 <= plain["time"] <= _LAST_TIME:
        raise part["time"].wrong("seconds since 1970", plain["time"])
    if plain["stage"] not in (stages := [stage.name.lower() for stage in Stage]):
        raise part["stage"].wrong(f"one of {', '.join(stages)}", plain["stage"])
    action = part["last_action"].of(dict, list, str, int, float, bool, _NONE)
    panic = panic_from_plain({**plain, "last_action": action, "report_path": None})
    if panic.fingerprint != plain["fingerprint"]:
        raise ValueError("its fingerprint does not match its fields")
    return dataclasses.replace(panic, report_path=path)


def _recipe(part: _Part) -> Recipe:
    registrations = part["registrations"]
    if not part["kwargs"].entries():
        raise part["kwargs"].wrong("at least one entry", [])
    return Recipe(
        name=part["name"].of(str),
        makers=[each.binary() for each in part["makers"].entries()],
        kwargs=[each.binary() for each in part["kwargs"].entries()],
        wrappers=part["wrappers"].binary(),
        registrations={name: registrations[name].binary() for name in registrations.of(dict)},
        path=[each.of(str) for each in part["path"].entries()],
        cwd=part["cwd"].of(str),
    )


def _episode(part: _Part) -> Episode:
    steps = part["steps"].of(int)
    if steps < 0:
        raise part["steps"].wrong("0 or more", steps)

    def per_step(column: _Part, *kinds: type) -> Any:
        pickled = isinstance(column.of(*kinds), list)
        values = [each.binary() for each in column.entries()] if pickled else column.array()
        found = np.shape(values)[:1] if not pickled else (len(values),)
        if found != (steps,):
            raise column.wrong(f"an entry for each of {steps} steps", found[0] if found else 0)
        return values

    return Episode(
        part["anchor"].binary(),
        steps,
        [per_step(column, dict, list) for column in part["actions"].entries()],
        [per_step(column, dict) for column in part["digests"].entries()],
        [_note(each) for each in part["notes"].entries()],
    )


def _note(part: _Part) -> RecordedCall:
    entries = part.entries()
    if len(entries) != len(_NOTE_TYPES):
        raise part.wrong(f"{len(_NOTE_TYPES)} entries", len(entries))
    pairs = zip(entries, _NOTE_TYPES, strict=True)
    return RecordedCall._make(
        each.binary() if kind is dict else each.of(kind) for each, kind in pairs
    )


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"$array": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    return {"$bytes": base64.b64encode(value).decode()}

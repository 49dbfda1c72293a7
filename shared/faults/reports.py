"""Panic reports: versioned JSON files, in the format that docs/formats.md gives.

Reading one never unpickles. It checks every field, so that a damaged file is refused by name.
"""

import base64
import contextlib
import errno
import json
import os
import platform
import re
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import msgspec
import numpy as np

from envloom.shared.errors import Refused
from envloom.shared.faults.episode import Episode, RecordedCall
from envloom.shared.faults.panic import Panic, panic_from_plain, panic_to_plain
from envloom.shared.file_writer import write_file
from envloom.shared.memory.control import Stage
from envloom.shared.memory.fields import Values
from envloom.shared.recipe import Recipe
from envloom.shared.text import one_line

FORMAT = "envloom-panic-report"
VERSION = 3  # the earlier ones differ only in their anchors, which state/legacy.py reads
MAX_REPORT = 1 << 30
_LAST_TIME = 253_402_000_000  # the year 9999
_COMPLAINT = re.compile(r"(.*) - at `\$\.(.*)`", re.DOTALL)  # msgspec's


def current_versions() -> dict[str, str]:
    """Of what most often keeps a report from replaying elsewhere."""
    libraries = {module.__name__: module.__version__ for module in (np, gymnasium)}
    return {"python": platform.python_version(), **libraries}


@dataclass(frozen=True)
class Report:
    """A panic, with all that it takes to make its fault happen again."""

    panic: Panic
    options: dict[str, Any]
    recipe: Recipe  # for this one env, or for a batched shard
    episode: Episode | None
    cannot_replay: str | None  # why there is no episode
    versions: dict[str, str] = field(default_factory=current_versions)


class _StoredEpisode(msgspec.Struct, rename={"calls": "notes"}):
    anchor: bytes
    steps: Annotated[int, msgspec.Meta(ge=0)]
    actions: list[Values]  # arrays, or lists of bytes: msgspec has no such union
    digests: list[np.ndarray]
    calls: list[RecordedCall]


class _StoredReport(msgspec.Struct):
    panic: Panic
    cannot_replay: str | None
    versions: dict[str, str]
    options: dict[str, Any]
    recipe: Recipe
    episode: _StoredEpisode | None


def write_report(report: Report, path: Path) -> None:
    """Write a report under a name that the user has given. Raises OSError."""
    contents = encode_report(report)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(path, [contents], private=True)


def encode_report(report: Report) -> bytes:
    """The contents of a report's file. Raises OSError if they are too large."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "panic": {**panic_to_plain(report.panic), "report_path": None},
        "cannot_replay": report.cannot_replay,
        "versions": report.versions,
        "options": report.options,
        "recipe": _with_registry_packed(report.recipe.stored()),
        "episode": report.episode
        and {"notes" if key == "calls" else key: x for key, x in vars(report.episode).items()},
    }
    # msgspec's own JSON codec refuses lone surrogates, which an env's message may hold.
    text = json.dumps(document, default=_encode, indent=1) + "\n"
    if len(text) > MAX_REPORT:
        raise OSError(errno.EFBIG, f"a report may have at most {MAX_REPORT:,} bytes")
    return text.encode("ascii")


def read_report(path: str | os.PathLike[str]) -> Report:
    """Raises ``Refused``, with the file's name and what is wrong with it."""
    path = Path(path)
    document = _parse(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Refused(f"{path} is not an envloom panic report")
    version = document.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        newer = " A newer envloom may read it." if type(version) is int and version > 1 else ""
        expected = f"a report version from 1 to {VERSION}"
        raise Refused(f"{path}: expected {expected} but received {version!r:.20}.{newer}")
    try:
        return _report(document, path)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        complaint = one_line(_COMPLAINT.sub(r"\2: \1", str(error)), 400)
        raise Refused(f"{path} is a damaged panic report: {complaint}") from None


def _parse(path: Path) -> object:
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


def _report(document: dict[str, Any], path: Path) -> Report:
    for part in document.keys() & {"recipe", "episode"}:  # elsewhere, "$bytes" is the user's word
        document[part] = _decode(document[part], part)
    if isinstance(recipe := document.get("recipe"), dict) and "packed_registrations" in recipe:
        recipe["registrations"] = _unpacked_registry(recipe["packed_registrations"])
    if isinstance(document.get("panic"), dict):
        document["panic"]["report_path"] = None
    stored = msgspec.convert(document, _StoredReport, builtin_types=[bytes])
    panic, fingerprint = stored.panic, document["panic"].get("fingerprint")
    if not 0 <= panic.time <= _LAST_TIME:
        raise _wrong("panic.time", "seconds since 1970", panic.time)
    if panic.stage not in (stages := [stage.name.lower() for stage in Stage]):
        raise _wrong("panic.stage", f"one of {', '.join(stages)}", panic.stage)
    if type(fingerprint) is not int:
        raise _wrong("panic.fingerprint", "int", fingerprint)
    if panic.fingerprint != fingerprint:
        raise ValueError("its fingerprint does not match its fields")
    if not stored.recipe.kwargs:
        raise _wrong("recipe.kwargs", "at least one entry", [])
    if (stored.episode is None) == (stored.cannot_replay is None):
        raise _wrong("cannot_replay", "null" if stored.episode else "str", stored.cannot_replay)
    panic = replace(panic_from_plain(panic_to_plain(panic)), report_path=path)
    episode = _episode(stored.episode) if stored.episode else None
    return Report(
        panic, stored.options, stored.recipe, episode, stored.cannot_replay, stored.versions
    )


def _with_registry_packed(recipe: dict[str, Any]) -> dict[str, Any]:
    """An env may ask for any id at any step, so none can be left out. But they are much alike."""
    if not (registry := recipe["registrations"]) or not all(map(str.isprintable, registry)):
        return recipe
    packed = zlib.compress(msgspec.msgpack.encode(registry))
    return {**recipe, "registrations": {}, "packed_registrations": packed}


def _unpacked_registry(packed: Any) -> object:
    with contextlib.suppress(TypeError, ValueError, msgspec.DecodeError, zlib.error):
        data = zlib.decompressobj().decompress(packed, MAX_REPORT)
        return msgspec.msgpack.decode(data, type=dict[str, bytes])
    raise _wrong("recipe.packed_registrations", "a compressed MessagePack map", packed)


def _episode(stored: _StoredEpisode) -> Episode:
    for name in "actions", "digests":
        for k, values in enumerate(getattr(stored, name)):
            place = f"episode.{name}[{k}]"
            pickles = isinstance(values, list) and all(type(x) is bytes for x in values)
            if not (pickles or isinstance(values, np.ndarray)):
                raise _wrong(place, "an array or a list of bytes", values)
            if len(values) != stored.steps:
                raise _wrong(place, f"an entry for each of {stored.steps} steps", len(values))
    return Episode(*msgspec.structs.astuple(stored))


def _wrong(place: str, expected: str, received: object) -> ValueError:
    return ValueError(f"{place}: expected {expected} but received {received!r:.60}")


def _encode(value: np.ndarray | np.generic | bytes) -> object:
    if isinstance(value, np.ndarray):
        return {"$array": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    return {"$bytes": base64.b64encode(value).decode()}


def _decode(value: object, place: str) -> object:
    """The reverse of ``_encode``, at any depth."""
    match value:
        case {"$bytes": text}:
            with contextlib.suppress(TypeError, ValueError):
                return base64.b64decode(text, validate=True)
            raise _wrong(place, "base64", text)
        case {"$array": encoded, "dtype": str(dtype), "shape": [_, *_] as shape}:
            data = _decode(encoded, place)
            with contextlib.suppress(TypeError, ValueError, SyntaxError):
                array = np.frombuffer(data, dtype).reshape(shape)  # type: ignore[call-overload]
                if array.dtype.kind in "biuf" and list(array.shape) == shape:
                    return array
            raise _wrong(place, "numbers that fill its shape", (dtype, shape))
        case dict():
            return {key: _decode(each, f"{place}.{key}") for key, each in value.items()}
        case list():
            return [_decode(each, f"{place}[{k}]") for k, each in enumerate(value)]
    return value

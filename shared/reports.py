"""Panic reports: versioned JSON files. Reading one never unpickles; docs/faults.md has the format."""

from __future__ import annotations

import base64
import dataclasses
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from envloom.shared.episode import Episode, Note
from envloom.shared.errors import Refused
from envloom.shared.panic import Panic, panic_from_plain, panic_to_plain
from envloom.shared.recipe import Recipe

FORMAT = "envloom-panic-report"
VERSION = 1
MAX_REPORT = 1 << 30


@dataclass(frozen=True)
class Report:
    panic: Panic
    options: dict[str, Any]
    recipe: Recipe  # for this one env, or for a batched shard
    episode: Episode | None
    cannot_replay: str | None  # why there is no episode


def write_report(report: Report, path: Path) -> None:
    """Write the whole file or none of it, readable by its owner alone."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "panic": panic_to_plain(report.panic),
        "cannot_replay": report.cannot_replay,
        "options": report.options,
        "recipe": report.recipe.plain(),
        "episode": report.episode and vars(report.episode),
    }
    text = json.dumps(document, default=_encode, indent=1)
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
    path = Path(path)
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_REPORT:
                raise ValueError(f"it is larger than {MAX_REPORT:,} bytes")
            document = json.loads(file.read(), object_hook=_decode)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Refused(f"{path} is cut off, or is not an envloom panic report: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Refused(f"{path} is not an envloom panic report")
    if document.get("version") != VERSION:
        raise Refused(
            f"{path}: expected report version {VERSION} but received "
            f"{document.get('version')!r:.20}. A newer envloom may read it."
        )
    try:
        panic = dataclasses.replace(panic_from_plain(document["panic"]), report_path=path)
        if panic.fingerprint != document["panic"]["fingerprint"]:
            raise ValueError("its fingerprint does not match its fields")
        episode = document["episode"]
        if episode is not None:
            episode = Episode(**{**episode, "notes": [Note(*note) for note in episode["notes"]]})
        recipe = Recipe(**document["recipe"])
        return Report(panic, document["options"], recipe, episode, document["cannot_replay"])
    except (KeyError, TypeError, ValueError) as error:
        raise Refused(f"{path} is a damaged panic report: {error!r}") from None


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"$array": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    return {"$bytes": base64.b64encode(value).decode()}


def _decode(value: dict[str, Any]) -> Any:
    if value.keys() == {"$bytes"}:
        return base64.b64decode(value["$bytes"], validate=True)
    if value.keys() == {"$array", "dtype", "shape"}:
        return np.frombuffer(value["$array"], value["dtype"]).reshape(value["shape"])
    return value

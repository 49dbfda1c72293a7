"""Config files: TOML with the options of ``make``. docs/options.md has the format."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from envloom.shared.checks import wrong
from envloom.shared.errors import Refused
from envloom.shared.options import Options, suggestion
from envloom.shared.recipe import is_list

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
MAX_CONFIG = 16 << 20

OPTION_FIELDS = {field.name: field for field in dataclasses.fields(Options)}
# One file may serve several commands, and each takes the keys that it has flags for.
_COMMAND_KEYS = (
    *("env", "name", "seconds", "steps", "metrics_port", "metrics_host", "log_format"),
    *("checkpoint", "checkpoint_every"),
)


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG + 1)
        if len(data) > MAX_CONFIG:
            raise ValueError(f"it is larger than {MAX_CONFIG:,} bytes")
        config = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Refused(f"{path} is not UTF-8, as TOML must be: {error}") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is not valid TOML: {error}") from None
    version = config.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise Refused(f"{path}: expected version {VERSION} but received {version!r:.20}")
    known = [*OPTION_FIELDS, *_COMMAND_KEYS]
    for key, value in config.items():
        if key not in known:
            raise Refused(f"{path}: unknown key {key!r:.80}.{suggestion(key, [*known, 'version'])}")
        entries = value if is_list(value) else [value]
        if key == "env" and not all(isinstance(x, str) for x in entries):
            raise Refused(f"{path}: {wrong('env', 'an id or a list of ids', value)}")
        if key == "checkpoint":
            if not isinstance(value, str):
                raise Refused(f"{path}: {wrong(key, 'a path', value)}")
            config[key] = str(path.parent / Path(value).expanduser())
        if (field := OPTION_FIELDS.get(key)) is None:
            continue
        if isinstance(value, str) and value.lower() == "none" and "None" in str(field.type):
            config[key] = None  # TOML has no null
        elif key == "report_dir" and isinstance(value, str):
            config[key] = path.parent / Path(value).expanduser()
        try:
            field.metadata["check"](key, config[key])
        except (TypeError, ValueError) as error:
            raise Refused(f"{path}: {error}") from None
    return config

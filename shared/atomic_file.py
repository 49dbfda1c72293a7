"""Writing a file whole or not at all, with a BLAKE3 digest of its contents at the end."""

import contextlib
import glob
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3

from envloom.shared import system

DIGEST_BYTES = 32


def write_signed(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    path = Path(os.path.realpath(path))  # a link stays one
    prefix = f".envloom-{blake3(os.fsencode(path.name)).hexdigest(4)}-"
    _remove_abandoned(path.parent, prefix)
    draft, digest = path.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.tmp"), blake3()
    try:
        with open(draft, "xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.write(digest.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """The drafts of writers that were killed."""
    for draft in glob.glob(f"{glob.escape(os.fspath(folder))}/{prefix}*.tmp"):
        with contextlib.suppress(OSError, ValueError):
            if system.has_ended(int(draft.rsplit("-", 2)[1])):
                os.unlink(draft)

"""Files that a command writes. One that cannot be written is a plain error."""

import contextlib
from collections.abc import Iterator

from envloom.shared.envelope import file_name
from envloom.shared.errors import EnvloomError, Refused
from envloom.shared.file_writer import StrPath


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except EnvloomError:  # ServerGone is an OSError too
        raise
    except OSError as error:
        raise Refused(f"cannot write {file_name(path)}: {error.strerror or error}") from None

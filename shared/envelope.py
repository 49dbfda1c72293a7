"""What surrounds a saved body: eight letters for its kind, a version, and a BLAKE3 digest.

file:  magic | version as u32 | body | 32 bytes of digest, of all before them
bytes: magic | version as u8  | 16 bytes of digest, of the body | body
"""

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from blake3 import blake3

from envloom.shared.file_writer import Chunks, StrPath, write_file
from envloom.shared.text import one_line

_MAGIC_BYTES = 8
_FILE_HEAD, _FILE_DIGEST = _MAGIC_BYTES + 4, 32
_PACKED_HEAD, _PACKED_DIGEST = _MAGIC_BYTES + 1, 16


@dataclass(frozen=True)
class Envelope:
    """One kind of saved thing. It writes ``version``, and opens that and every earlier one."""

    magic: bytes
    version: int
    kind: str  # as in "x is not an envloom checkpoint"
    error: type[Exception]  # for what is foreign, newer, cut off or damaged

    def write(self, path: StrPath, body: Chunks, *, private: bool) -> None:
        head = self.magic + self.version.to_bytes(4, "little")
        write_file(path, _with_digest(chain([head], body)), private=private)

    def read(self, path: StrPath) -> tuple[int, memoryview]:
        """A file's version and its body, which is mapped, so that it takes no memory."""
        name = file_name(path)
        with open(path, "rb") as file:
            head = file.read(_FILE_HEAD)
            version = self._version_in(head, _FILE_HEAD, name)
            rest = None
            with contextlib.suppress(OSError):  # a pipe cannot be mapped
                rest = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[_FILE_HEAD:]
            rest = memoryview(file.read()) if rest is None else rest
        body = rest[:-_FILE_DIGEST]
        if blake3(head).update(body).digest() != rest[-_FILE_DIGEST:]:
            raise self._damaged(name)
        return version, body

    def pack(self, body: bytes) -> bytes:
        digest = blake3(body).digest(_PACKED_DIGEST)
        return b"".join((self.magic, bytes([self.version]), digest, body))

    def unpack(self, packed: bytes, name: str) -> tuple[int, memoryview]:
        """The version and the body of what ``pack`` returned."""
        version = self._version_in(packed[:_PACKED_HEAD], _PACKED_HEAD, name)
        rest = memoryview(packed)[_PACKED_HEAD:]
        if blake3(rest[_PACKED_DIGEST:]).digest(_PACKED_DIGEST) != rest[:_PACKED_DIGEST]:
            raise self._damaged(name)
        return version, rest[_PACKED_DIGEST:]

    def check_version(self, version: object, name: str) -> None:
        if version not in range(1, self.version + 1):
            raise self.error(
                f"{name} has version {version!r:.20}, and this envloom reads up to version "
                f"{self.version}. If it is newer, upgrade envloom; if not, it is damaged."
            )

    def _version_in(self, head: bytes, size: int, name: str) -> int:
        if not self.magic.startswith(head[:_MAGIC_BYTES]):
            raise self.error(f"{name} is not {self.kind}")
        if len(head) < size:
            raise self._damaged(name)
        version = int.from_bytes(head[_MAGIC_BYTES:], "little")
        self.check_version(version, name)
        return version

    def _damaged(self, name: str) -> Exception:
        return self.error(f"{name} is cut off or damaged")


def file_name(path: StrPath) -> str:
    """A path as an error shows it."""
    return one_line(os.fsdecode(path), 4096)


def _with_digest(chunks: Chunks) -> Iterator[bytes | memoryview]:
    digest = blake3()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    yield digest.digest()

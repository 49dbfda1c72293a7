"""Video files, written a frame at a time."""

import contextlib
import errno
import functools
import importlib
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from envloom.shared.errors import Refused
from envloom.shared.file_writer import write_file
from envloom.shared.text import one_line

# By suffix: ffmpeg's codec and pixel format.
_FORMATS = {
    ".mp4": ("libx264", "yuv420p"),
    ".webm": ("libvpx-vp9", "yuv420p"),
    ".gif": ("gif", "rgb8"),
}
_DEFAULT_FPS = 30


def import_encoder() -> Any:
    try:
        return importlib.import_module("imageio_ffmpeg")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. Run: pip install 'envloom[video]'", name=error.name
        ) from error


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise Refused(
            f"video: expected a name that ends in {', '.join(_FORMATS)} but received {path.name!r}"
        )


class Video:
    """A video in the making, which ffmpeg keeps in a temporary file that has no name.

    ``path`` gives it its format, and ``metadata`` is the env's, for its frame rate.
    """

    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        check_suffix(path)
        self.path, self._suffix, self.frames = path, path.suffix.lower(), 0
        self._fps = Fraction(float(metadata.get("render_fps") or _DEFAULT_FPS)).limit_denominator()
        self._encoder: subprocess.Popen[bytes] | None = None
        self._encoded = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `discard`)
        self._shape: tuple[int, ...] = ()

    def add(self, image: Any) -> None:
        is_array = isinstance(image, np.ndarray)
        if not (is_array and image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,))):
            received = f"{image.dtype} {image.shape}" if is_array else f"{image!r:.80}"
            raise Refused(
                f"video: expected render() to give uint8 [height, width, 3] but received {received}"
            )
        if self._shape not in ((), image.shape):
            raise Refused(
                f"video: expected every image to have the first's shape, {self._shape}, but "
                f"received {image.shape}"
            )
        self._shape = image.shape
        # The codecs take only even sizes, and scaling would blur a small grid.
        height, width = image.shape[:2]
        even = np.pad(image[..., :3], ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._encoder is None:
            self._encoder = self._start_encoder(even.shape[1], even.shape[0])
        assert self._encoder.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `finish` says why
            self._encoder.stdin.write(even.tobytes())
        self.frames += 1

    def finish(self) -> Iterator[bytes]:
        """The file's contents, once there is a frame. Raises OSError if they are not whole."""
        assert self._encoder is not None
        complaint = one_line(self._encoder.communicate()[1].decode(errors="replace"))
        if code := self._encoder.returncode:
            raise OSError(
                errno.EIO, f"ffmpeg ended with status {code}: {complaint}", str(self.path)
            )
        self._encoded.seek(0)
        return iter(functools.partial(self._encoded.read, 1 << 20), b"")

    def close(self) -> None:
        """Write it to its path, whole or not at all."""
        try:
            write_file(self.path, self.finish(), private=False)
        finally:
            self.discard()

    def discard(self) -> None:
        if self._encoder is not None and self._encoder.returncode is None:
            self._encoder.kill()
            self._encoder.communicate()
        self._encoded.close()

    def _start_encoder(self, width: int, height: int) -> subprocess.Popen[bytes]:
        # imageio-ffmpeg's own writer does not look at how ffmpeg ends, as on a full disk.
        codec, pixels = _FORMATS[self._suffix]
        arguments = (
            f"-v error -y -f rawvideo -s {width}x{height} -pix_fmt rgb24 -r {self._fps} -i - "
            f"-vcodec {codec} -pix_fmt {pixels} -threads 1 -f {self._suffix[1:]} /dev/stdout"
        )
        return subprocess.Popen(
            [import_encoder().get_ffmpeg_exe(), *arguments.split()],
            stdin=subprocess.PIPE,
            stdout=self._encoded,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the learner
        )

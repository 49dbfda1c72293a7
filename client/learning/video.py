"""Video files, written a frame at a time."""

import importlib
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envloom.shared.errors import Refused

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
    """The file is made by the first frame. ``metadata`` is the env's, for its frame rate."""

    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        check_suffix(path)
        self.path, self.frames = path, 0
        self._fps = metadata.get("render_fps") or _DEFAULT_FPS
        self._encoder: Generator[None, Any, None] | None = None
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
            self._encoder = self._open(even.shape[1], even.shape[0])
        self._encoder.send(np.ascontiguousarray(even))
        self.frames += 1

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()

    def _open(self, width: int, height: int) -> Generator[None, Any, None]:
        self.path.write_bytes(b"")  # ffmpeg's own failure to open it would go unnoticed
        codec, pixels = _FORMATS[self.path.suffix.lower()]
        encoder = import_encoder().write_frames(
            os.path.abspath(self.path),  # so that ffmpeg takes no name for a flag or a URL
            (width, height),
            fps=self._fps,
            codec=codec,
            pix_fmt_out=pixels,
            quality=None,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-threads", "1"],
        )
        encoder.send(None)
        return encoder

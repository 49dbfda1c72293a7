"""A video of each episode of an evaluation."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envloom.client.learning.video import Video, import_encoder
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import wrong
from envloom.shared.errors import Refused, ServerGone
from envloom.shared.file_writer import check_writable, write_new_file
from envloom.shared.text import one_line

logger = logging.getLogger("envloom")

MOST_AT_ONCE = 16  # each has an encoder process


class EpisodeVideos:
    """``playing`` maps an env's position in the pool to the number of its episode."""

    def __init__(self, pool: Pool, folder: str | os.PathLike[str], episodes: int) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(wrong("video", "the path of a folder", folder))
        self._pool, self._spec = pool, core_of(pool).layout.spec
        if self._spec.render_mode != "rgb_array":
            raise Refused(
                f"video: expected envs with render_mode='rgb_array' but received "
                f"{self._spec.render_mode!r}. Pass env_kwargs={{'render_mode': 'rgb_array'}}."
            )
        import_encoder()
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        check_writable(self._folder / "episode")
        self._open: dict[int, Video] = {}
        self._failures: dict[int, Exception] = {}  # by env, of the latest frames
        self.paths: list[Path | None] = [None] * episodes

    def add_frames(self, playing: Mapping[int, int]) -> None:
        images, self._failures = self._render(list(playing))
        for env, image in images.items():
            self._add(playing[env], image)

    def check_frames(self, faulted: Any) -> None:
        """After a step. An env that could not render because it was lost has now said so."""
        for env, error in self._failures.items():
            if not faulted[env]:
                raise error

    def add_last_frames(self, ended: Mapping[int, int]) -> None:
        images, failures = self._render(list(ended))
        for env, image in images.items():
            self._add(ended[env], image)
        for env, error in failures.items():
            text = "envloom: the video of episode %d lacks its last frame: %s"
            logger.warning(text, ended[env], one_line(repr(error)))

    def finish(self, episode: int) -> None:
        if episode in self._open:
            video = self._open[episode]
            try:
                self.paths[episode] = write_new_file(
                    video.path, video.finish(), private=False, number_at=len(video.path.stem)
                )
            finally:
                self.discard(episode)

    def discard(self, episode: int) -> None:
        if episode in self._open:
            self._open.pop(episode).discard()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for video in self._open.values():
                stack.callback(video.discard)

    def _path(self, episode: int) -> Path:
        return self._folder / f"episode-{episode:04}.mp4"

    def _add(self, episode: int, image: Any) -> None:
        if episode not in self._open:
            self._open[episode] = Video(self._path(episode), self._spec.metadata)
        self._open[episode].add(image)

    def _render(self, envs: list[int]) -> tuple[dict[int, Any], dict[int, Exception]]:
        try:
            images = self._pool.render([self._pool.env_ids[env] for env in envs]) if envs else []
            return dict(zip(envs, images, strict=True)), {}
        except ServerGone:
            raise
        except Exception as error:  # the env's own, of any type
            if len(envs) == 1:
                return {}, {envs[0]: error}
        each = [self._render([env]) for env in envs]
        return (
            {env: x for found, _ in each for env, x in found.items()},
            {env: x for _, failed in each for env, x in failed.items()},
        )

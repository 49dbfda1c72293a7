"""A video of a report's episode.

It is a playback of its own, so that rendering cannot change whether the fault recurs. It stops
before the step that failed, after which a crashed or hung env has nothing to show.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from envloom.client.learning.video import Video, check_suffix, import_encoder
from envloom.client.pool import Pool, core_of
from envloom.diagnosis.replay.anchors import Loading
from envloom.diagnosis.replay.player import (
    EpisodePlayer,
    Playback,
    episode_of,
    is_of_a_shard,
    local_recipe,
)
from envloom.server.capture import layers_of
from envloom.server.instances.builder import WEISS
from envloom.server.instances.unpacking import Unpacker
from envloom.shared.errors import Refused, ServerGone, StartError
from envloom.shared.faults.reports import Report
from envloom.shared.memory.mailbox import dumps_by_value
from envloom.shared.text import one_line

_MODE = "rgb_array"


def check_filmable(report: Report, path: Path) -> None:
    """What can be refused before any env is built."""
    check_suffix(path)
    if is_of_a_shard(report) or report.recipe.name == WEISS:
        raise Refused("--video needs a single env, and this report is of a batched simulator")
    try:
        import_encoder()
    except ModuleNotFoundError as error:
        raise Refused(str(error)) from None


def film(report: Report, path: Path, loading: Loading) -> Playback:
    """Write a frame for each observation that an action answered."""
    episode = episode_of(report)
    with contextlib.ExitStack() as stack:
        try:
            player = stack.enter_context(EpisodePlayer.open(_rendering(report), None, loading))
        except StartError:  # its callable takes no render_mode
            player = stack.enter_context(EpisodePlayer.open(report, None, loading))
        video = Video(path, player.metadata)
        stack.callback(video.discard)

        def watch(pool: Pool, steps: int) -> bool:
            video.add(_image(pool))
            return steps + 1 < episode.steps

        playback = player.play(episode, watch)
        if not video.frames:
            why = f"with render_mode={_MODE!r}, the reset failed: {playback.panic}"
            raise Refused(f"no video: {why}")
        video.close()
    return playback


def _rendering(report: Report) -> Report:
    """The report as if its run had passed a render mode."""
    with local_recipe(report.recipe) as recipe:
        load = Unpacker(recipe.parts).load
        kwargs = [dumps_by_value({**load(each), "render_mode": _MODE}) for each in recipe.kwargs]
    return dataclasses.replace(report, recipe=dataclasses.replace(report.recipe, kwargs=kwargs))


def _image(pool: Pool) -> Any:
    def render(env: Any) -> Any:  # local, so that it travels without this module
        # The constructor may not have got the mode, and a loaded state may have put back the old.
        core = layers_of(env)[-1]
        if getattr(core, "render_mode", None) != _MODE:
            core.render_mode = _MODE
        return env.render()

    try:
        return core_of(pool).call_each("query", "render", (render, ()), None)[0]
    except ServerGone:
        raise
    except Exception as error:  # the env's own, of any type
        raise Refused(
            f"no video: the env does not render as {_MODE!r}: {one_line(repr(error))}"
        ) from None

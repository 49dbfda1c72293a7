"""Recorded episodes as a Minari dataset."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from envloom.client.learning.episode_recorder import RecordedEpisode
from envloom.shared.errors import Refused
from envloom.shared.spaces.leaves import assemble, leaves_of

try:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.serialization import serialize_space
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is not installed. Run: pip install 'envloom[minari]'", name=error.name
    ) from error

logger = logging.getLogger("envloom")


def write_dataset(
    dataset_id: str,
    episodes: Sequence[RecordedEpisode],
    faulted: np.ndarray,
    spaces: tuple[Space, Space],
    metadata: dict[str, Any],
) -> minari.MinariDataset:
    """Minari makes the dataset's folder before it checks anything, so the checks come first."""
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        expected = "a name and a version, such as 'cartpole/expert-v0',"
        raise Refused(f"dataset_id: expected {expected} but received {dataset_id!r:.80}") from None
    for space in spaces:
        try:
            serialize_space(space)
        except NotImplementedError:
            raise Refused(f"to_minari: Minari cannot store {space}") from None
    whole = [x for x, left_out in zip(episodes, faulted, strict=True) if not left_out]
    if not whole:
        raise Refused(f"to_minari: all {len(episodes):,} episodes faulted, so none can be written")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\S+ is (set to )?None")  # one for each optional field
        dataset = minari.create_dataset_from_buffers(
            dataset_id,
            [_buffer(episode, *spaces) for episode in whole],
            observation_space=spaces[0],
            action_space=spaces[1],
            **{"jpeg_encoding": False, **metadata},  # JPEG would change the pixels
        )
    left_out = len(episodes) - len(whole)
    dataset.storage.update_metadata({"faulted_episodes": left_out})
    if left_out:
        logger.warning("envloom: %d faulted episodes were left out of %s", left_out, dataset_id)
    return dataset


def _buffer(episode: RecordedEpisode, observation_space: Space, action_space: Space) -> Any:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    columns: dict[str, Any] = {
        "observations": _with_lists(observation_space, episode.obs),
        "actions": _with_lists(action_space, episode.actions),
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & episode.truncated,
    }
    return EpisodeBuffer(seed=episode.seed, infos={}, **columns)


def _with_lists(space: Space, values: Any) -> Any:
    """Minari takes a tuple of texts for the parts of a ``Tuple`` space."""
    pairs = ((leaf, leaf.pick(values, "episode")) for leaf in leaves_of(space))
    return assemble(space, [list(x) if leaf.opaque else x for leaf, x in pairs])

"""Between one row's own spaces and the joined ones: its observations, actions and masks."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.joining import RowSpaces, corner, limits
from envloom.shared.spaces.leaves import Leaf, assemble, describe, leaves_of
from envloom.shared.spaces.masks import MaskShape

_CHOICES = (spaces.Discrete, spaces.MultiDiscrete)


class LackedAction(ValueError):
    """The joined space has this action, and the env's own does not."""


class BadOutput(ValueError):
    """What an env returned does not fit its own spaces, though it might fit the joined ones."""


class Padding:
    def __init__(self, own: RowSpaces, joined: RowSpaces) -> None:
        self._own, self._joined = own, joined
        self._pads_obs = describe(own.observation_space) != describe(joined.observation_space)
        self._cuts_actions = describe(own.action_space) != describe(joined.action_space)
        own_obs = {leaf.path: leaf for leaf in leaves_of(own.observation_space)}
        self._obs = [
            (wide, leaf, corner(leaf.shape if leaf else ()))
            for wide in leaves_of(joined.observation_space)
            for leaf in [own_obs.get(wide.path)]
        ]
        self._actions = [
            (leaf, corner(leaf.shape), limits(leaf.space) if _has_choices(leaf) else None)
            for leaf in leaves_of(own.action_space)
        ]
        self._mask_shape = MaskShape(own.action_space)
        shown = own_obs.get(("action_mask",))
        self._obs_has_mask = bool(shown and math.prod(shown.shape) == self._mask_shape.width)
        # The zeros that pad a mask in the observation must not pass for the env's own mask.
        masked = joined.masked or any(
            wide.path == ("action_mask",) and wide != leaf for wide, leaf, _ in self._obs
        )
        self._mask_places = _mask_places(own, joined) if masked else None

    def observation(self, obs: Any) -> Any:
        if not self._pads_obs:
            return obs
        try:
            return assemble(self._joined.observation_space, [_padded(obs, *x) for x in self._obs])
        except (TypeError, ValueError) as error:
            raise BadOutput(str(error)) from None

    def action(self, action: Any) -> Any:
        if not self._cuts_actions:
            return action
        try:
            return assemble(self._own.action_space, [_cut(action, *x) for x in self._actions])
        except ValueError as error:
            raise LackedAction(
                f"{error}. Under pad=True, choose among the actions that the row's mask allows"
            ) from None

    def mask(self, own: Any) -> Any:
        """From a mask of the env's own, in any form. None allows all that the env has."""
        if self._mask_places is None:
            return own
        positions, mask = self._mask_places[0], self._mask_places[1].copy()
        try:
            has_own = own is not None and self._mask_shape.width
            mask[positions] = self._mask_shape.row(own) if has_own else 1
        except (TypeError, ValueError) as error:
            raise BadOutput(str(error)) from None
        return mask

    def view(self, obs: Any, info: Any) -> tuple[Any, Any]:
        """An observation and its info, as the pool is to see them."""
        padded = self.observation(obs)
        if self._mask_places is None:
            return padded, info
        try:
            info = dict(info or {})
            own = info.get("action_mask")
            own = obs["action_mask"] if own is None and self._obs_has_mask else own
        except (LookupError, TypeError, ValueError) as error:
            raise BadOutput(f"cannot look for a mask in the info and obs: {error!r}") from None
        info["action_mask"] = self.mask(own)
        return padded, info


def _has_choices(leaf: Leaf) -> bool:
    return isinstance(leaf.space, _CHOICES)


def _padded(obs: Any, wide: Leaf, leaf: Leaf | None, place: tuple[slice, ...]) -> Any:
    if wide.opaque:
        return wide.pick(obs, "obs")
    padded = np.zeros(wide.shape, wide.dtype)
    if leaf:
        value = leaf.pick(obs, "obs")
        if type(value) is not np.ndarray or value.dtype != leaf.dtype or value.shape != leaf.shape:
            value = exact_array(value, leaf.dtype, leaf.shape, leaf.label("obs"))
        padded[place] = value
    return padded


def _cut(
    action: Any, leaf: Leaf, place: tuple[slice, ...], span: tuple[np.ndarray, np.ndarray] | None
) -> Any:
    value = leaf.pick(action, "action")
    if leaf.opaque:
        return value
    value = np.asarray(value)[place]
    if span and ((value < span[0]) | (value > span[1])).any():
        raise ValueError(
            f"{leaf.label('action')}: expected one in {leaf.space} but received {value}"
        )
    if value.dtype != leaf.dtype:
        value = exact_array(value, leaf.dtype, leaf.shape, leaf.label("action"))
    return np.array(value, leaf.dtype)[()]  # a scalar if it has no shape, as a pool's envs get


def _mask_places(own: RowSpaces, joined: RowSpaces) -> tuple[np.ndarray, np.ndarray]:
    """Where the own mask's entries lie in the joined one, and that one without them.

    A branch that the env lacks altogether allows its padding, 0, so that a policy can sample it.
    """
    wide, narrow = MaskShape(joined.action_space), MaskShape(own.action_space)
    numbers, first = {}, 0  # of the joined space's branches
    for leaf in filter(_has_choices, leaves_of(joined.action_space)):
        count = math.prod(leaf.shape)
        numbers[leaf.path], first = (
            np.arange(first, first + count).reshape(leaf.shape),
            first + count,
        )
    branches = [
        branch
        for leaf in filter(_has_choices, leaves_of(own.action_space))
        for branch in np.ravel(numbers[leaf.path][corner(leaf.shape)]).tolist()
    ]
    zeros = [offset - start for offset, start in zip(wide.offsets, wide.starts, strict=True)]
    spans = zip(branches, narrow.starts, narrow.sizes, strict=True)
    positions = [zeros[branch] + start + k for branch, start, size in spans for k in range(size)]
    idle = np.zeros(wide.width, np.int8)  # the dtype that `Space.sample` takes
    idle[[zeros[branch] for branch in set(range(first)) - set(branches)]] = 1
    return np.array(positions, np.intp), idle

"""Checkpoints, for both drop-ins."""

import abc
from collections.abc import Mapping
from typing import Any

from envloom.client.batch import Batch
from envloom.client.core.pool_core import PoolCore
from envloom.client.core.states import checkpoint_of, load_checkpoint
from envloom.shared.saving.checkpoint import Checkpoint, StrPath


class Saving(abc.ABC):
    _core: PoolCore

    def state_dict(self) -> dict[str, Any]:
        """All the envs as plain values, which ``torch.save`` and ``torch.load`` take."""
        return self._checkpoint().plain()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> Any:
        """Go on from what ``state_dict`` returned. Returns the observations that were current."""
        return self._load(Checkpoint.of_plain(state), strict)

    def save(self, path: StrPath) -> None:
        """Write all the envs to one file. An older file there is replaced whole, or stays."""
        self._checkpoint().write(path)

    def load(self, path: StrPath, *, strict: bool = True) -> Any:
        """``load_state_dict`` for a file of ``save``. **It is code: load only those you trust.**"""
        return self._load(Checkpoint.read(path), strict)

    def _checkpoint(self) -> Checkpoint:
        return checkpoint_of(self._core)

    def _load(self, checkpoint: Checkpoint, strict: bool) -> Any:
        return self._go_on(load_checkpoint(self._core, checkpoint, strict=strict), checkpoint)

    @abc.abstractmethod
    def _go_on(self, batch: Batch, checkpoint: Checkpoint) -> Any:
        """From a batch that was loaded. Returns its observations."""

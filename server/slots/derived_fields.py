"""Derives some fields from others, once per shard, just before a command is published."""

from collections.abc import Callable

import numpy as np

from envloom.server.slots.rows import Rows
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.fields import Discovered, Phase, Total
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.spaces.masks import pack_bits

Derivation = Callable[[Rows], None]
_I16 = np.iinfo(np.int16)


def derivations(layout: MemoryLayout, discovered: np.ndarray) -> list[Derivation]:
    """Returns those that this layout needs."""
    chosen: list[Derivation] = []
    if layout.options.layout == "minimal_i16":
        chosen.append(_narrow)
    if "mask_bits" in layout.slot_fields:
        chosen.append(_pack_masks)
    if layout.options.fingerprint_every and layout.mask_width:
        chosen.append(lambda out: _fingerprint_masks(layout, discovered, out))
    if layout.spec.seats:
        chosen.append(_add_seat_rewards)
    return chosen


def _add_seat_rewards(out: Rows) -> None:
    if out.is_step:
        # A row that sat the step out repeats its rewards. A faulted one's total is not read again.
        totals, stepped = out.fields["seat_returns"], True
        if len(out.sat_out):
            stepped = out.fields["valid"][:, None]
        np.add(totals, out.fields["seat_rewards"], totals, where=stepped)


def _narrow(out: Rows) -> None:
    """Narrows only the rows that this command wrote, so that no overflow is counted twice."""
    fields = out.fields
    prefix = "agent." if "needs_action" in fields else ""
    flags = (fields[f"{prefix}terminated"] | fields[f"{prefix}truncated"]) & out.is_step
    written = slice(None) if out.is_step else np.flatnonzero(fields["phase"] == Phase.FRESH)
    if out.is_step and len(out.sat_out):
        written, flags[out.sat_out] = np.delete(np.arange(len(flags)), out.sat_out), False
    ended = np.nonzero(flags)
    for name, narrow in fields.items():
        if not name.startswith(("obs_i16.", "final_obs_i16.")):
            continue
        rows = ended if name.startswith("final_") else written
        wide = fields[name.replace("_i16", "")][rows]
        if wide.size and (int(wide.max()) > _I16.max or int(wide.min()) < _I16.min):
            limits = np.iinfo(wide.dtype)
            clamped = np.clip(wide, max(_I16.min, limits.min), min(_I16.max, limits.max))
            out.totals[Total.I16_OVERFLOWS] += np.count_nonzero(clamped != wide)
            wide = clamped
        narrow[rows] = wide


def _pack_masks(out: Rows) -> None:
    dense, bits = out.fields["masks"], out.fields["mask_bits"]
    bits[...] = pack_bits(dense.reshape(-1, dense.shape[-1])).reshape(bits.shape)


def _fingerprint_masks(layout: MemoryLayout, discovered: np.ndarray, out: Rows) -> None:
    steps = out.totals[Total.STEPS] + out.totals[Total.EARLIER_STEPS]
    due = out.is_step and steps % layout.options.fingerprint_every == 0
    if not (due and discovered[Discovered.MASKS]):
        return
    mask_format = layout.options.mask_format
    masks = out.fields["mask_bits" if mask_format == "bits" else "masks"]
    prints = out.fields["mask_fingerprint"].reshape(-1)
    for row, mask in enumerate(masks.reshape(len(prints), -1)):
        stored = np.flatnonzero(mask).astype("<u2") if mask_format == "ids" else mask
        prints[row] = hash_bytes(stored.tobytes())

"""A batch's infos in Gymnasium's vector form: an array and a ``_key`` mask for each key."""

from collections.abc import Callable
from typing import Any

import numpy as np

from envloom.client.adapters import agent_rows
from envloom.client.adapters.common import single_observations
from envloom.client.batch import Batch, frame_of
from envloom.shared.memory.info_codec import decode_infos, decode_tables

VectorInfos = dict[str, Any]
AddInfo = Callable[[VectorInfos, dict[Any, Any], int], VectorInfos]
# A shard's first row, its infos, and which of the batch's rows to take (None for all).
_Blob = tuple[int, bytes, "np.ndarray | None"]


def vector_infos(batch: Batch, add_info: AddInfo, *, stepped: bool) -> VectorInfos:
    """``add_info`` is Gymnasium's own rule for one env's dict."""
    frame = frame_of(batch)
    if frame.layout.spec.agents:
        return _agent_infos(batch, add_info, stepped=stepped)
    of_steps = frame.info_blobs("step_infos") if stepped else []
    of_resets: list[_Blob] = [(*blob, None) for blob in frame.info_blobs("reset_infos")]
    ended = batch.terminated | batch.truncated if stepped and frame.layout.same_step else None
    if ended is None or not np.count_nonzero(ended):
        return _merge([(*blob, None) for blob in of_steps] + of_resets, frame.size, add_info)

    infos = _merge([(*blob, ~ended) for blob in of_steps] + of_resets, frame.size, add_info)
    final_info = _merge([(*blob, ended) for blob in of_steps], frame.size, add_info)
    return infos | _finals(batch, ended, final_info)


def _finals(batch: Batch, ended: np.ndarray, final_info: VectorInfos) -> VectorInfos:
    rows = ended.nonzero()[0].tolist()
    final_obs = np.empty(len(ended), object)
    for row, obs in zip(rows, single_observations(batch, rows, final=True), strict=True):
        final_obs[row] = obs
    finals: VectorInfos = {"final_obs": final_obs, "_final_obs": ended}
    return finals | {"final_info": final_info, "_final_info": ended.copy()}


def _agent_infos(batch: Batch, add_info: AddInfo, *, stepped: bool) -> VectorInfos:
    frame = frame_of(batch)
    ended = np.logical_or(*agent_rows.endings(frame)) & (stepped and frame.layout.same_step)
    of_steps = agent_rows.row_infos(frame, "step_infos") if stepped else {}
    by_row = {row: info for row, info in of_steps.items() if not ended[row]}
    by_row |= agent_rows.row_infos(frame, "reset_infos")
    for row in agent_rows.absent(frame):
        by_row.setdefault(row, {})[agent_rows.ABSENT_KEY] = True
    infos = _add_each(by_row, add_info)
    if not ended.any():
        return infos
    final_info = _add_each({row: x for row, x in of_steps.items() if ended[row]}, add_info)
    return infos | _finals(batch, ended, final_info)


def _merge(blobs: list[_Blob], size: int, add_info: AddInfo) -> VectorInfos:
    infos = _merge_tables(blobs, size, add_info)
    if infos is not None:
        return infos
    by_row = {
        start + i: info
        for start, data, wanted in blobs
        for i, info in decode_infos(data).items()
        if wanted is None or wanted[start + i]
    }
    return _add_each(by_row, add_info)


def _add_each(by_row: dict[int, dict[Any, Any]], add_info: AddInfo) -> VectorInfos:
    infos: VectorInfos = {}
    for row in sorted(by_row):  # the first env that has a key decides its dtype
        infos = add_info(infos, by_row[row], row)
    return infos


def _merge_tables(blobs: list[_Blob], size: int, add_info: AddInfo) -> VectorInfos | None:
    """By key, with no loop over envs. None unless each key of a table has numbers of one type."""
    infos: VectorInfos = {}
    types: dict[str, type] = {}
    rests: dict[int, dict[Any, Any]] = {}
    tables = [(start, x, wanted) for start, data, wanted in blobs for x in decode_tables(data)]
    for start, (indices, by_key, rest), wanted in tables:
        rests |= {start + i: x for i, x in rest.items() if wanted is None or wanted[start + i]}
        rows = indices.astype(np.intp) + start
        chosen = slice(None) if wanted is None else wanted[rows]
        rows = rows[chosen]
        for key, kind, values in by_key if len(rows) else ():
            if key not in types:
                if kind is np.bool_ or key == "final_obs" or key.startswith("_"):
                    return None  # Gymnasium has rules of its own for these
                types[key] = kind
                infos[key] = np.zeros((size, *values.shape[1:]), kind)
                infos[f"_{key}"] = np.zeros(size, bool)
            elif types[key] is not kind or infos[key].shape[1:] != values.shape[1:]:
                return None
            infos[key][rows] = values[chosen]
            infos[f"_{key}"][rows] = True
    for row in sorted(rests):
        if not types.keys().isdisjoint(rests[row]):
            return None
        infos = add_info(infos, rests[row], row)
    return infos

"""Where a DTensor's local part lies in the whole tensor."""

import math
from typing import Any

from gradaudit._native import core

Segments = list[tuple[int, int]]  # Starts and sizes.


def placement_of(tensor: Any) -> core.Placement | None:
    """Nothing on a rank outside its mesh, or if its parts are no terms of a sum."""
    mesh, here = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if here is None:
        return None
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    term, terms, weight = 0, 1, 1.0
    for placement, count, index in zip(tensor.placements, mesh.shape, here, strict=True):
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                return None
            term, terms = term * count + index, terms * count
            weight /= count if placement.reduce_op == "avg" else 1
        elif not placement.is_replicate():
            cuts[placement.dim].append((count, index, getattr(placement, "split_factor", 1)))
    segments = [_after([(0, size)], own) for size, own in zip(tensor.shape, cuts, strict=True)]
    return core.Placement(list(tensor.shape), segments, term, terms, weight)


def _after(segments: Segments, cuts: list[tuple[int, int, int]]) -> Segments:
    """A cut is into `count` chunks of each of `blocks` blocks, and keeps those of one index."""
    if not cuts:
        return segments
    (count, index, blocks), *later = cuts
    if blocks > 1 and blocks == math.prod(cut[0] for cut in later):
        # FSDP says so of a tensor that the later cuts had split before it came.
        return _chunk(_after(segments, later), count, index)
    parts = (_chunk(_chunk(segments, blocks, block), count, index) for block in range(blocks))
    return _after([segment for part in parts for segment in part], later)


def _chunk(segments: Segments, count: int, index: int) -> Segments:
    """As torch.chunk cuts, which may leave the last ones empty."""
    length = math.ceil(sum(size for _, size in segments) / count)
    first, kept = index * length, []
    for start, size in segments:
        begin, end = max(first, 0), min(first + length, size)
        if begin < end:
            kept.append((start + begin, end - begin))
        first -= size
    return kept

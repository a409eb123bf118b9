"""Reduces a tensor, its anchor and its wider value to the numbers that the core judges."""

import math
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from gradaudit._native import core

_MASK_LIMITS = {torch.float16: -60000.0}
_USUAL_MASK_LIMIT = -5.4e8

# A row, column or element stands out if it is off by this many times eager's worst.
_OUTLYING = 8
_INDICES_KEPT = 256

# A candidate that is no further off than this many times eager is within all its limits.
_HARMLESS = 1.5


class Sides(NamedTuple):
    own: torch.Tensor
    residual: torch.Tensor | None  # The wider result less `own`.
    anchor: torch.Tensor
    before: torch.Tensor | None  # Of state. Then its change is measured, if that is the smaller.


class _Reading(NamedTuple):
    least: float  # Of the run's tensor and the anchor.
    most: float
    gap: float  # The largest between them.
    largest: float  # Of the truth.
    shrink: float  # How many times smaller than the tensor its change is, if that is measured.
    candidate: list[float]  # The numbers of a `Deviation`.
    eager: list[float]
    # The truth, the candidate's error and the negative of eager's, as shares of `largest`.
    matrices: torch.Tensor
    shares: list[torch.Tensor]  # The candidate's relative error in each row, and in each column.


def measure(into: core.Measurement, sides: Sides, *, has_masks: bool) -> bool:
    """Returns whether the run's tensor equals the anchor."""
    own, anchor = sides.own, sides.anchor
    limit = _MASK_LIMITS.get(anchor.dtype, _USUAL_MASK_LIMIT) if has_masks else -math.inf
    is_image = own.dim() in (4, 5)
    sides = sides._replace(own=_real(own), anchor=_real(anchor))
    reading = _read(sides, is_image=is_image)
    is_equal = own.dtype == anchor.dtype and reading.gap == 0
    if not (reading.least > limit and reading.most < math.inf):
        is_equal = are_equal(own, anchor)
        ordinary = _ordinary_numbers(sides, limit)
        if ordinary is None:
            into.is_comparable = False
            return False
        reading = _read(ordinary, is_image=is_image)
    if reading.largest == 0:
        into.is_comparable = not reading.matrices[1].any()
        return is_equal
    if reading.shrink > 1:
        into.is_of_change, into.eps = True, into.eps * reading.shrink
    into.candidate, into.eager = core.Deviation(*reading.candidate), core.Deviation(*reading.eager)
    pairs = zip(reading.candidate, reading.eager, strict=True)
    if any(abs(one) > max(_HARMLESS * abs(other), into.eps / 4) for one, other in pairs):
        _add_outliers(into, reading, sides.own.movedim(1, -1).shape if is_image else None)
    return is_equal


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.dtype != other.dtype:
        return False
    if one.element_size() == 1 and one.is_floating_point():
        return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
    return torch.equal(one, other)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _type_for(sides: Sides) -> torch.dtype:
    is_double = torch.float64 in (sides.own.dtype, sides.anchor.dtype)
    return torch.float64 if is_double else torch.float32


def _ordinary_numbers(sides: Sides, limit: float) -> Sides | None:
    """With zeros for NaNs, infinities and mask values. Nothing unless both have the same ones."""
    own, anchor = sides.own.to(_type_for(sides)), sides.anchor.to(_type_for(sides))
    counts = (own > limit) & (own < math.inf)
    is_alike = (own == anchor) | (own.isnan() & anchor.isnan())
    is_alike |= (own <= limit) & (anchor <= limit) & (own.isinf() == anchor.isinf())
    if not torch.where(counts, (anchor > limit) & (anchor < math.inf), is_alike).all():
        return None
    residual = None if sides.residual is None else sides.residual.where(counts, 0)
    return Sides(own.where(counts, 0), residual, anchor.where(counts, 0), sides.before)


def _read(sides: Sides, *, is_image: bool) -> _Reading:
    """It waits for the device only once, which is slow where processes share a GPU."""
    own = sides.own
    shape = own.movedim(1, -1).shape if is_image else own.shape
    stack = own.new_empty((3, *shape), dtype=_type_for(sides))
    truth, candidate, eager = stack.movedim(-1, 2) if is_image else stack
    truth.copy_(own)
    candidate.copy_(sides.anchor)
    bounds = torch.aminmax(stack[:2])
    gap = vector_norm(candidate.sub_(truth), math.inf)
    if sides.residual is None:
        eager.zero_()
    else:
        truth.add_(eager.copy_(sides.residual))
        candidate.sub_(eager)
    shrink = gap.new_ones(()) if sides.before is None else _take_change(truth, sides.before)
    largest = vector_norm(truth, math.inf)
    # Squares then neither overflow nor vanish.
    matrices = stack.div_(largest.where(largest > 0, 1)).view(3, -1, shape[-1] if shape else 1)
    norms = [vector_norm(matrices, dim=dim) for dim in (2, 1)]
    # A short row may be near zero by chance, so its error is also held against the others.
    shares = [
        lines[1:] / lines[0].add(lines[0].mean(), alpha=matrices.shape[dim] ** -0.5)
        for lines, dim in zip(norms, (2, 1), strict=True)
    ]
    sums = [
        torch.stack([*bounds, gap, largest, shrink]),
        vector_norm(norms[0], dim=1),
        (matrices[1:] * matrices[0]).sum((1, 2)),
        *(lines.amax(1) for lines in shares),
    ]
    least, most, widest, greatest, smaller, size, *numbers = torch.cat(sums).tolist()
    size = size or 1
    of_candidate, of_eager = (
        [math.inf if math.isnan(n) else n for n in (error / size, sign * along / size**2, *worst)]
        for sign, (error, along, *worst) in ((1, numbers[0::2]), (-1, numbers[1::2]))
    )
    per_line = [lines[0] for lines in shares]
    return _Reading(
        least, most, widest, greatest, smaller, of_candidate, of_eager, matrices, per_line
    )


def _take_change(truth: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Puts the change in its place if that is smaller. Returns by how many times, or 1."""
    change = (truth - before.to(truth)).nan_to_num_(0, 0, 0)
    ratio = vector_norm(truth, dtype=torch.float64) / vector_norm(change, dtype=torch.float64)
    shrink: torch.Tensor = (
        ratio.nan_to_num_(1, 1).clamp_(1, torch.finfo(truth.dtype).max).to(truth.dtype)
    )
    torch.where(shrink > 1, change, truth, out=truth)
    return shrink


def _add_outliers(into: core.Measurement, reading: _Reading, image: torch.Size | None) -> None:
    """`image` is the tensor's shape with its channels last, if it has any."""
    truth, candidate, eager = reading.matrices
    rows, columns = (
        share > _OUTLYING * max(worst, into.eps / 4)
        for share, worst in zip(reading.shares, reading.eager[2:], strict=True)
    )
    into.rows = _outliers(rows, rows[:, None], candidate, truth)
    into.columns = _outliers(columns, columns[None, :], candidate, truth)
    usual = max(reading.eager[0], into.eps / 4)
    reach = (truth.abs() + truth.square().mean().sqrt()).mul_(usual).add_(eager.abs())
    elements = candidate.abs() > _OUTLYING * reach
    in_order = elements if image is None else elements.view(image).movedim(-1, 1)
    into.elements = _outliers(in_order.flatten(), elements, candidate, truth)


def _norm(tensor: torch.Tensor) -> float:
    return float(vector_norm(tensor, dtype=torch.float64))


def _outliers(
    chosen: torch.Tensor, where: torch.Tensor, error: torch.Tensor, truth: torch.Tensor
) -> core.Outliers:
    indices = chosen.nonzero().flatten()
    if len(indices) == 0:
        return core.Outliers()
    inside, expected = error.where(where, 0), truth.where(where, 0)
    size = _norm(expected)
    along = float((inside * expected).sum(dtype=torch.float64)) / size**2 if size else 0.0
    is_multiple = _norm(inside - along * expected) <= 0.1 * _norm(inside)
    return core.Outliers(
        indices=indices[:_INDICES_KEPT].tolist(),
        count=len(indices),
        share=len(indices) / len(chosen),
        rest=_norm(error - inside) / _norm(truth),
        factor=1 + along if is_multiple else None,
    )

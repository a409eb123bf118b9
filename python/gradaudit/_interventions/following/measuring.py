"""Reduces a tensor, its anchor and its wider value to the numbers that the core judges."""

import math
from collections.abc import Hashable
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

# In 16-bit state, elements that are smaller than so many typical changes all weigh the same.
_CHANGES = 4


class Sides(NamedTuple):
    own: torch.Tensor
    residual: torch.Tensor | None  # The wider result less `own`.
    anchor: torch.Tensor
    before: torch.Tensor | None  # Of state. Then its change is measured, if that is the smaller.
    is_image: bool
    has_masks: bool

    @property
    def is_weighted(self) -> bool:
        """Whether it is 16-bit state, whose elements are divided by their sizes."""
        return self.before is not None and self.before.element_size() == 2

    @property
    def form(self) -> Hashable:
        own, lacks = self.own, (self.residual is None, self.before is None)
        return own.shape, own.dtype, own.device, self.anchor.dtype, self.is_image, lacks


class _Reading(NamedTuple):
    least: float  # Of the run's tensor and the anchor.
    most: float
    gap: float  # The largest between them.
    largest: float  # Of the truth.
    shrink: float  # How many times smaller than the tensor its change is, if that is measured.
    candidate: list[float]  # The numbers of a `Deviation`.
    eager: list[float]
    number: int  # In its batch. The tensors below hold the whole batch, in their second dimension.
    # The truth, the candidate's error and the negative of eager's, as shares of `largest`.
    matrices: torch.Tensor
    shares: list[torch.Tensor]  # Those two errors in each row, and in each column.


def measure(into: core.Measurement, sides: Sides) -> bool:
    """Returns whether the run's tensor equals the anchor."""
    return measure_alike([(into, sides)])[0]


def measure_alike(batch: list[tuple[core.Measurement, Sides]]) -> list[bool]:
    """The same for tensors of one `form`, in as many kernels as one takes."""
    readings = _read([sides for _, sides in batch])
    return [_conclude(*one, reading) for one, reading in zip(batch, readings, strict=True)]


def _conclude(into: core.Measurement, sides: Sides, reading: _Reading) -> bool:
    own, anchor = sides.own, sides.anchor
    limit = _MASK_LIMITS.get(anchor.dtype, _USUAL_MASK_LIMIT) if sides.has_masks else -math.inf
    is_equal = own.dtype == anchor.dtype and reading.gap == 0
    if not (reading.least > limit and reading.most < math.inf):
        is_equal = are_equal(own, anchor)
        ordinary = _ordinary_numbers(sides, limit)
        if ordinary is None:
            into.is_comparable = False
            return False
        (reading,) = _read([ordinary])
    if reading.largest == 0:
        into.is_comparable = not reading.matrices[1, reading.number].any()
        return is_equal
    if reading.shrink > 1:
        into.is_of_change, into.eps = True, into.eps * reading.shrink
    into.candidate, into.eager = core.Deviation(*reading.candidate), core.Deviation(*reading.eager)
    pairs = zip(reading.candidate, reading.eager, strict=True)
    if any(abs(one) > max(_HARMLESS * abs(other), into.eps / 4) for one, other in pairs):
        _add_outliers(into, reading, own.movedim(1, -1).shape if sides.is_image else None)
    return is_equal


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.dtype != other.dtype:
        return False
    if one.element_size() == 1 and one.is_floating_point():
        return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
    return torch.equal(one, other)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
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
    return sides._replace(
        own=own.where(counts, 0), residual=residual, anchor=anchor.where(counts, 0)
    )


def _read(batch: list[Sides]) -> list[_Reading]:
    """Weighting favours the small elements, so such state is also read plainly, as a whole."""
    readings = _read_once(batch)
    if not batch[0].is_weighted:
        return readings
    wholes = _read_once([sides._replace(before=None) for sides in batch])
    return list(map(_worse_of, readings, wholes))


def _worse_of(change: _Reading, whole: _Reading) -> _Reading:
    """As shares of the change, whose scale it keeps."""

    def worse(own: list[float], other: list[float]) -> list[float]:
        pairs = zip(own, other, strict=True)
        error, _, *lines = (max(one, change.shrink * two) for one, two in pairs)
        return [error, own[1], *lines]

    return change._replace(
        candidate=worse(change.candidate, whole.candidate), eager=worse(change.eager, whole.eager)
    )


def _read_once(batch: list[Sides]) -> list[_Reading]:
    """It waits for the device only once, which is slow where processes share a GPU."""
    first, count = batch[0], len(batch)
    shape = first.own.movedim(1, -1).shape if first.is_image else first.own.shape
    stack = first.own.new_empty((3, count, *shape), dtype=_type_for(first))
    truth, candidate, eager = stack.movedim(-1, 3) if first.is_image else stack
    flat = stack.view(3, count, -1)
    truth.copy_(_stacked([sides.own for sides in batch]))
    candidate.copy_(_stacked([sides.anchor for sides in batch]))
    least, most = flat[:2].amin((0, 2)), flat[:2].amax((0, 2))
    candidate.sub_(truth)
    gap = vector_norm(flat[1], math.inf, dim=1)
    if residuals := [sides.residual for sides in batch if sides.residual is not None]:
        truth.add_(eager.copy_(_stacked(residuals)))
        candidate.sub_(eager)
    else:
        eager.zero_()
    if befores := [sides.before for sides in batch if sides.before is not None]:
        before = _stacked(befores)
        if first.is_weighted:
            sizes = _sizes_of_elements(truth, before)
            truth, candidate, eager = (part.div_(sizes) for part in (truth, candidate, eager))
            before = before / sizes
        shrink = _take_change(truth, before)
    else:
        shrink = gap.new_ones(count)
    largest = vector_norm(flat[0], math.inf, dim=1)
    flat.div_(largest.where(largest > 0, 1)[:, None])  # Squares then neither overflow nor vanish.
    matrices = stack.view(3, count, -1, shape[-1] if shape else 1)
    norms = [vector_norm(matrices, dim=dim) for dim in (3, 2)]
    shares = [
        lines[1:] / _sizes_of_lines(lines[0], matrices.shape[dim], is_weighted=first.is_weighted)
        for lines, dim in zip(norms, (3, 2), strict=True)
    ]
    sums = [
        torch.stack([least, most, gap, largest, shrink]),
        vector_norm(norms[0], dim=2),
        (flat[1:] * flat[0]).sum(2),
        *(lines.amax(2) for lines in shares),
    ]
    return [
        _unpacked(numbers, number, matrices, shares)
        for number, numbers in enumerate(torch.cat(sums).T.tolist())
    ]


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One alone may be huge, and is not copied."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _unpacked(
    sums: list[float], number: int, matrices: torch.Tensor, shares: list[torch.Tensor]
) -> _Reading:
    least, most, gap, largest, shrink, size, *numbers = sums
    size = size or 1
    of_candidate, of_eager = (
        [math.inf if math.isnan(n) else n for n in (error / size, sign * along / size**2, *worst)]
        for sign, (error, along, *worst) in ((1, numbers[0::2]), (-1, numbers[1::2]))
    )
    return _Reading(
        least, most, gap, largest, shrink, of_candidate, of_eager, number, matrices, shares
    )


def _sizes_of_lines(norms: torch.Tensor, length: int, *, is_weighted: bool) -> torch.Tensor:
    """What the error of each row, or of each column, is held against."""
    if is_weighted:  # Rounding then costs every line the same, however little it has changed.
        return norms.maximum(norms.square().mean(1, keepdim=True).sqrt())
    # A short line may be near zero by chance, so the others count too.
    return norms.add(norms.mean(1, keepdim=True), alpha=length**-0.5)


def _sizes_of_elements(truths: torch.Tensor, befores: torch.Tensor) -> torch.Tensor:
    """Divided by these, all elements round alike. Otherwise the rounding of the large ones would
    drown an update that the small ones hold well."""
    changes = (truths - befores).nan_to_num_(0, 0, 0).reshape(len(truths), -1)
    usual = vector_norm(changes, dim=1, dtype=torch.float64) / math.sqrt(changes.shape[1])
    usual = usual.to(truths.dtype).view(-1, *[1] * (truths.dim() - 1))
    sizes = truths.abs().fmax(befores.abs()).add_(usual, alpha=_CHANGES).nan_to_num_(1, 1)
    return sizes.clamp_min_(torch.finfo(befores.dtype).smallest_normal).masked_fill_(usual == 0, 1)


def _take_change(truths: torch.Tensor, befores: torch.Tensor) -> torch.Tensor:
    """Puts each change in its place if that is smaller. Returns by how many times, or 1."""
    truths = truths[..., None]  # A norm over no dimension would be one over all.
    changes = (truths - befores.to(truths)[..., None]).nan_to_num_(0, 0, 0)
    own_dims = tuple(range(1, truths.dim()))
    size, change = (
        vector_norm(tensors, dim=own_dims, keepdim=True, dtype=torch.float64)
        for tensors in (truths, changes)
    )
    ratio: torch.Tensor = size / change
    shrink = ratio.nan_to_num_(1, 1).clamp_(1, torch.finfo(truths.dtype).max).to(truths.dtype)
    torch.where(shrink > 1, changes, truths, out=truths)
    return shrink.flatten()


def _add_outliers(into: core.Measurement, reading: _Reading, image: torch.Size | None) -> None:
    """`image` is the tensor's shape with its channels last, if it has any."""
    truth, candidate, eager = reading.matrices[:, reading.number]
    rows, columns = (
        shares[0, reading.number] > _OUTLYING * max(worst, into.eps / 4)
        for shares, worst in zip(reading.shares, reading.eager[2:], strict=True)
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

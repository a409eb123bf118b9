"""Reduces a tensor, its anchor and its wider value to the numbers that the core judges."""

import math
from typing import NamedTuple

import torch

from gradaudit._native import core

_MASK_LIMITS = {torch.float16: -60000.0}
_USUAL_MASK_LIMIT = -5.4e8

# A row, column or element stands out if it is off by this many times eager's worst.
_OUTLYING = 8
_INDICES_KEPT = 256


class Sides(NamedTuple):
    """As real numbers of one type. The two errors are from `truth`."""

    truth: torch.Tensor
    candidate: torch.Tensor
    eager: torch.Tensor


def sides_of(
    own: torch.Tensor, residual: torch.Tensor | None, anchor: torch.Tensor, *, has_masks: bool
) -> Sides | None:
    """Nothing unless both have NaNs, infinities and mask values in the same places."""
    is_double = torch.float64 in (own.dtype.to_real(), anchor.dtype.to_real())
    limit = _MASK_LIMITS.get(anchor.dtype, _USUAL_MASK_LIMIT) if has_masks else -math.inf
    own, anchor = (
        (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).to(
            torch.float64 if is_double else torch.float32
        )
        for t in (own, anchor)
    )
    eager = torch.zeros_like(own) if residual is None else residual.to(own.dtype).neg()
    least, most = torch.aminmax(torch.stack([*torch.aminmax(own), *torch.aminmax(anchor)]))
    if not (least.item() > limit and most.item() < math.inf):
        counts = (own > limit) & (own < math.inf)
        is_alike = (own == anchor) | (own.isnan() & anchor.isnan())
        if has_masks:
            is_alike |= (own <= limit) & (anchor <= limit) & (own.isinf() == anchor.isinf())
        if not torch.where(counts, (anchor > limit) & (anchor < math.inf), is_alike).all():
            return None
        own, anchor, eager = (t.where(counts, 0) for t in (own, anchor, eager))
    return Sides(own - eager, (anchor - own).add_(eager), eager)


def measure(
    into: core.Measurement, sides: Sides, before: torch.Tensor | None, *, is_image: bool
) -> None:
    """With `before`, it is the change from that which is measured."""
    truth = sides.truth
    if before is not None:
        change = (truth - before).nan_to_num_(0, 0, 0)
        sizes = [_norm(truth), _norm(change)]
        if sizes[0] > sizes[1] > 0:
            truth, into.is_of_change, into.eps = (
                change,
                True,
                into.eps * (sizes[0] / sizes[1]),
            )
    largest = truth.abs().max().item()
    if largest == 0:
        into.is_comparable = not sides.candidate.any()
        return
    # Squares then neither overflow nor vanish.
    truth, candidate, eager = (
        _as_matrix(t, is_image=is_image) / largest for t in (truth, sides.candidate, sides.eager)
    )
    squares = truth.square()
    sizes_of = [_regular(squares.sum(1 - axis).sqrt_(), squares.shape[1 - axis]) for axis in (0, 1)]
    total = squares.sum()
    of_candidate, shares = _deviation(candidate, truth, total, sizes_of)
    of_eager, _ = _deviation(eager, truth, total, sizes_of)
    numbers, yardstick = torch.stack([of_candidate, of_eager]).nan_to_num(math.inf).tolist()
    into.candidate, into.eager = core.Deviation(*numbers), core.Deviation(*yardstick)
    if all(
        abs(one) <= max(abs(other), into.eps / 4)
        for one, other in zip(numbers, yardstick, strict=True)
    ):
        return
    rows, columns = (
        share > _OUTLYING * max(worst, into.eps / 4)
        for share, worst in zip(shares, yardstick[2:], strict=True)
    )
    into.rows = _outliers(rows, rows[:, None], candidate, truth)
    into.columns = _outliers(columns, columns[None, :], candidate, truth)
    usual = max(yardstick[0], into.eps / 4)
    reach = (truth.abs() + (total / truth.numel()).sqrt()).mul_(usual).add_(eager.abs())
    elements = candidate.abs() > _OUTLYING * reach
    in_order = (
        elements.view(sides.truth.movedim(1, -1).shape).movedim(-1, 1) if is_image else elements
    )
    into.elements = _outliers(in_order.flatten(), elements, candidate, truth)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _as_matrix(tensor: torch.Tensor, *, is_image: bool) -> torch.Tensor:
    tensor = tensor.movedim(1, -1) if is_image else tensor
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).contiguous()


def _regular(norms: torch.Tensor, length: int) -> torch.Tensor:
    """A short row may be near zero by chance, so its error is also held against the others."""
    return norms + norms.mean() / math.sqrt(length)


def _deviation(
    error: torch.Tensor, truth: torch.Tensor, total: torch.Tensor, sizes: list[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The four numbers of a `Deviation`, and the relative error of each row and each column."""
    squares = error.square()
    shares = [squares.sum(1 - axis).sqrt_() / sizes[axis] for axis in (0, 1)]
    numbers = [(squares.sum() / total).sqrt(), (error * truth).sum() / total]
    return torch.stack([*numbers, *(share.max() for share in shares)]), shares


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

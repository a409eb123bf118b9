"""Finds the rows, columns or elements of a gradient that look wrong, to be tried alone."""

from typing import NamedTuple

import torch

from gradaudit._native import core

_INDICES_KEPT = 256


class Part(NamedTuple):
    mask: torch.Tensor
    portion: core.Portion
    is_empty: bool


def matrix_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def described(mask: torch.Tensor) -> core.Portion:
    """As whole rows or columns, if it is."""
    matrix = matrix_of(mask)
    pattern, chosen = "elements", mask.flatten()
    if min(matrix.shape) > 1:
        for name, dim in (("columns", 0), ("rows", 1)):
            if torch.equal(matrix.all(dim), matrix.any(dim)):
                pattern, chosen = name, matrix.all(dim)
    indices = chosen.nonzero().flatten()
    return core.Portion(pattern, indices[:_INDICES_KEPT].tolist(), len(indices))


def empty_part(gradient: torch.Tensor) -> Part | None:
    """Its whole rows and columns of zeros, and any zeros at its end. Scattered ones are usual."""
    is_zero = matrix_of(gradient == 0)
    rows, columns = is_zero.all(1, keepdim=True), is_zero.all(0, keepdim=True)
    flat = is_zero.flatten()
    places = torch.arange(len(flat), device=flat.device)
    at_end = places > places.masked_fill(flat, -1).max()
    mask = rows | columns
    if not mask.any():
        mask = at_end
    return _part(mask.reshape(gradient.shape), is_empty=True)


def outlying_part(claimed: torch.Tensor, observed: torch.Tensor) -> Part | None:
    """They are the terms of a trial, for an input and a result of one shape. Where the function
    does not mix rows, each row's terms add up alike; so do the columns'."""
    gaps, sizes = matrix_of(claimed - observed), matrix_of(observed)
    for dim in (1, 0) if min(gaps.shape) > 1 else (0,):
        gap = gaps.sum(dim, keepdim=True).abs()
        size = sizes.sum(dim, keepdim=True).abs()
        usual = gap.flatten().kthvalue(max(gap.numel() * 9 // 10 - 1, 1)).values
        is_out = (gap > 8 * usual) & (gap > (size + size.mean()) / 6)
        if part := _part(is_out.expand_as(gaps).reshape(claimed.shape), is_empty=False):
            return part
    return None


def last_lines(result: torch.Tensor) -> torch.Tensor:
    """A mask of the last row and the last column, where a kernel's last block ends."""
    mask = torch.zeros(result.shape, dtype=torch.bool, device=result.device)
    if result.numel() > 0:
        matrix = matrix_of(mask)
        matrix[:, -1] = matrix.shape[1] > 1
        matrix[-1, :] |= matrix.shape[0] > 1
    return mask


def _part(mask: torch.Tensor, *, is_empty: bool) -> Part | None:
    is_proper = 0 < int(mask.count_nonzero()) < mask.numel()
    return Part(mask, described(mask), is_empty) if is_proper else None

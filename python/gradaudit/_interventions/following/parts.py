"""Splits an op on lists of tensors, since wider copies of a whole model would not fit in memory."""

from itertools import pairwise
from typing import Any

import torch

from gradaudit._interventions.following.kinds_of_ops import is_fused_update
from gradaudit._torch.ops import Call

_BYTES_OF_A_PART = 512 << 20


def in_parts(call: Call) -> list[Call]:
    """Calls whose results, joined, are its own."""
    is_on_each = call.name.startswith("_foreach_") or is_fused_update(call)
    if not (is_on_each and isinstance(call.args[0], list)):
        return [call]
    cuts, taken = [0], 0
    for position, tensor in enumerate(call.args[0]):
        if taken >= _BYTES_OF_A_PART:
            cuts.append(position)
            taken = 0
        taken += tensor.numel() * tensor.element_size()
    count = len(call.args[0])
    if len(cuts) == 1:
        return [call]

    def part_of(value: Any, part: slice) -> Any:
        is_for_each = isinstance(value, torch.Tensor) and value.shape == (count,)
        return value[part] if is_for_each or isinstance(value, list) else value

    return [
        Call(
            call.op,
            call.signature,
            tuple(part_of(value, part) for value in call.args),
            {key: part_of(value, part) for key, value in call.kwargs.items()},
        )
        for part in (slice(*ends) for ends in pairwise([*cuts, count]))
    ]

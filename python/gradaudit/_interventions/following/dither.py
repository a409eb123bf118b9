"""What another rounding could have added to a tensor."""

import torch

_PATTERNS = 1 << 16


class Dither:
    """Equal numbers get the same, since they round alike: their errors do not average out."""

    def __init__(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        table = torch.rand(_PATTERNS, generator=generator, dtype=torch.float32, device="cpu")
        self._tables = {table.device: table - 0.5}

    def of(self, tensor: torch.Tensor, eps: float) -> torch.Tensor:
        """At most half an ulp of the coarser of its own type and one with that `eps`."""
        if tensor.device not in self._tables:
            self._tables[tensor.device] = self._tables[torch.device("cpu")].to(tensor.device)
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        bits = tensor.float().view(torch.int32)
        shares = self._tables[tensor.device][(bits ^ (bits >> 16)) & (_PATTERNS - 1)]
        kind = torch.finfo(tensor.dtype)
        if eps > kind.eps:
            # An ulp is between half of eps and all of it, as a share of the number.
            return (wide * shares).mul_(0.75 * eps).nan_to_num_(0, 0, 0)
        # The gap to the next smaller magnitude, so that the sum still rounds to the same number.
        # Below a type's normal range, it shrinks no more.
        size = wide.abs().mul_(1 - kind.eps / 2).clamp_min_(kind.smallest_normal)
        ulp = size.frexp().exponent.to(wide.dtype).exp2_().mul_(0.49 * kind.eps)
        return ulp.mul_(shares).nan_to_num_(0, 0, 0)

"""The points at which a function is tried."""

import math

import torch

# The steps of a line go from -2 to this.
FARTHEST = 3

_MASK_LIMITS = {torch.float16: 60000.0}
_USUAL_MASK_LIMIT = 5e8


class Dice:
    """It leaves the program's generators alone."""

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def around_one(self, like: torch.Tensor) -> torch.Tensor:
        """From 0.5 to 1.5."""
        return self._uniform(like).add_(0.5)

    def signed(self, like: torch.Tensor) -> torch.Tensor:
        """The same, with either sign."""
        draws = self._uniform(like).mul_(2).sub_(1)
        return draws.add_(draws.sign(), alpha=0.5)

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(1)
        blank = like.new_empty(like.shape, dtype=wide_type(like))
        return blank.uniform_(generator=self._generators[like.device])


def wide_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(wide_type(tensor))


def nearby(tensor: torch.Tensor, dice: Dice) -> torch.Tensor:
    """A weight of all ones or all zeros hides faults, so it gets other values."""
    least, most = map(float, torch.aminmax(tensor))
    size = max(abs(least), abs(most))
    is_usual = most - least > 0.02 * size or (tensor.numel() == 1 and size not in (0, 1))
    if is_usual or not size < _mask_limit(tensor):
        return tensor
    # Not above what it was, which may be the end of its range.
    shares = dice.around_one(tensor).mul_(0.6)
    return (shares * (most if size else 0.2)).to(tensor.dtype)


def room_to_grow(tensor: torch.Tensor) -> float:
    """A power of two. Numbers of one sign may be rates or probabilities, and stay below 1."""
    least, most = map(float, torch.aminmax(tensor))
    room = (4 if least < 0 < most else 1) / (max(-least, most) or math.inf)
    return 2.0 ** min(math.floor(math.log2(room)), 20) if room >= 2 else 1


class Stepper:
    """Steps that are shares of each element, so none crosses 0. Each is a whole number of ulps and
    ends below the next power of two, so all points of a line are exact."""

    def __init__(self, tensor: torch.Tensor) -> None:
        kind = torch.finfo(tensor.dtype)
        self.start = widened(tensor)
        size = self.start.abs()
        is_fixed = ~(size < _mask_limit(tensor))
        if float(size.nan_to_num(0, 0).max()) == 1:
            is_fixed |= size == 1  # As a probability, it may not grow.
        self.size = size.masked_fill_(is_fixed, 0)
        top = size.clamp_min(kind.smallest_normal).frexp().exponent.to(size.dtype).exp2_()
        self._ulp = top * (kind.eps / 2)
        self._room = (top - size).div_(self._ulp).sub_(1).div_(FARTHEST).floor_()
        is_square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] > 1
        self._is_symmetric = is_square and torch.equal(tensor, tensor.mT)

    def along(self, direction: torch.Tensor, share: float) -> torch.Tensor:
        """No element of `direction` is above 2."""
        if self._is_symmetric:  # A factorisation reads only one half.
            direction = (direction + direction.mT) / 2
        ulps = (self.size / self._ulp).mul_(direction).mul_(share).round_()
        return ulps.clamp_(-self._room, self._room).mul_(self._ulp)

    def steepest(self, gradient: torch.Tensor) -> torch.Tensor:
        gains = (gradient * self.size).nan_to_num_(0, 0, 0)
        gains /= gains.abs().max().clamp_min(torch.finfo(gains.dtype).tiny)
        return gains.div_(gains.square().mean().sqrt()).nan_to_num_(0).clamp_(-2, 2)


def _mask_limit(tensor: torch.Tensor) -> float:
    return _MASK_LIMITS.get(tensor.dtype, _USUAL_MASK_LIMIT)

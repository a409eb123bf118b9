"""Notices updates that a script writes by hand, with no optimizer."""

import torch
from torch.nn import Module

from gradaudit._torch import internals

_SAMPLES = 256  # Of each parameter.


class OwnUpdates:
    """It looks at values, since a write through `.data` leaves no other trace."""

    def __init__(self, roots: list[Module]) -> None:
        self._roots = roots
        self._samples: dict[int, torch.Tensor] = {}

    def have_happened(self) -> bool:
        """Since the last call."""
        with internals.unobserved():
            before, self._samples = self._samples, self._take_samples()
            return any(
                not _same(before[key], now) for key, now in self._samples.items() if key in before
            )

    def _take_samples(self) -> dict[int, torch.Tensor]:
        samples = {}
        for parameter in (p for root in self._roots for p in root.parameters()):
            if parameter.requires_grad and type(parameter) is torch.nn.Parameter:
                values = parameter.detach().flatten()
                samples[id(parameter)] = values[:: max(1, len(values) // _SAMPLES)].clone()
        return samples


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A model that was moved or cast was not updated."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return True
    return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)

"""Tells quickly whether tensors are the ones seen before. Between steps, the GPU waits for it."""

import weakref
from collections.abc import Sequence

import torch


class Roster:
    """It keeps no tensor alive. A lazy parameter changes its type when it gets its values."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._seen = [
            (weakref.ref(tensor), type(tensor), tensor.requires_grad) for tensor in tensors
        ]

    def shows(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == len(self._seen) and all(
            same() is tensor and kind is type(tensor) and requires_grad == tensor.requires_grad
            for (same, kind, requires_grad), tensor in zip(self._seen, tensors, strict=True)
        )

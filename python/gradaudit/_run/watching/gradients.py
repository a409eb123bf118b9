"""Where a parameter's gradient gathers: `.grad`, or a framework's buffer such as `main_grad`."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import internals


class Gradients:
    def __init__(self, attribute: str, sites: Sites) -> None:
        self._attribute = attribute
        self._sites = sites
        self._handles: Any = WeakIdKeyDictionary()
        self.found = attribute == "grad"  # Whether any parameter has had the attribute.

    def of(self, leaf: torch.Tensor) -> torch.Tensor | None:
        """A parameter without the attribute, as in a plain reference loop, has its `.grad`."""
        buffer = getattr(leaf, self._attribute, None)
        self.found |= buffer is not None
        return leaf.grad if buffer is None else buffer

    def hook(self, leaf: torch.Tensor, name: str) -> None:
        self._sites.hook_leaf(leaf, name, Kind.PARAM_GRAD)
        if self._attribute == "grad":
            self._sites.hook_leaf(leaf, name, Kind.ACCUMULATED_GRAD)
        elif self._sites.probing and leaf.requires_grad and leaf not in self._handles:
            # The framework's own hook may run after any of ours, so wait for the backward's end.
            self._handles[leaf] = leaf.register_post_accumulate_grad_hook(
                lambda tensor: internals.after_backward(lambda: self._observe(tensor, name))
            )

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    def _observe(self, leaf: torch.Tensor, name: str) -> None:
        if (gradient := self.of(leaf)) is not None:
            self._sites.observe(gradient, name, Kind.ACCUMULATED_GRAD)

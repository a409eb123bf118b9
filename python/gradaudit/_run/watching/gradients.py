"""Where a parameter's gradient gathers: `.grad`, or a framework's buffer such as `main_grad`."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import compiler, internals


class Gradients:
    def __init__(self, attribute: str, sites: Sites) -> None:
        self._attribute = attribute
        self._sites = sites
        self._handles: Any = WeakIdKeyDictionary()  # A list for each leaf with Python hooks.
        self.found = attribute == "grad"  # Whether any parameter has had the attribute.
        self.are_compiled = False  # Whether compiled autograd is in use, which calls no C++ hook.

    def of(self, leaf: torch.Tensor) -> torch.Tensor | None:
        """A parameter without the attribute, as in a plain reference loop, has its `.grad`."""
        buffer = getattr(leaf, self._attribute, None)
        self.found |= buffer is not None
        return leaf.grad if buffer is None else buffer

    def hook(self, leaf: torch.Tensor, name: str) -> None:
        self._sites.hook_leaf(leaf, name, Kind.PARAM_GRAD)
        if self._attribute == "grad":
            self._sites.hook_leaf(leaf, name, Kind.ACCUMULATED_GRAD)
        is_due = self._sites.probing and leaf.requires_grad and not torch.nn.parameter.is_lazy(leaf)
        if not is_due or leaf in self._handles:
            return
        if self._attribute != "grad":
            # The framework's own hook may run after any of ours, so wait for the backward's end.
            self._handles[leaf] = [
                leaf.register_post_accumulate_grad_hook(
                    lambda tensor: internals.after_backward(lambda: self._observe(tensor, name))
                )
            ]
        elif self.are_compiled:
            self._hook_for_compiler(leaf, name)

    def unhook(self, leaf: torch.Tensor) -> None:
        self._sites.unhook_leaf(leaf)
        for handle in self._handles.pop(leaf, []):
            handle.remove()

    def close(self) -> None:
        for leaf in list(self._handles):
            self.unhook(leaf)

    def _hook_for_compiler(self, leaf: torch.Tensor, name: str) -> None:
        sites = self._sites

        def before_sum(gradient: torch.Tensor) -> None:
            if compiler.is_in_compiled_autograd():
                sites.observe(gradient, name, Kind.PARAM_GRAD)

        def after_sum(tensor: torch.Tensor) -> None:
            if compiler.is_in_compiled_autograd() and tensor.grad is not None:
                sites.observe(tensor.grad, name, Kind.ACCUMULATED_GRAD)

        self._handles[leaf] = [
            leaf.register_hook(before_sum),
            leaf.register_post_accumulate_grad_hook(after_sum),
        ]

    def _observe(self, leaf: torch.Tensor, name: str) -> None:
        if (gradient := self.of(leaf)) is not None:
            self._sites.observe(gradient, name, Kind.ACCUMULATED_GRAD)

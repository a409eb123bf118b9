"""Sends tensors to the audit's recorder."""

from typing import Any

import torch

from gradaudit import _tree
from gradaudit._leaves import LeafHooks
from gradaudit._native import core

Kind = core.Kind


class Sites:
    def __init__(self, tracer: core.Tracer, *, bare: bool) -> None:
        self._tracer = tracer
        self._leaves = LeafHooks(core.AUDIT_RECORDER)
        self._closed = False
        self.probed_names: set[str] = set()
        # False in a bare run, and in hooks that could not be removed when their run ended.
        self.probing = not bare

    def selects(self, name: str, kind: Kind) -> bool:
        return not self._closed and self._tracer.selects(name, kind)

    def observe(
        self, tensor: torch.Tensor, name: str, kind: Kind, unless: torch.Tensor | None = None
    ) -> None:
        if self.selects(name, kind) and not torch.nn.parameter.is_lazy(tensor):
            core.observe(tensor, name, kind, core.AUDIT_RECORDER, unless)

    def observe_all(self, value: Any, name: str, kind: Kind) -> None:
        for site, tensor in _tree.named_tensors(value, name):
            self.observe(tensor, site, kind)

    def observe_with_grad(self, tensor: torch.Tensor, name: str) -> None:
        self.observe(tensor, name, Kind.VALUE)
        if tensor.requires_grad and self.selects(name, Kind.GRAD):
            core.observe_grad(tensor, name, core.AUDIT_RECORDER)

    def probe(self, tensor: torch.Tensor, name: str) -> None:
        self.probed_names.add(name)
        if self.probing:
            self.observe_with_grad(tensor, name)
            if tensor.requires_grad and tensor.is_leaf:
                self.hook_leaf(tensor, name, Kind.GRAD)

    def hook_leaf(self, leaf: torch.Tensor, name: str, kind: Kind) -> None:
        if self.probing and self.selects(name, kind) and not torch.nn.parameter.is_lazy(leaf):
            self._leaves.attach(leaf, name, kind)

    def close(self) -> None:
        self._closed = True
        self.probing = False
        self._leaves.remove()

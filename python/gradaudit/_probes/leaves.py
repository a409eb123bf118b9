"""Keeps the C++ hooks on leaf tensors."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._native import core
from gradaudit._native.shims import shim


class LeafHooks:
    """One recorder's hooks. It keeps no tensor alive, which would hide a use of freed memory."""

    def __init__(self, recorder: int) -> None:
        self._recorder = recorder
        self._hooks: Any = WeakIdKeyDictionary()

    def attach(self, leaf: torch.Tensor, name: str, kind: core.Kind) -> None:
        """Does nothing if the tensor has this hook, or can have no gradient."""
        if not (leaf.is_floating_point() or leaf.is_complex()) or leaf.is_inference():
            return
        if leaf not in self._hooks:
            _claim_python_slots(leaf)
            self._hooks[leaf] = {}
        hooks = self._hooks[leaf]
        if (name, kind) not in hooks:
            hooks[name, kind] = shim.LeafHook(leaf, name, kind.value, self._recorder)

    def detach(self, leaf: torch.Tensor) -> None:
        self._hooks.pop(leaf, {}).clear()

    def remove(self) -> None:
        for hooks in self._hooks.values():
            hooks.clear()
        self._hooks.clear()


def _claim_python_slots(leaf: torch.Tensor) -> None:
    """The first Python hook of each sort drops those of C++, so let it come before ours."""
    wanted = leaf.requires_grad
    leaf.requires_grad_(True)  # A frozen parameter may be thawed later.
    leaf.register_hook(lambda _grad: None).remove()
    leaf.register_post_accumulate_grad_hook(lambda _leaf: None).remove()
    leaf.requires_grad_(wanted)

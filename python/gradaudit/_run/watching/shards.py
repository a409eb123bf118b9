"""Probes the gradients of DTensor parameters, of which a rank sees its own part."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._torch import internals


class Shards:
    """Under FSDP, autograd works on an unsharded stand-in, and only the reduced sum reaches the
    parameter. What a backward contributed to it is then `.grad` afterwards less `.grad` before."""

    def __init__(self, sites: Sites, *, with_contributions: bool) -> None:
        self._sites = sites
        self._with_contributions = with_contributions
        self._hooked: Any = WeakIdKeyDictionary()
        self._handles: dict[str, ExitStack] = defaultdict(ExitStack)  # By parameter.
        self._before: dict[str, torch.Tensor | None] = {}
        self.names: set[str] = set()
        self.hides_micro_batches = False

    def hook(self, leaf: torch.Tensor, name: str) -> None:
        self.names.add(name)
        if leaf in self._hooked or not (self._sites.probing and leaf.requires_grad):
            return
        self._hooked[leaf] = False
        observe = self._sites.observe
        self._handles[name].enter_context(
            leaf.register_hook(lambda g: observe(g, name, Kind.PARAM_GRAD))
        )
        self._handles[name].enter_context(
            leaf.register_post_accumulate_grad_hook(lambda tensor: self._after_sum(tensor, name))
        )

    def follow_stand_ins(self, module: torch.nn.Module, names: Any) -> None:
        """For the module's own parameters. `names` maps a leaf to its name."""
        if not self._with_contributions or not self.names:
            return
        for attribute, leaf in module.named_parameters(recurse=False):
            if self._hooked.get(leaf) is False:
                self._hooked[leaf] = True
                self._follow(module, attribute, leaf, names[leaf])

    def unhook(self, leaf: torch.Tensor, name: str) -> None:
        if self._hooked.pop(leaf, None) is not None:
            self._handles[name].close()

    def close(self) -> None:
        for handles in self._handles.values():
            handles.close()
        self._before.clear()

    def _follow(
        self, module: torch.nn.Module, attribute: str, leaf: torch.Tensor, name: str
    ) -> None:
        @internals.never_compiled
        def before_forward(_module: torch.nn.Module, _args: Any) -> None:
            stand_in = getattr(module, attribute)
            if stand_in not in self._hooked and stand_in.requires_grad:
                self._hooked[stand_in] = True
                self._handles[name].enter_context(
                    stand_in.register_hook(lambda _grad: self._before_sum(leaf, name))
                )

        self._handles[name].enter_context(module.register_forward_pre_hook(before_forward))

    def _before_sum(self, leaf: torch.Tensor, name: str) -> None:
        self.hides_micro_batches |= name in self._before
        self._before[name] = None if leaf.grad is None else internals.local_part(leaf.grad).clone()

    def _after_sum(self, leaf: torch.Tensor, name: str) -> None:
        if leaf.grad is None:
            return
        total = internals.local_part(leaf.grad)
        if name in self._before:
            before = self._before.pop(name)
            if before is not None and before.is_cuda:  # FSDP sums on a stream of its own.
                before.record_stream(torch.cuda.current_stream(before.device))
            self._sites.observe(total if before is None else total - before, name, Kind.PARAM_GRAD)
        self._sites.observe(total, name, Kind.ACCUMULATED_GRAD)

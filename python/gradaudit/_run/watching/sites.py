"""Sends tensors to the audit's recorder, from eager code and from code that Dynamo traces."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._probes.leaves import LeafHooks
from gradaudit._run.watching.layers import Layers
from gradaudit._run.watching.placer import Placer
from gradaudit._torch import internals, tree

_RECORDER = core.AUDIT_RECORDER
_PLAIN = (torch.Tensor, torch.nn.Parameter)

# Dynamo interprets each probe anew, and every call and attribute in it adds to the compile time.
_STRIDED = torch.strided
_ALIAS = torch.ops.aten.alias.default
_OBSERVE = torch.ops.gradaudit.observe.default
_OBSERVE_GRAD = torch.ops.gradaudit.observe_grad.default

# The ops return nothing, and would be dropped as dead code.
for _packet in (torch.ops.gradaudit.observe, torch.ops.gradaudit.observe_grad):
    torch.fx.node.has_side_effect(_packet)
    torch.fx.node.has_side_effect(_packet.default)


class Kind:
    """The core's kinds as plain numbers, which Dynamo can trace."""

    INPUT = core.Kind.INPUT.value
    VALUE = core.Kind.VALUE.value
    GRAD = core.Kind.GRAD.value
    PARAM_GRAD = core.Kind.PARAM_GRAD.value
    ACCUMULATED_GRAD = core.Kind.ACCUMULATED_GRAD.value
    FINAL_GRAD = core.Kind.FINAL_GRAD.value
    STATE = core.Kind.STATE.value
    SURVIVING_GRAD = core.Kind.SURVIVING_GRAD.value
    INPUT_GRAD = core.Kind.INPUT_GRAD.value
    OF_ACTIVATIONS = (INPUT, VALUE, GRAD, INPUT_GRAD)


# The sites of the run in progress. Traced code reaches them only through the three functions below,
# which Dynamo calls once and does not look into.
_current: list["Sites"] = []


@internals.constant_when_traced
def _can_probe(name: str, kind: int) -> bool:
    is_selected = any(sites.selects(name, kind) and not sites.follows_calls for sites in _current)
    return is_selected and not internals.is_under_transform()


@internals.constant_when_traced
def _declare(name: str) -> None:
    for sites in _current:
        sites.probed_names.add(name)


@internals.constant_when_traced
def _note_traced_call(name: str) -> None:
    for sites in _current:
        if sites.layers:
            sites.layers.note_call(name, is_traced=True)


def _readable(named: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    return [
        (name, tensor if type(tensor) in _PLAIN else internals.local_part(tensor))
        for name, tensor in named
        if type(tensor) in _PLAIN or not torch.nn.parameter.is_lazy(tensor)
    ]


class Sites:
    def __init__(
        self, tracer: core.Tracer, plan: core.RunPlan, layers: Layers | None, placer: Placer | None
    ) -> None:
        self.layers = layers
        self.placer = placer
        self._tracer = tracer
        self._leaves = LeafHooks(_RECORDER)
        self._closed = False
        self.probed_names: set[str] = set()
        self.storages: set[int] | None = None  # While it is a set, those of probed tensors join it.
        # False in a bare run, and in hooks that could not be removed when their run ended.
        self.probing = plan.role != core.Role.BARE
        self.has_input_grads = plan.probe_input_grads
        # Then it knows which module is running, and compiled code has no probes.
        self.follows_calls = plan.inquiry is not None
        # A run with protective copies is judged by its parameters' gradients and its state.
        self.probes_modules = not (plan.inquiry and plan.inquiry.protect)
        self._calls = threading.local()
        _current.append(self)

    @property
    def caller(self) -> str:
        """The innermost watched module that is running on this thread, if any."""
        return getattr(self._calls, "name", "")

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        outer, self._calls.name = self.caller, name
        try:
            yield
        finally:
            self._calls.name = outer

    def selects(self, name: str, kind: int) -> bool:
        return not self._closed and self._tracer.selects(name, kind)

    def observe(
        self, tensor: torch.Tensor, name: str, kind: int, unless: torch.Tensor | None = None
    ) -> None:
        if is_dynamo_compiling():
            if type(tensor) in _PLAIN and tensor.layout == _STRIDED and _can_probe(name, kind):
                _OBSERVE(tensor, name, kind, _RECORDER, unless)
        elif type(tensor) in _PLAIN:
            if self.storages is not None:
                self.storages.add(shim.storage_id(tensor))
            if not self._closed:
                shim.observe(tensor, name, kind, _RECORDER, unless)
        elif self.selects(name, kind) and not torch.nn.parameter.is_lazy(tensor):
            shim.observe(internals.local_part(tensor), name, kind, _RECORDER, unless)

    def observe_together(
        self,
        kinds: Mapping[int, Iterable[tuple[str, torch.Tensor]]],
        wait: Callable[[], None] | None = None,
    ) -> None:
        """With few kernels. Calls `wait` before it reads anything, and as late as it can."""
        if not self._closed:
            readable = [
                (kind, _readable(self.placed(named, kind))) for kind, named in kinds.items()
            ]
            shim.observe_together(readable, _RECORDER, wait)

    def placed(
        self, named: Iterable[tuple[str, torch.Tensor]], kind: int
    ) -> Iterable[tuple[str, torch.Tensor]]:
        """The same, once the core knows where each lies in a whole tensor."""
        if self.placer is None:
            return named
        named = list(named)
        for name, tensor in named:
            self.placer.place(name, kind, tensor)
        return named

    def observe_all(self, value: Any, name: str, kind: int) -> None:
        for site, tensor in tree.named_tensors(value, name):
            self.observe(tensor, site, kind)

    def observe_with_grad(self, tensor: torch.Tensor, name: str) -> None:
        self.observe(tensor, name, Kind.VALUE)
        if not tensor.requires_grad:
            return
        if is_dynamo_compiling():
            if type(tensor) in _PLAIN and tensor.layout == _STRIDED and _can_probe(name, Kind.GRAD):
                _OBSERVE_GRAD(tensor, name, Kind.GRAD, _RECORDER)
        elif type(tensor) not in _PLAIN and internals.is_distributed(tensor):
            if self.selects(name, Kind.GRAD):
                tensor.register_hook(lambda grad: self.observe(grad, name, Kind.GRAD))
        elif not self._closed:
            shim.observe_grad(tensor, name, Kind.GRAD, _RECORDER)

    def branch(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """A view for one module, so that its share of the tensor's gradient can be probed."""
        if not (
            type(tensor) is torch.Tensor
            and tensor.requires_grad
            and torch.is_grad_enabled()
            and tensor.layout == _STRIDED
            and not tensor.is_nested
            and _can_probe(name, Kind.INPUT_GRAD)
        ):
            return tensor
        view: torch.Tensor = _ALIAS(tensor)
        _OBSERVE_GRAD(view, name, Kind.INPUT_GRAD, _RECORDER)
        return view

    def note_call(self, name: str) -> None:
        if is_dynamo_compiling():
            _note_traced_call(name)
        elif self.layers:
            self.layers.note_call(name, is_traced=False)

    def probe(self, tensor: torch.Tensor, name: str) -> None:
        _declare(name)
        if self.probing:
            self.observe_with_grad(tensor, name)
            if not is_dynamo_compiling() and tensor.requires_grad and tensor.is_leaf:
                self.hook_leaf(tensor, name, Kind.GRAD)

    def hook_leaf(self, leaf: torch.Tensor, name: str, kind: int) -> None:
        if self.probing and self.selects(name, kind) and not torch.nn.parameter.is_lazy(leaf):
            self._leaves.attach(leaf, name, core.Kind(kind))

    def unhook_leaf(self, leaf: torch.Tensor) -> None:
        self._leaves.detach(leaf)

    def close(self) -> None:
        self._closed = True
        self.probing = False
        self._leaves.remove()
        _current.remove(self)

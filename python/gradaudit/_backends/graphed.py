"""The rules that the graph backends share: warm-up, static arguments and static results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

import torch

from gradaudit._backends.backend import Backend
from gradaudit._backends.buffers import FIXED_ARGUMENTS, arguments_of, fill, form_of, static_copy
from gradaudit._errors import NotCapturableError
from gradaudit._native import core
from gradaudit._torch import tree
from gradaudit._torch.graphs import Graphs


class Graph(Protocol):
    def replay(self) -> None: ...


class GraphBackend(Backend, ABC):
    def __init__(self, config: core.Config, device: torch.device, graphs: Graphs) -> None:
        super().__init__(config, device, graphs)
        self.inside_call = False
        self._first_names: WeakKeyDictionary[_Graphed, str] = WeakKeyDictionary()

    def capture(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        earlier = (first for old, first in self._first_names.items() if old.function == function)
        first_name = next(earlier, "")
        graphed = _Graphed(self, function, name)
        self._first_names[graphed] = first_name or name
        for listener in self.graphs.listeners:
            listener.function_captured(name, first_name)
        return graphed

    def warm_up(self, call: Callable[[], Any]) -> Any:
        return call()

    @abstractmethod
    def record(self, call: Callable[[], Any]) -> tuple[Graph, Any]:
        """Captures the call and replays it once. Returns the graph and the call's result."""


class _Graphed:
    def __init__(self, backend: GraphBackend, function: Callable[..., Any], name: str) -> None:
        self._backend = backend
        self._name = name
        self.function = function
        self._warm_ups_left = backend.config.warmup
        self._graph: Graph | None = None
        self._buffers: dict[str, torch.Tensor] = {}
        self._result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        is_nested = backend.inside_call or backend.graphs.capturing
        own: Literal["eagerly", "by replay"] = "eagerly" if self._warm_ups_left else "by replay"
        for listener in backend.graphs.listeners:
            listener.function_called(self._name, "nested" if is_nested else own)
        if is_nested:
            return self.function(*args, **kwargs)
        backend.inside_call = True
        try:
            return self._call(args, kwargs)
        finally:
            backend.inside_call = False

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._warm_ups_left > 0:
            self._warm_ups_left -= 1
            return self._backend.warm_up(lambda: self.function(*args, **kwargs))
        if self._graph is None:
            args, kwargs = tree.map_tensors((args, kwargs), static_copy)
            self._buffers = arguments_of(args, kwargs)
            self._graph, result = self._backend.record(lambda: self.function(*args, **kwargs))
            # The capture's autograd graph would keep AccumulateGrad nodes alive.
            self._result = tree.map_tensors(
                result, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad)
            )
        else:
            self._refresh(arguments_of(args, kwargs))
            self._graph.replay()
        return tree.map_tensors(self._result, _hand_out)

    def _refresh(self, arguments: dict[str, torch.Tensor]) -> None:
        for name in sorted(self._buffers.keys() | arguments.keys()):
            buffer, tensor = self._buffers.get(name), arguments.get(name)
            if buffer is tensor:
                continue
            if buffer is None or tensor is None or form_of(buffer) != form_of(tensor):
                raise NotCapturableError(
                    f"{name} was {form_of(buffer)} at the capture, and is {form_of(tensor)} now",
                    FIXED_ARGUMENTS,
                )
            if isinstance(buffer, torch.nn.Parameter):
                raise NotCapturableError(
                    f"{name} is another parameter than at the capture",
                    "capture one function for each parameter",
                )
            fill(buffer, tensor)


def _hand_out(static: torch.Tensor) -> torch.Tensor:
    if static.requires_grad:
        return _NoBackward.apply(static)  # type: ignore[no-any-return]
    return static.detach()


class _NoBackward(torch.autograd.Function):
    """Lets a result require a gradient, as it does in eager, and explains why it has none."""

    @staticmethod
    def forward(_context: Any, static: torch.Tensor) -> torch.Tensor:
        return static.detach()

    @staticmethod
    def backward(_context: Any, *_grads: Any) -> Any:
        raise NotCapturableError(
            "a backward outside the graph reached the result of a captured function",
            "move the backward into the captured function, or use make_graphed_callables",
        )

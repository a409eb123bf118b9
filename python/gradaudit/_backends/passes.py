"""A graph for a model's forward and one for its backward, within an eager loop."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch

from gradaudit._backends.buffers import arguments_of, fill, static_copy
from gradaudit._backends.graphed import Graph, GraphBackend
from gradaudit._errors import NotCapturableError
from gradaudit._torch import internals, tree

Gradients = Sequence[torch.Tensor | None]


class Passes:
    """What leaves them is a copy, so that no later replay overwrites what the loop holds."""

    def __init__(self, backend: GraphBackend, function: Callable[..., Any]) -> None:
        self._backend = backend
        self._function = function
        self._forward: Graph | None = None
        self._buffers: dict[str, torch.Tensor] = {}
        self._result: Any = None
        self._leaves: list[torch.Tensor] = []
        # For each choice of outputs that get a gradient: the graph, its buffers and its results.
        self._backwards: dict[tuple[bool, ...], tuple[Graph, list[torch.Tensor], Gradients]] = {}
        self.waiting: WeakSet[object] = WeakSet()  # Calls that may yet have a backward.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(args, kwargs)
        if self._forward is None:
            self._capture(*tree.map_tensors((args, kwargs), static_copy))
        else:
            for name, tensor in given.items():
                if self._buffers[name] is not tensor:
                    fill(self._buffers[name], tensor)
            self._forward.replay()
        originals = {id(self._buffers[name]): tensor for name, tensor in given.items()}
        inputs = [originals.get(id(leaf), leaf) for leaf in self._leaves]
        outputs = iter(_Replayed.apply(self, *inputs))
        return tree.map_tensors(self._result, lambda _: next(outputs))

    @property
    def outputs(self) -> list[torch.Tensor]:
        return tree.tensors(self._result)

    def backward(self, given: Gradients) -> Gradients:
        if torch.is_grad_enabled():
            raise _beyond_us("a backward with create_graph=True")
        choice = tuple(gradient is not None for gradient in given)
        gradients = [gradient for gradient in given if gradient is not None]
        if not gradients:
            return [None] * len(self._leaves)
        if choice in self._backwards:
            graph, buffers, results = self._backwards[choice]
            for buffer, gradient in zip(buffers, gradients, strict=True):
                fill(buffer, gradient)
            graph.replay()
        else:
            buffers = list(map(static_copy, gradients))
            outputs = [one for one, is_used in zip(self.outputs, choice, strict=True) if is_used]
            with internals.tensor_hooks_paused(self._leaves):  # The loop's backward runs them.
                graph, results = self._backend.record(
                    lambda: torch.autograd.grad(
                        outputs, self._leaves, buffers, retain_graph=True, allow_unused=True
                    )
                )
            self._backwards[choice] = graph, buffers, results
        return [None if result is None else result.clone() for result in results]

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._buffers = arguments_of(args, kwargs)
        torch.clear_autocast_cache()  # The graph must make its own casts of the weights.
        self._forward, self._result = self._backend.record(lambda: self._function(*args, **kwargs))
        torch.clear_autocast_cache()
        self._leaves = _leaves_of(self.outputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: Passes, *_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.passes = passes
        context.set_materialize_grads(False)
        passes.waiting.add(context)
        pairs = [(static.clone(), static.requires_grad) for static in passes.outputs]
        context.mark_non_differentiable(*(copy for copy, has_grad in pairs if not has_grad))
        return tuple(copy for copy, _ in pairs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        if not internals.is_graph_kept():
            context.passes.waiting.discard(context)
        return None, *context.passes.backward(gradients)


def _leaves_of(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    edges = (torch.autograd.graph.get_gradient_edge(one) for one in outputs if one.requires_grad)
    nodes: list[Any] = list(dict.fromkeys(edge.node for edge in edges))
    seen = {None, *nodes}
    for node in nodes:
        if node.name() == "CheckpointFunctionBackward":
            raise _beyond_us("checkpointing with use_reentrant=True")
        for later, _ in node.next_functions:
            if later not in seen:
                seen.add(later)
                nodes.append(later)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _beyond_us(what: str) -> NotCapturableError:
    return NotCapturableError(
        f"graphs of the model alone cannot hold {what}",
        "write the loop as a function of run, and pass its whole step to run.capture",
        is_of_emulation=True,
    )

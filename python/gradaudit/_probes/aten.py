"""`gradaudit.aten_graphs`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from gradaudit._errors import ConfigError
from gradaudit._torch import compiler, tree


@dataclass
class AtenGraphs:
    """What `gradaudit.aten_graphs` returns.

    `forward(*forward_inputs)` gives the results and what the backward needs. `backward` takes
    those, then the results' gradients, which are ones in `backward_inputs`, and gives a gradient or
    None for each forward input. It is None if no result requires a gradient.
    """

    forward: GraphModule
    forward_inputs: list[Any]
    backward: GraphModule | None = None
    backward_inputs: list[Any] = field(default_factory=list)


def aten_graphs(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    decompositions: Iterable[Any] | Mapping[Any, Callable[..., Any]] = (),
    partition: Literal["default", "min_cut"] = "default",
) -> AtenGraphs:
    """The forward and backward ATen graphs of a module or function, as torch.compile sees them.

    It runs both once, and leaves tensors, gradients and generators as they were.

    Args:
        decompositions: ops to replace by PyTorch's decompositions, such as
            `torch.ops.aten.native_layer_norm`, or a mapping from ops to your own.
        partition: "min_cut" recomputes cheap values in the backward, as Inductor does.
    """
    if partition not in ("default", "min_cut"):
        raise ConfigError(f"partition must be 'default' or 'min_cut'; got {partition!r}")
    if isinstance(args, torch.Tensor):
        args = (args,)
    runs: dict[str, tuple[GraphModule, list[Any]]] = {}
    originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_run(phase: str, graph: GraphModule, inputs: list[Any]) -> None:
        runs[phase] = graph, inputs
        if phase == "forward":
            originals.extend((tensor, tensor.detach().clone()) for tensor in tree.tensors(inputs))

    backend = compiler.aot_backend(on_run, _decomposition_table(decompositions), partition)
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        try:
            results = compiler.run_as_one_graph(lambda: fn(*args, **(kwargs or {})), backend)
            if "forward" not in runs:
                raise ConfigError("aten_graphs found no tensor operations in this call")
            _run_backward(tree.tensors(results), tree.tensors(runs["forward"][1]))
        finally:
            for tensor, original in originals:
                if not torch.equal(tensor, original):
                    tensor.data.copy_(original)
    return AtenGraphs(*runs["forward"], *runs.get("backward", ()))


def _run_backward(results: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
    results = [result for result in results if result.requires_grad]
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if results and inputs:
        seeds = [torch.ones_like(result) for result in results]
        torch.autograd.grad(results, inputs, seeds, allow_unused=True)


def _decomposition_table(wanted: Iterable[Any] | Mapping[Any, Any]) -> dict[Any, Any]:
    if isinstance(wanted, Mapping):
        return dict(wanted)
    table = {}
    for op in wanted if isinstance(wanted, Iterable) and not callable(wanted) else [wanted]:
        named = getattr(torch.ops.aten, op.removeprefix("aten."), op) if isinstance(op, str) else op
        found = compiler.decompositions_of(named)
        if not found:
            raise ConfigError(f"PyTorch has no decomposition of {op}")
        table.update(found)
    return table

"""What one ATen call reads, writes and is told."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gradaudit import _torch, _tree

# These launch no kernel.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

# These write all of `self` without reading it.
_FILLS = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}

# An argument's name, the position in its list or -1, and the tensor.
Operand = tuple[str, int, torch.Tensor]


@dataclass
class Call:
    op: _torch.OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.namespace, _, self.name = _torch.op_name(self.op).partition("::")

    def run(self) -> Any:
        result = self.op(*self.args, **self.kwargs)
        # On a CPU, nothing else would order a replay's next op or a probe behind a collective.
        is_collective = self.namespace in ("c10d", "_c10d_functional")
        is_blocking = is_collective and not any(word in self.name for word in ("send", "recv"))
        if is_blocking and not any(tensor.is_cuda for tensor in self.tensors()):
            _torch.wait_for_collective(result, is_functional=self.namespace != "c10d")
            # gloo copies its result out again on every wait, from a buffer that no replay fills.
            if self.namespace == "c10d" and "reduce_scatter" in self.name:
                return result[0], _torch.finished_work(result[0])
        return result

    @property
    def is_allocation(self) -> bool:
        return self.namespace == "aten" and self.name in _ALLOCATIONS

    @property
    def changes_only_shape(self) -> bool:
        return torch.Tag.inplace_view in self.op.tags

    def tensors(self) -> list[torch.Tensor]:
        return _tree.tensors([*self.args, *self.kwargs.values()])

    @cached_property
    def arguments(self) -> list[tuple[_torch.Parameter, Any]]:
        """Each parameter with its value, be it the default."""
        parameters = _torch.parameters(self.op)
        rest = [self.kwargs.get(each.name, each.default) for each in parameters[len(self.args) :]]
        return list(zip(parameters, [*self.args, *rest], strict=False))

    def reads(self) -> list[Operand]:
        takes_only_shape = self.name.endswith("_like") or self.name.startswith("new_")
        ignores_self = takes_only_shape or self.name in _FILLS or self.name == "lift_fresh"
        return [
            operand
            for parameter, value in self.arguments
            if not parameter.is_out and not (parameter.name == "self" and ignores_self)
            for operand in _operands(parameter.name, value)
        ]

    def writes(self) -> list[Operand]:
        """The arguments that it writes."""
        if self.namespace == "c10d" and self.name.endswith("_"):  # Their schemas do not say so.
            parameter, value = self.arguments[0]
            return _operands(parameter.name, value)
        if self.name == "all_gather_copy_in":  # Nor does that of FSDP's.
            return [operand for operand in self.reads() if operand[0] == "all_gather_output"]
        # Batch norm's schema does not own up to its running statistics.
        trains = "batch_norm" in self.name and "backward" not in self.name
        trains = trains and any(p.name == "training" and value for p, value in self.arguments)
        return [
            operand
            for parameter, value in self.arguments
            if parameter.is_written or (trains and parameter.name.startswith("running_"))
            for operand in _operands(parameter.name, value)
            if not self.changes_only_shape
        ]

    def is_new(self, results: list[torch.Tensor]) -> list[bool]:
        """For each result, whether it lies in no argument's memory."""
        given = {_torch.storage_id(tensor) for tensor in self.tensors()} - {None}
        return [_torch.storage_id(result) not in given for result in results]


def _operands(name: str, value: Any) -> list[Operand]:
    if isinstance(value, torch.Tensor):
        return [(name, -1, value)]
    items = value if isinstance(value, (list, tuple)) else []
    return [(name, i, item) for i, item in enumerate(items) if isinstance(item, torch.Tensor)]


class OpMode(_torch.TorchDispatchMode):
    """Hands every op to `handle`, on autograd's threads too."""

    supports_higher_order_operators = True

    @contextmanager
    def without_compiler(self) -> Iterator[None]:
        """Enters the mode. Code compiled with `fullgraph` raises in one unless it is made eager."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def handle(self, call: Call) -> Any:
        raise NotImplementedError

    def handle_higher_order(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Such as flex_attention. No mode sees the ops within it."""
        return op(*args, **kwargs)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if any(map(_torch.is_distributed_type, types)):
            return NotImplemented  # The DTensor turns it into local ops, which come back here.
        if not isinstance(func, _torch.OpOverload):
            return self.handle_higher_order(func, args, kwargs or {})
        return self.handle(Call(func, args, kwargs or {}))

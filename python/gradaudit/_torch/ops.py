"""Shows a run's ATen calls to the core."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradaudit._native.shims import shim
from gradaudit._torch import compiler, internals, tree


class Call(shim.Call):
    def __init__(
        self,
        op: internals.Op,
        signature: shim.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        if isinstance(op, internals.OpOverload):
            super().__init__(signature, args, kwargs)
        else:  # Such as flex_attention. No mode sees the ops within it.
            super().__init__(signature, (tree.tensors((args, kwargs)),), {})
        self.op, self.signature, self.args, self.kwargs = op, signature, args, kwargs

    def run(self) -> Any:
        result = self.op(*self.args, **self.kwargs)
        # On a CPU, nothing else would order a replay's next op or a probe behind a collective.
        if internals.can_wait_for(self) and not any(tensor.is_cuda for tensor in self.tensors()):
            return internals.wait_for_collective(self, result)
        return result


class OpMode(internals.TorchDispatchMode):
    """Hands every op to `handle`, on autograd's threads too."""

    supports_higher_order_operators = True
    skips_views = False  # They are half of a step's ops.
    is_idle = False  # Then it skips ATen's ops, but still waits for collectives.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Whether Dynamo may run in this mode."""
        return compiler.is_tracing_higher_order_op()

    @contextmanager
    def without_compiler(self) -> Iterator[None]:
        """Enters the mode. Code compiled with `fullgraph` raises in one unless it is made eager."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def handle(self, call: Call) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if any(map(internals.is_distributed_type, types)):
            return NotImplemented  # The DTensor turns it into local ops, which come back here.
        kwargs = kwargs or {}
        signature = internals.signature(func)
        if (
            signature is None
            or (self.skips_views and signature.is_view)
            or (self.is_idle and signature.namespace == "aten")
            or internals.is_traced(types)
        ):
            return func(*args, **kwargs)
        return self.handle(Call(func, signature, args, kwargs))


class HandingMode(OpMode):
    def __init__(self, handle: Callable[[Call], Any], *, skips_views: bool = False) -> None:
        super().__init__()
        self.skips_views = skips_views
        self.handle = handle  # type: ignore[method-assign, assignment]

"""The events of custom autograd functions and custom ops, and the private names behind them."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.function import BackwardCFunction, Function

from gradaudit._torch import internals
from gradaudit._torch.patching import patched

Arguments = tuple[Any, ...]

_OF_CUSTOM_OP = "GeneratedBackwardFor_"
_TORCHS_NAMESPACES = {"aten", "prim", "prims", "profiler", "inductor", "quantized", "gradaudit"}


class Custom(NamedTuple):
    """A class of autograd functions, as a user knows it."""

    name: str
    apply: Callable[..., Any]
    code: list[Any]  # Its backward and its forward, as far as they are Python's.
    is_compiled: bool = False
    is_torchs_own: bool = False


class FunctionListener:
    """It hears only of calls on real tensors. What it returns takes the arguments' place."""

    def forward_begins(
        self, custom: Custom, ctx: Any, args: Arguments, kwargs: dict[str, Any]
    ) -> Arguments:
        return args

    def forward_ended(self, custom: Custom, ctx: Any, result: Any) -> None:
        """Once `ctx` is filled."""

    def backward_begins(self, custom: Custom, ctx: Any, gradients: Arguments) -> Arguments:
        return gradients

    def backward_ended(self, custom: Custom, ctx: Any) -> None:
        pass


class Functions:
    """A name for `apply` may have been bound long ago, so a class is patched when autograd first
    makes a context for it. That comes just before it looks up the forward."""

    def __init__(self, listeners: list[FunctionListener]) -> None:
        self._listeners = listeners
        self._known: dict[type, Custom] = {}
        self._patches = ExitStack()
        self._thread = threading.local()  # With the context whose forward is due.

    @contextmanager
    def watching(self) -> Iterator[None]:
        backward = BackwardCFunction.apply

        def made(ctx: Any) -> None:
            is_real = not (internals.is_traced(()) or internals.is_under_transform())
            if is_real and torch.is_grad_enabled():
                self._patch(ctx._forward_cls)
                self._thread.due = ctx

        def applying(ctx: Any, *gradients: Any) -> Any:
            custom = self._known.get(ctx._forward_cls)
            if custom is None or internals.is_traced(()):
                return backward(ctx, *gradients)
            for listener in self._listeners:
                gradients = listener.backward_begins(custom, ctx, gradients)
            result = backward(ctx, *gradients)
            for listener in self._listeners:
                listener.backward_ended(custom, ctx)
            return result

        with self._patches as stack:
            making = stack.enter_context(internals.kept_uncompiled(made))
            stack.enter_context(patched(BackwardCFunction, "__init__", making))
            stack.enter_context(patched(BackwardCFunction, "apply", applying))
            yield

    def _patch(self, kind: Any) -> None:
        if kind in self._known:
            return
        custom = self._known[kind] = _describe(kind)
        forward, set_up = kind.forward, kind.setup_context
        takes_ctx = set_up is Function.setup_context

        @wraps(forward)
        def forwarding(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            ctx = vars(self._thread).pop("due", None)
            if ctx is None or not any(ctx.needs_input_grad):  # Or it is a base class's.
                return forward(*args, **kwargs)
            own = args[1:] if takes_ctx else args
            for listener in self._listeners:
                own = listener.forward_begins(custom, ctx, own, kwargs)
            result = forward(ctx, *own, **kwargs) if takes_ctx else forward(*own, **kwargs)
            if takes_ctx:
                self._end_forward(custom, ctx, result)
            return result

        @wraps(set_up)
        def setting_up(ctx: Any, inputs: Any, output: Any) -> Any:
            result = set_up(ctx, inputs, output)
            if not torch.compiler.is_compiling() and type(ctx) is kind._backward_cls:
                self._end_forward(custom, ctx, output)
            return result

        self._patches.enter_context(patched(kind, "forward", staticmethod(forwarding)))
        if not takes_ctx:
            self._patches.enter_context(patched(kind, "setup_context", staticmethod(setting_up)))

    def _end_forward(self, custom: Custom, ctx: Any, result: Any) -> None:
        for listener in self._listeners:
            listener.forward_ended(custom, ctx, result)


def custom_of(function: Any) -> Custom | None:
    """If it is the `apply` of a custom function."""
    kind = getattr(function, "__self__", None)
    return _describe(kind) if isinstance(kind, type) and issubclass(kind, Function) else None


def _describe(kind: Any) -> Custom:
    name = kind.__name__
    backward = kind.backward if kind.vjp is Function.vjp else kind.vjp
    code = [inspect.unwrap(part) for part in (backward, kind.forward)]
    if name.startswith(_OF_CUSTOM_OP):
        return _describe_op(kind, code[0])
    is_torchs = kind.__module__.startswith("torch.")
    is_compiled = is_torchs and name == "CompiledFunction"
    return Custom(name, kind.apply, code, is_compiled, is_torchs and not is_compiled)


def _describe_op(kind: Any, backward: Any) -> Custom:
    """`torch.library.register_autograd` makes a function of each op. One that takes lists gets a
    second `apply`, which flattens them."""
    around = inspect.getclosurevars(backward).nonlocals
    around = inspect.getclosurevars(around.get("orig_backward", backward)).nonlocals
    name = kind.__name__.removeprefix(_OF_CUSTOM_OP).removesuffix("_default")
    name = str(around.get("op", name)).removesuffix(".default")
    apply = vars(Function)["apply"].__get__(None, kind)
    own = getattr(around.get("info"), "_backward_fn", None)
    is_torchs = internals.is_collective(name)
    return Custom(name, apply, [inspect.unwrap(own)] if own else [], is_torchs_own=is_torchs)


def is_marked_dirty(ctx: Any, tensor: torch.Tensor) -> bool:
    return any(tensor is dirty for dirty in ctx.dirty_tensors or ())


def is_of_python(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


@contextmanager
def around_library_ops(
    around: Callable[[Custom, Arguments, dict[str, Any], Callable[[], Any]], Any],
) -> Iterator[None]:
    """For ops that torch does not bring, whose backward may be C++. `around` makes the call."""

    def wrap(call: Callable[..., Any], name_of: Callable[[Any], str]) -> Callable[..., Any]:
        def calling(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not torch.is_grad_enabled():
                return call(op, *args, **kwargs)
            name = name_of(op)
            space = name.partition("::")[0]
            is_torchs = space in _TORCHS_NAMESPACES or internals.is_collective(space)
            if is_torchs or internals.is_traced(()):
                return call(op, *args, **kwargs)
            custom = Custom(name.replace("::", "."), op, [])
            return around(custom, args, kwargs, lambda: call(op, *args, **kwargs))

        return calling

    of_packets = wrap(OpOverloadPacket.__call__, lambda packet: packet._qualified_op_name)
    with (
        patched(OpOverload, "__call__", wrap(OpOverload.__call__, internals.op_name)),
        patched(OpOverloadPacket, "__call__", of_packets),
    ):
        yield

"""The events of saved and recomputed tensors, and the private names behind them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint

from gradaudit._torch.internals import kept_uncompiled, next_node_number, number_of
from gradaudit._torch.patching import patched

# Told a tensor that is saved. It returns what will be told the tensor that the backward gets, and
# may put another in its place.
OnSave = Callable[[torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]


class _Packed(NamedTuple):
    tensor: torch.Tensor
    version: int
    on_use: Callable[[torch.Tensor], torch.Tensor]


@contextmanager
def on_saves(on_save: OnSave) -> Iterator[None]:
    """Hooks on saved tensors change a program in several ways, and this undoes each."""
    thread = threading.local()  # With the parameters that are being unpacked.
    disable = torch._C._autograd._saved_tensors_hooks_disable
    saved_tensors: Any = BackwardCFunction.saved_tensors

    def pack(tensor: torch.Tensor) -> _Packed:
        # A node must not own its result. An input stays itself, since `.data` may be set later.
        node = tensor.grad_fn
        is_result = node is not None and number_of(node) + 1 >= next_node_number()
        return _Packed(tensor.detach() if is_result else tensor, tensor._version, on_save(tensor))

    def unpack(packed: _Packed) -> torch.Tensor:
        if packed.tensor._version != packed.version:  # Autograd leaves that to the hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {packed.tensor._version}; expected version "
                f"{packed.version} instead"
            )
        tensor = packed.on_use(packed.tensor)
        if hasattr(thread, "unpacked") and tensor is packed.tensor and vars(tensor):
            thread.unpacked[tensor.data_ptr(), tensor.shape] = tensor
        return tensor

    def with_attributes(ctx: Any) -> tuple[Any, ...]:
        """A backward may look for one such as `main_grad`, which unpacking drops."""
        own = thread.unpacked = {}
        try:
            tensors: tuple[Any, ...] = saved_tensors.__get__(ctx)
        finally:
            vars(thread).pop("unpacked", None)
        if not own:
            return tensors
        return tuple(None if t is None else own.get((t.data_ptr(), t.shape), t) for t in tensors)

    def disabling(message: str, _fail_if_non_empty: bool = True) -> None:
        disable(message, False)  # torch.func would refuse to run.

    with (
        patched(BackwardCFunction, "saved_tensors", property(with_attributes)),
        patched(torch._C._autograd, "_saved_tensors_hooks_disable", disabling),
        kept_uncompiled(pack) as packing,
        kept_uncompiled(unpack) as unpacking,
        saved_tensors_hooks(packing, unpacking),
    ):
        yield


@contextmanager
def on_checkpoints(
    begin: Callable[[], tuple[OnSave, Callable[[], AbstractContextManager[None]]]],
) -> Iterator[None]:
    """For those that are not reentrant. `begin` is called as one starts, and also gives a context
    for its recompute."""
    hooks: Any = checkpoint._checkpoint_hook
    make = hooks.__init__

    def making(self: Any, frame: Any) -> None:
        make(self, frame)
        if torch.compiler.is_compiling():
            return
        on_save, around = begin()
        pack, unpack, recompute = self.pack_hook, self.unpack_hook, frame.recompute_fn

        def recomputing(*args: Any) -> Any:
            with ExitStack() as stack:
                stack.enter_context(around())
                return recompute(*args)

        def packing(tensor: torch.Tensor) -> Any:
            return pack(tensor), on_save(tensor)

        vars(packing).update(vars(pack))
        frame.recompute_fn = recomputing
        self.pack_hook = packing
        self.unpack_hook = lambda packed: packed[1](unpack(packed[0]))

    with patched(hooks, "__init__", making):
        yield

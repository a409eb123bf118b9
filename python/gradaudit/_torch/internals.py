"""Every private PyTorch name that the package uses, but for those in `compiler` and `settings`."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._compile import _disable_dynamo
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradaudit._native.shims import shim
from gradaudit._torch.patching import patched

__all__ = ["OpOverload", "TorchDispatchMode"]

Op = OpOverload | HigherOrderOperator

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FOLDER = str(Path(torch.__file__).parent) + "/"
_really_capturing = torch.cuda.graphs._cuda_isCurrentStreamCapturing  # type: ignore[attr-defined]
_STEP_WITH_HOOKS = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

BACKWARD_START = torch.autograd.graph._engine_run_backward.__code__


@functools.cache
def signature(op: Op) -> shim.Signature | None:
    """None for an op that the dispatcher lacks, such as asks a tensor subclass for its device."""
    if isinstance(op, HigherOrderOperator):
        return shim.Signature.of_higher_order(op.name())
    return shim.Signature.find(op._schema.name, op._schema.overload_name)


@functools.cache
def op_name(op: OpOverload) -> str:
    """Such as "aten::add_", without the overload."""
    return str(op._schema.name)


def is_traced(types: tuple[type, ...]) -> bool:
    """Whether a call with these tensor subclasses is only traced, on tensors without values."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or FakeTensor in types


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Whether it is zeros without memory, as forward-mode AD and some derivatives make."""
    return bool(tensor._is_zerotensor())


def has_values(tensor: torch.Tensor) -> bool:
    """Whether it is strided, and has memory. FSDP frees that of tensors which live on."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_plain and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


@contextmanager
def below_autograd() -> Iterator[None]:
    """Dispatches ops as they are dispatched in a mode: without autograd, versions or autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """No dispatch mode sees the ops within it, so they are neither taped nor jittered."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def dispatch_keys_restored() -> AbstractContextManager[None]:
    """A compiler that fails can leave keys on this thread, with which no op runs any more."""
    return cast(AbstractContextManager[None], torch._C._PreserveDispatchKeyGuard())


def is_really_capturing() -> bool:
    return torch.cuda.is_initialized() and bool(_really_capturing())


def answering_if_capturing(answer: Callable[[bool], bool]) -> AbstractContextManager[None]:
    """Replaces `is_current_stream_capturing`, however it was imported. `answer` is told whether
    torch itself is asking."""

    def ask() -> bool:
        return answer(sys._getframe(2).f_code.co_filename.startswith(_FOLDER))

    return patched(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", ask)


def hooks_of(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """Its own dicts of them, where it has any."""
    both: Any = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [{} if hooks is None else hooks for hooks in both]


def next_node_number() -> int:
    """Each thread counts the autograd nodes that it makes."""
    return int(torch._C._autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    """A leaf's node has the highest there is."""
    return int(node._sequence_nr())


def nodes_behind(roots: list[torch.Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [root.grad_fn for root in roots]
    visited: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in visited:
            visited.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def backward_number() -> int:
    """Of the one that is running, or else -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_number() != -1


def is_graph_kept() -> bool:
    """Whether the backward that is running has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


@contextmanager
def tensor_hooks_paused(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those of `register_hook`."""
    paused = [
        (one._backward_hooks, one._backward_hooks.copy()) for one in tensors if one._backward_hooks
    ]
    for hooks, _ in paused:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in paused:
            hooks.update(before)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the backward that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def after_backwards(callback: Callable[[], None]) -> Iterator[None]:
    """Calls it when any `backward` or `autograd.grad` has returned."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def running(*args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if not (is_in_backward() or torch.compiler.is_compiling()):
            callback()
        return result

    with patched(torch.autograd, "_engine_run_backward", never_compiled(running)):
        yield


@contextmanager
def before_backwards(callback: Callable[[list[torch.Tensor]], None]) -> Iterator[None]:
    """Tells it the tensors that any `backward` or `autograd.grad` starts from."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def running(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_traced(()):
            callback([root for root in roots if isinstance(root, torch.Tensor)])
        return run(roots, *args, **kwargs)

    with kept_uncompiled(running) as ours, patched(torch.autograd, "_engine_run_backward", ours):
        yield


def on_batches(change: Callable[[object, object, Any], Any]) -> AbstractContextManager[None]:
    """`change` is given a DataLoader's iterator, its dataset and a batch, and returns a batch."""
    take = _BaseDataLoaderIter.__next__

    def taking(iterator: _BaseDataLoaderIter) -> Any:
        return change(iterator, iterator._dataset, take(iterator))

    return patched(_BaseDataLoaderIter, "__next__", never_compiled(taking))


def own_parameters(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """As `named_parameters(recurse=False)` with the unset, and fast enough for every step."""
    return module._parameters.items()


def own_buffers(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    return module._buffers.items()


def lasting_buffers(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """Its own that are part of its state, and no scratch space."""
    scratch = module._non_persistent_buffers_set
    return [(name, buffer) for name, buffer in module._buffers.items() if name not in scratch]


def registered_as(module: torch.nn.Module, name: str) -> Any:
    """The child or the parameter of that name, if there is one."""
    child = module._modules.get(name)
    return module._parameters.get(name) if child is None else child


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def own_children(module: torch.nn.Module) -> Iterable[torch.nn.Module | None]:
    return module._modules.values()


def uses_batch_statistics(module: torch.nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def dropout_rate(module: torch.nn.Module) -> float:
    """Of what this module itself drops now, if it is one of torch's."""
    if isinstance(module, _DropoutNd):
        return module.p * module.training
    if isinstance(module, (torch.nn.MultiheadAttention, torch.nn.RNNBase)):
        return module.dropout * module.training
    return 0.0


def is_dispatch_plumbing(file: str) -> bool:
    return file.removeprefix(_FOLDER) in ("_ops.py", "_compile.py", "_dynamo/eval_frame.py")


def is_autograd_callback(frame: tuple[str, int]) -> bool:
    """Whether a backward calls Python through this frame for a reason other than a hook."""
    return frame[0].removeprefix(_FOLDER) in ("autograd/function.py", "utils/checkpoint.py")


def runs_hooks(file: str) -> bool:
    return file.removeprefix(_FOLDER) in ("nn/modules/module.py", "optim/optimizer.py")


def is_under_transform() -> bool:
    """Whether vmap or another transform of torch.func is running. Dynamo can trace this."""
    return torch._C._are_functorch_transforms_active()


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: _Function) -> _Function:
    """Dynamo leaves it alone, and is imported only when it is called."""
    return cast(_Function, _disable_dynamo(function))


@contextmanager
def kept_uncompiled(closure: _Function) -> Iterator[_Function]:
    """As `never_compiled`, which would leave a closure and all that it holds in a cycle."""
    try:
        yield never_compiled(closure)
    finally:
        vars(closure).clear()


class CompileCounts(NamedTuple):
    graphs: int = 0
    graph_breaks: int = 0
    skipped_cuda_graphs: int = 0


def compile_counts() -> CompileCounts:
    """Totals for the process."""
    if "torch._dynamo" not in sys.modules:
        return CompileCounts()
    counters = torch._dynamo.utils.counters
    return CompileCounts(
        counters["stats"]["unique_graphs"],
        sum(counters["graph_break"].values()),
        counters["inductor"]["cudagraph_skips"],
    )


def has_run_dynamo() -> bool:
    """Whether it has begun to compile anything in this process."""
    return "torch._dynamo" in sys.modules and torch._dynamo.convert_frame.FRAME_COUNTER > 0


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside what `torch.compile` returns for one; any other module itself."""
    inner: torch.nn.Module | None = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else inner


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any wrappers of torch.compile and DDP."""
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    inner = cast(torch.nn.Module, module.module) if is_ddp else uncompiled(module)
    return module if inner is module else unwrapped(inner)


def call_override(module: torch.nn.Module) -> Any:
    return vars(module).get("_compiled_call_impl")


def override_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Calls of the module go to `call`, as after `module.compile()`. Copies do not inherit it."""
    if call is None:
        del vars(module)["_compiled_call_impl"]
    else:
        vars(module)["_compiled_call_impl"] = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Runs the module's hooks and forward, whatever overrides its calls."""
    return module._call_impl


def is_torchs_own(module: torch.nn.Module) -> bool:
    """Whether the compiler or a tracer made it."""
    return type(module).__module__.startswith(("torch._", "torch.fx", "torch.jit"))


def has_other_ranks() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def own_rank() -> int:
    return torch.distributed.get_rank() if has_other_ranks() else 0


def launched_as() -> tuple[int, int]:
    """This process's rank and the number of ranks, also before a script has started its group."""
    dist = torch.distributed
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def is_distributed_type(kind: type) -> bool:
    """Whether it is DTensor, without importing that."""
    return hasattr(kind, "_local_tensor")


def is_distributed(tensor: torch.Tensor) -> bool:
    return is_distributed_type(type(tensor))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor; any other tensor itself."""
    if not is_distributed(tensor):
        return tensor
    local: Any = cast(Any, tensor)._local_tensor
    return cast(torch.Tensor, local.wait() if hasattr(local, "trigger_wait") else local)


def parts_of(tensor: Any) -> list[tuple[str, torch.Tensor]]:
    """The tensors within a wrapper subclass, each with what it adds to the name."""
    if hasattr(tensor, "trigger_wait"):  # The result of a collective.
        return [("", tensor.trigger_wait())]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    inner = {
        name: part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)
    }
    forms = [(part.shape, part.dtype) for part in inner.values()]
    is_itself = forms == [(tensor.shape, tensor.dtype)]
    return [("" if is_itself else f"[{name}]", part) for name, part in inner.items()]


shim.set_subclass_reader(parts_of)


def is_collective(namespace: str) -> bool:
    return namespace.lstrip("_").startswith(("c10d", "dtensor", "fsdp"))


def can_wait_for(call: shim.Call) -> bool:
    """Whether it is a collective. A send or a receive may need the rank's next call to end."""
    is_of_ranks = call.namespace in ("c10d", "_c10d_functional")
    return is_of_ranks and not any(word in call.name for word in ("send", "recv"))


def wait_for_collective(call: shim.Call, result: Any) -> Any:
    """Takes what its op returned, and gives what the caller should get."""
    is_functional = call.namespace != "c10d"
    c10d: Any = torch._C._distributed_c10d
    for part in result if isinstance(result, (tuple, list)) else [result]:
        if isinstance(part, torch.ScriptObject):
            c10d.Work.unbox(part).wait()
        elif is_functional and type(part) is torch.Tensor:
            torch.ops._c10d_functional.wait_tensor(part)
    if is_functional or "reduce_scatter" not in call.name:
        return result
    # gloo copies its result out again on every wait, from a buffer that no replay fills.
    future: Any = torch.futures.Future()
    future.set_result(result[0])
    return result[0], c10d._create_work_from_future(future).boxed()


def in_place_of_new_groups(make: Callable[..., Any]) -> AbstractContextManager[None]:
    """Of each process group, the default one too, under whatever name a script imported it."""
    return patched(torch.distributed.distributed_c10d, "_new_process_group_helper", make)


def default_store(prefix: str) -> Any:
    """The default process group's store, with keys of our own."""
    store = torch.distributed.distributed_c10d._get_default_store()
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def uncompiled_path(path: str) -> str:
    """A name from `named_modules` as it would be if no module were compiled."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def stepping_optimizers() -> list[torch.optim.Optimizer]:
    """Of each `step()` that is in progress on this thread, the innermost first. Dynamo leaves their
    frames as they are, since a hook that it may not trace is called in a loop there."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _STEP_WITH_HOOKS:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found


def before_health_checks(
    check: Callable[[torch.optim.Optimizer], None],
) -> AbstractContextManager[None]:
    """An optimizer that can be captured only with `capturable=True` makes one in each `step()`."""
    return patched(
        torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda self: check(self)
    )


def on_replicas(change: Callable[[torch.nn.Module], None]) -> AbstractContextManager[None]:
    """`nn.DataParallel` copies a module's attributes into each replica."""
    replicate = torch.nn.Module._replicate_for_data_parallel

    def replicating(module: torch.nn.Module) -> Any:
        replica = replicate(module)
        change(replica)
        return replica

    return patched(torch.nn.Module, "_replicate_for_data_parallel", replicating)


def around_scripting(
    context: Callable[[torch.nn.Module], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """For each module that `torch.jit.script` reads."""
    from torch.jit import _recursive

    create = _recursive.create_script_module

    def creating(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        with context(module):
            return create(module, *args, **kwargs)

    return patched(_recursive, "create_script_module", creating)


def run_hook_last(optimizer: torch.optim.Optimizer, hook_id: int) -> None:
    optimizer._optimizer_step_pre_hooks.move_to_end(hook_id)  # type: ignore[attr-defined]


def abandon_pool(device: int, pool: Any) -> None:
    """Ends the allocators' part in a capture that failed, where PyTorch has not."""
    with suppress(RuntimeError):
        shim.end_pinned_allocation_to_pool(pool)
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)

"""The private names of torch.compile, as `internals` holds those of the rest of PyTorch.

Dynamo takes seconds to import, so each function imports it.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from itertools import pairwise
from typing import Any, cast
from weakref import WeakSet

import torch
from torch.fx import GraphModule

from gradaudit._errors import ConfigError
from gradaudit._torch import internals
from gradaudit._torch.patching import patched

# Each probe has its own name, so code that many modules share is compiled for each of them.
_RECOMPILES_WITH_PROBES = 4096

# Told "forward" or "backward", the graph and its inputs, before each run of a graph.
OnRun = Callable[[str, GraphModule, list[Any]], None]


def backends_error(error: BaseException) -> BaseException | None:
    """What a compile backend raised, if `error` is Dynamo's wrapper of that."""
    return getattr(error, "inner_exception", None)


def missing_tool(error: BaseException) -> str | None:
    """What the machine lacks, if that is why the compiler raised."""
    error = backends_error(error) or error
    kind, text = type(error).__name__, str(error)
    if kind == "InvalidCxxCompiler" or "Failed to find C" in text:  # The words are Triton's.
        return "a C and C++ compiler, such as gcc and g++"
    if "Python.h: No such file" in text or "'Python.h' file not found" in text:
        return "Python's headers"
    return {"TritonMissing": "Triton", "GPUTooOldForTriton": "a GPU that Triton supports"}.get(kind)


def is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def load(*, with_inductor: bool = False) -> None:
    """Imports what every run needs."""
    import torch._dynamo
    import torch._inductor.config

    if with_inductor:
        import torch._inductor.compile_fx  # noqa: F401


@contextmanager
def settings_for_audit(*, probed: bool) -> Iterator[None]:
    import torch._dynamo

    if internals.has_run_dynamo():  # A reset imports Inductor, and starts CUDA's driver.
        torch.compiler.reset()
    with ExitStack() as stack:
        stack.enter_context(_tracing_as_in_eager())
        if probed:
            limits = ("recompile_limit", "accumulated_recompile_limit")
            stack.enter_context(
                torch._dynamo.config.patch(dict.fromkeys(limits, _RECOMPILES_WITH_PROBES))
            )
            stack.enter_context(_device_of_probes())
        yield


@contextmanager
def set_aside() -> Iterator[None]:
    """Compiled code runs eagerly meanwhile, and is kept."""
    with torch.compiler.set_stance("force_eager"), _tracing_as_in_eager():
        yield


@contextmanager
def drawing_as_eager() -> Iterator[None]:
    import torch._dynamo
    import torch._inductor.config

    with (
        torch._inductor.config.patch(fallback_random=True),
        torch._dynamo.config.patch(use_numpy_random_stream=True),
        _eager_order_of_draws() if torch.__version__ < "2.13" else nullcontext(),
    ):
        yield


def without_cuda_graphs() -> AbstractContextManager[None]:
    """For Inductor's, whatever mode the program asks for."""
    entry = torch._TorchCompileInductorWrapper
    compile_graph = entry.__call__

    def compiling(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        with patched(wrapper, "config", wrapper.config | {"triton.cudagraphs": False}):
            return compile_graph(wrapper, *args, **kwargs)

    return patched(entry, "__call__", compiling)


def draws_as_eager() -> bool:
    """Whether Inductor is set to keep eager's random numbers."""
    import torch._inductor.config

    return bool(torch._inductor.config.fallback_random)


def inductor_settings() -> dict[str, Any]:
    """Those that differ from their defaults."""
    import torch._inductor.config

    config: Any = torch._inductor.config
    return dict(config._get_dict(skip_default=True))


def determinism_restored() -> AbstractContextManager[Any]:
    """Inductor has a setting of its own, which `torch.use_deterministic_algorithms` overwrites."""
    import torch._inductor.config

    config: Any = torch._inductor.config
    return cast(AbstractContextManager[Any], config.patch(deterministic=config.deterministic))


def before_compiles(callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls it before Dynamo notes the global state that a frame's code will be guarded on."""
    from torch._dynamo.convert_frame import ConvertFrameAssert

    convert = ConvertFrameAssert.__call__

    def converting(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing_higher_order_op():
            callback()
        return convert(*args, **kwargs)

    return patched(ConvertFrameAssert, "__call__", converting)


def on_compiled_autograd(callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls it whenever compiled autograd is turned on."""
    from torch._dynamo import compiled_autograd

    enable = compiled_autograd._enable

    def enabling(*args: Any, **kwargs: Any) -> Any:
        callback()
        return enable(*args, **kwargs)

    return patched(compiled_autograd, "_enable", enabling)


def is_in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def _tracing_as_in_eager() -> AbstractContextManager[None]:
    """Even in eager, Dynamo traces the functions that `torch.cond` and `flex_attention` take, to
    find the tensors that they close over. No stance may stop that, and it is not compiled code."""
    from torch._dynamo import eval_frame
    from torch._dynamo.utils import counters
    from torch._higher_order_ops import utils

    set_up_tracing = utils._set_compilation_env

    @contextmanager
    def tracing() -> Iterator[None]:
        graphs = counters["stats"]["unique_graphs"]
        try:
            with patched(eval_frame, "_stance", eval_frame.DynamoStance()), set_up_tracing():
                yield
        finally:
            counters["stats"]["unique_graphs"] = graphs

    return patched(utils, "_set_compilation_env", tracing)


def is_tracing_higher_order_op() -> bool:
    from torch._higher_order_ops.utils import _in_hop_compile

    return _in_hop_compile()


def _eager_order_of_draws() -> AbstractContextManager[None]:
    """Before torch 2.13, Inductor reorders random ops even under `fallback_random`, as in the two
    halves of an nn.Transformer, may lay out a dropout's mask in another order, and draws RReLU's
    slopes in its own way."""
    entry = torch._TorchCompileInductorWrapper
    compile_graph = entry.__call__

    def compile_in_order(*args: Any, **kwargs: Any) -> Any:
        with _inductor_keeping_draws():  # Only now, since Inductor takes seconds to import.
            return compile_graph(*args, **kwargs)

    return patched(entry, "__call__", compile_in_order)


@contextmanager
def _inductor_keeping_draws() -> Iterator[None]:
    from torch._inductor import decomposition, lowering, scheduler
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.virtualized import V

    find_dependencies = scheduler.Scheduler.compute_dependencies
    reorder = post_grad.reorder_for_locality

    def draws(op: Any) -> bool:
        signature = internals.signature(op) if isinstance(op, internals.OpOverload) else None
        return signature is not None and signature.is_random

    def chain_draws(schedule: Any) -> None:
        nodes = [n for n in schedule.nodes if draws(getattr(n.node, "op_overload", None))]
        for earlier, later in pairwise(nodes):
            V.graph.additional_buffer_deps[later.get_name()].update(earlier.get_buffer_names())
        find_dependencies(schedule)

    def reorder_without_draws(graph: torch.fx.Graph) -> None:
        if sum(draws(node.target) for node in graph.nodes) < 2:
            reorder(graph)

    mask_layout = {torch.ops.aten.native_dropout.default: lowering.constrain_to_fx_strides}
    layouts = lowering._maybe_layout_constraints | mask_layout
    decompositions = dict(decomposition.decompositions)
    decompositions.pop(torch.ops.aten.rrelu_with_noise_functional.default, None)
    with (
        patched(scheduler.Scheduler, "compute_dependencies", chain_draws),
        patched(post_grad, "reorder_for_locality", reorder_without_draws),
        patched(lowering, "_maybe_layout_constraints", layouts),
        patched(decomposition, "decompositions", decompositions),
        patched(lowering, "decompositions", decompositions),
        _graphs_cached_apart(),
    ):
        yield


@contextmanager
def _graphs_cached_apart() -> Iterator[None]:
    """A kernel's best block sizes are still found under the user's own tag. The compiler's workers
    store them there, so each run would otherwise time its kernels again, and might pick others."""
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    config: Any = torch.compiler.config
    tag, key_of = config.cache_key_tag, AutotuneCache._prepare_key

    def users_key(*args: Any) -> str:
        with config.patch(cache_key_tag=tag):
            return key_of(*args)

    with (
        config.patch(cache_key_tag=f"{tag}gradaudit"),
        patched(AutotuneCache, "_prepare_key", staticmethod(users_key)),
    ):
        yield


def _device_of_probes() -> AbstractContextManager[None]:
    """Between streams, AOTAutograd takes a node's device from its result, and probes have none."""
    from torch._functorch._aot_autograd import streams

    get_device = getattr(streams, "get_device", None)
    if get_device is None:
        return nullcontext()

    def of_node(node: torch.fx.Node) -> Any:
        is_probe = getattr(node.target, "namespace", None) == "gradaudit"
        return get_device(node.args[0] if is_probe else node)

    return patched(streams, "get_device", of_node)


@contextmanager
def on_compiles(begin: Callable[[], None], end: Callable[[], None]) -> Iterator[None]:
    """`begin` is called before Dynamo looks at anything."""
    from torch._dynamo.callback import callback_handler

    def then(run_callbacks: Callable[[Any], None], ours: Callable[[], None]) -> Any:
        def running(arguments: Any) -> None:
            run_callbacks(arguments)
            ours()

        return running

    # torch.compiler.reset() would remove callbacks that were registered.
    handler = callback_handler
    with (
        patched(handler, "run_start_callbacks", then(handler.run_start_callbacks, begin)),
        patched(handler, "run_end_callbacks", then(handler.run_end_callbacks, end)),
    ):
        yield


@contextmanager
def without_wrappers() -> Iterator[None]:
    """`torch.compile` gives a module back as it is. What a script does to cope with the wrapper
    still works: it may read `._orig_mod`, and load keys that have that in them."""
    compile_ = torch.compile
    load = torch.nn.Module.load_state_dict
    compiled: WeakSet[torch.nn.Module] = WeakSet()

    @wraps(compile_)
    def compiling(model: Any = None, **settings: Any) -> Any:
        if not isinstance(model, torch.nn.Module):
            return compile_(model, **settings)
        compiled.add(model)
        return model

    def inner(module: torch.nn.Module) -> torch.nn.Module:
        # `hasattr` must not find it, or code that unwraps all layers would never end.
        caller = sys._getframe(1)
        if module not in compiled or "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]]:
            raise AttributeError
        return module

    @wraps(load)
    def loading(module: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        is_wrapped = any(part in compiled for part in module.modules())
        if is_wrapped and any("_orig_mod." in key for key in state_dict):
            state_dict = {internals.uncompiled_path(k): v for k, v in state_dict.items()}
        return load(module, state_dict, *args, **kwargs)

    with (
        patched(torch, "compile", compiling),
        patched(torch.nn.Module, "_orig_mod", property(inner)),
        patched(torch.nn.Module, "load_state_dict", loading),
    ):
        yield


def on_graph_runs(on_run: Callable[[object, str], None]) -> AbstractContextManager[None]:
    """For what is compiled meanwhile. Before each run of a graph, `on_run` is told a key of that
    graph, and the name of the backend that compiled it."""
    from torch._dynamo.output_graph import OutputGraph

    compile_graph = OutputGraph.call_user_compiler

    def compile_observed(output: Any, *args: Any, **kwargs: Any) -> Any:
        compiled: Any = compile_graph(output, *args, **kwargs)
        if is_tracing_higher_order_op():
            return compiled
        key, backend = object(), getattr(output.compiler_fn, "__name__", "unnamed")

        def run(*inputs: Any) -> Any:
            on_run(key, backend)
            return compiled(*inputs)

        return run

    return patched(OutputGraph, "call_user_compiler", compile_observed)


def on_graph_breaks(
    on_break: Callable[[list[tuple[str, int]], str], None],
) -> AbstractContextManager[None]:
    """`on_break` is told the traced files and lines, innermost first, and the reason."""
    from torch._dynamo.exc import Unsupported

    count = Unsupported.add_to_stats

    def counting(error: Any, category: str = "unimplemented") -> None:
        count(error, category)
        if category == "graph_break":
            frames = [(frame.filename, frame.lineno) for frame in reversed(error.real_stack)]
            on_break(frames, error.msg.strip().partition("\n")[0])

    return patched(Unsupported, "add_to_stats", counting)


def aot_backend(
    on_run: OnRun, decompositions: dict[Any, Any] | None = None, partition: str = "default"
) -> Callable[..., Any]:
    """A backend that runs AOTAutograd's graphs as they are."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import partitioners
    from torch._functorch._aot_autograd.utils import make_boxed_func

    def compiler_of(phase: str) -> Callable[..., Any]:
        def compile_graph(graph: GraphModule, _examples: Any) -> Any:
            def run(*inputs: Any) -> Any:
                on_run(phase, graph, list(inputs))
                return graph(*inputs)

            return make_boxed_func(run)

        return compile_graph

    min_cut = partitioners.min_cut_rematerialization_partition
    backend: Callable[..., Any] = aot_autograd(
        fw_compiler=compiler_of("forward"),
        bw_compiler=compiler_of("backward"),
        decompositions=decompositions or {},
        partition_fn=min_cut if partition == "min_cut" else partitioners.default_partition,
    )
    return backend


def decompositions_of(op: Any) -> dict[Any, Any]:
    from torch._decomp import get_decompositions

    is_op = isinstance(op, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return dict(get_decompositions([op])) if is_op else {}


def run_as_one_graph(call: Callable[[], Any], backend: Callable[..., Any]) -> Any:
    from torch._dynamo.exc import Unsupported, UserError

    def root() -> Any:
        return call()

    root.__code__ = root.__code__.replace()  # Dynamo caches by code, and limits recompiles by it.
    try:
        return torch.compile(root, backend=backend, fullgraph=True, dynamic=False)()
    except (Unsupported, UserError) as error:
        raise ConfigError(
            "this call is not one graph: there is a graph break. Ask for the parts on each side of "
            f"it, or remove it.\n{error}"
        ) from None

"""What shadows need to know of an op, beyond its schema."""

from collections.abc import Callable

import torch

from gradaudit._native.shims import shim
from gradaudit._torch import tree
from gradaudit._torch.ops import Call

# These take workspaces, or tensors of a fixed type, that a wider call would misread.
_TIED_TO_TYPES = (
    "cudnn", "miopen", "mkldnn", "attention", "_thnn_", "_amp_", "ctc", "_scaled_mm", "grouped_mm",
    "embedding_bag", "histc",
)  # fmt: skip
_ON_STORAGES = {"set", "resize", "resize_as", "as_strided", "as_strided_scatter", "record_stream"}

# Their result jumps where an input crosses 0,
_SIGN_TESTS = {
    "sign", "sgn", "heaviside", "threshold_backward", "leaky_relu_backward", "elu_backward",
    "_prelu_kernel_backward", "rrelu_with_noise_backward",
}  # fmt: skip
# or some other number.
_STEPS = {
    "ceil", "floor", "round", "trunc", "frac", "fmod", "remainder", "floor_divide", "bernoulli",
    "poisson", "histc", "hardtanh_backward", "hardswish_backward", "hardsigmoid_backward",
    "hardshrink", "hardshrink_backward", "softshrink_backward", "threshold",
    "grid_sampler_2d_backward", "grid_sampler_3d_backward", "multi_margin_loss_backward",
}  # fmt: skip
# Their integers or flags do not hang on how an input was rounded.
_STEADY = (
    "isnan", "isinf", "isposinf", "isneginf", "batch_norm", "attention", "dropout", "rnn", "_amp_",
)  # fmt: skip
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_FEWEST_IN_PRODUCT = 32


def rounds(call: Call) -> bool:
    if call.name in ("_to_copy", "copy_"):
        source = call.args[-1 if call.name == "_to_copy" else 1]
        target = call.args[0].dtype if call.name == "copy_" else call.kwargs.get("dtype")
        return isinstance(source, torch.Tensor) and target not in (None, source.dtype)
    return call.name != "_local_scalar_dense" and not shim.is_exact(call.name)


def may_run_twice(call: Call) -> bool:
    """Another library's op may count its calls, or talk to other ranks."""
    has_generator = any(isinstance(a, torch.Generator) for a in (*call.args, *call.kwargs.values()))
    return call.namespace == "aten" and _plain_name(call) not in _ON_STORAGES and not has_generator


def is_fused_update(call: Call) -> bool:
    return call.name.startswith(("_fused_ad", "_fused_sgd"))


def may_be_widened(call: Call, wide: torch.dtype) -> bool:
    """Draws may depend on the type."""
    if is_fused_update(call):  # It reads its counts and scales as float32.
        return wide == torch.float32
    is_tied = any(word in call.name for word in _TIED_TO_TYPES)
    return "attention_for_cpu" in call.name or not (is_tied or call.signature.is_random)


def reads_stored_numbers(call: Call) -> bool:
    """A compiler fuses nothing into the inputs of a product of matrices, unless they are tiny."""
    if call.name not in ("mm", "addmm", "bmm", "baddbmm"):
        return False
    return all(min(matrix.shape[-2:]) >= _FEWEST_IN_PRODUCT for matrix in call.args[-2:])


def tests_signs(call: Call) -> bool:
    return _plain_name(call) in _SIGN_TESTS


def may_flip(
    call: Call,
    floats: list[torch.Tensor],
    outputs: list[torch.Tensor],
    is_rounded: Callable[[torch.Tensor], bool],
) -> bool:
    """Whether other rounding of its inputs could change its result by much more than that."""
    name = _plain_name(call)
    if not floats or any(word in name for word in _STEADY):
        return False
    if name in _COMPARISONS:
        return any(is_rounded(tensor) or tensor.element_size() < 4 for tensor in floats)
    is_discrete = any(not (t.is_floating_point() or t.is_complex()) for t in outputs)
    is_coarse = any(t.is_floating_point() and t.element_size() == 1 for t in outputs)
    divides_whole = name == "div" and call.kwargs.get("rounding_mode") is not None
    return is_discrete or is_coarse or divides_whole or name in _STEPS


def narrowed_statistics(call: Call, result: object) -> list[torch.Tensor]:
    """A norm's mean and deviation. Compiled for a CPU, it saves them in its result's type."""
    if not call.name.endswith(("group_norm", "layer_norm", "batch_norm", "batch_norm_legit")):
        return []
    normed, *statistics = tree.tensors(result)
    return [t for t in statistics if t.is_cpu and t.element_size() > normed.element_size()]


def unshards(call: Call) -> bool:
    """FSDP's last copy of gathered parameters, which are the candidate's own bit for bit."""
    return (call.namespace, call.name) == ("fsdp", "split_with_sizes_copy")


def is_blank(call: Call) -> bool:
    return call.is_allocation or call.name in ("zeros", "zeros_like", "new_zeros")


def may_be_computed(constant: object) -> bool:
    """Numbers that come from Python may have been read from a tensor before."""
    return any(
        t.is_floating_point() and t.is_cpu and not torch.equal(t, t.round())
        for t in tree.tensors(constant)
    )


def _plain_name(call: Call) -> str:
    return call.name.removeprefix("_foreach_").removesuffix("_")

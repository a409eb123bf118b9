"""Functions for derivatives.py: PyTorch's operator samples, typical kernels, and Liger's. Each is
wrapped in a custom function, whose backward may be given a fault."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

FAULTS = ("2% scale", "missing term", "row", "column", "last block", "swapped", "strides")
_BLOCK = 64

Tensors = tuple[torch.Tensor, ...]


class Subject(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: Tensors
    without_term: Callable[..., Any] | None = None  # The same values, by a path that is cut short.


def _results(function: Callable[..., Any], inputs: Any) -> list[torch.Tensor]:
    leaves = tree_flatten(function(*inputs))[0]
    return [one for one in leaves if isinstance(one, torch.Tensor) and one.requires_grad]


def _unwritten(gradient: torch.Tensor, fault: str) -> torch.Tensor:
    """As a kernel leaves it whose grid is too small."""
    values = gradient.reshape(-1, gradient.shape[-1] if gradient.dim() else 1)
    made = torch.empty_like(values) if values.shape[0] % 2 else torch.zeros_like(values)
    is_written = torch.ones(values.shape, dtype=torch.bool, device=values.device)
    if fault == "row":
        is_written[len(values) // 2] = False
    elif fault == "column":
        is_written[:, values.shape[1] // 3] = False
    else:
        is_written.view(-1)[(values.numel() - 1) // _BLOCK * _BLOCK :] = False
    return values.where(is_written, made).view(gradient.shape)


def wrapped(subject: Subject, fault: str | None = None) -> Callable[..., Tensors]:
    function = subject.without_term if fault == "missing term" else subject.function
    assert function is not None

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> Tensors:
            ctx.inputs = [x.detach().clone().requires_grad_() for x in inputs]
            with torch.enable_grad():
                ctx.results = _results(function, [x.clone() for x in ctx.inputs])
            return tuple(result.detach().clone() for result in ctx.results)

        @staticmethod
        def backward(ctx: Any, *incoming: torch.Tensor) -> Tensors:
            if fault == "strides":
                incoming = tuple(map(_as_if_contiguous, incoming))
            given = [grad.clone() for grad in incoming]
            found = torch.autograd.grad(
                ctx.results, ctx.inputs, given, retain_graph=True, materialize_grads=True
            )
            first, *others = (grad.to_dense().clone() for grad in found)
            if fault == "2% scale":
                first *= 1.02
            elif fault in ("row", "column", "last block"):
                first = _unwritten(first, fault)
            elif fault == "swapped":
                first, others[0] = others[0], first
            return first, *others

    return Opaque.apply


def _as_if_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    start = tensor.storage_offset()
    return F.pad(memory, (0, tensor.numel()))[start : start + tensor.numel()].view(tensor.shape)


def has_effect(subject: Subject, fault: str) -> bool:
    """A row of zeros cannot be lost."""
    inputs = subject.inputs
    if fault == "missing term":
        return subject.without_term is not None
    if fault == "swapped" and not (len(inputs) > 1 and inputs[0].shape == inputs[1].shape):
        return False
    found = []
    for version in (None, fault):
        torch.manual_seed(0)
        results = wrapped(subject, version)(*inputs)
        incoming = [
            (torch.rand(r.shape[::-1]) + 0.5).to(r).permute(*reversed(range(r.dim())))
            if r.dim()
            else torch.ones_like(r)
            for r in results
        ]
        found.append(torch.autograd.grad(results, inputs, incoming)[0].double())
    return bool(found[0].isfinite().all()) and not torch.allclose(*found, rtol=0.01, atol=0)


def operator_samples(dtype: torch.dtype, device: str, part: slice) -> Iterator[Subject]:
    """The largest sample of each op that has a backward in that type."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db[part]:
        if not op.supports_autograd or dtype not in op.supported_backward_dtypes(device):
            continue
        subjects = [
            _of_sample(op, sample) for sample in op.sample_inputs(device, dtype, requires_grad=True)
        ]
        dense = [
            s for s in subjects if all(x.layout == torch.strided for x in s.inputs) and s.inputs
        ]
        if dense := [s for s in dense if 0 < sum(x.numel() for x in s.inputs) <= 2000]:
            yield max(dense, key=lambda subject: subject.inputs[0].numel())


def _of_sample(op: Any, sample: Any) -> Subject:
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.requires_grad]

    def function(*inputs: torch.Tensor) -> Any:
        given = dict(zip(places, inputs, strict=True))
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = tree_unflatten(
            [given.get(i, x) for i, x in enumerate(copies)], structure
        )
        # As PyTorch's own tests call it: a matrix stays symmetric, and a sign is made unique.
        return sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))

    name = ".".join(filter(None, [op.name, op.variant_test_name]))
    return Subject(name, function, tuple(leaves[i].detach().requires_grad_() for i in places))


def is_right(subject: Subject) -> bool:
    """By gradcheck in float64, and by its distance from that. Some ops have a gradient of zero on
    purpose, and some overflow in 16 bits."""
    # In 16 bits, rounding to three decimals leaves most numbers as they are.
    if subject.name == "round.decimals_3" and subject.inputs[0].element_size() == 2:
        return False
    function = wrapped(subject)
    doubles = tuple(x.detach().double().requires_grad_() for x in subject.inputs)

    def seeded(*inputs: torch.Tensor) -> Tensors:
        torch.manual_seed(0)
        return function(*inputs)

    def gradient(inputs: Tensors) -> torch.Tensor:
        results = seeded(*inputs)
        incoming = [torch.linspace(1, 2, r.numel()).view(r.shape).to(r) for r in results]
        return torch.cat(
            [g.flatten().double() for g in torch.autograd.grad(results, inputs, incoming)]
        )

    try:
        exact = gradient(doubles)
        is_smooth = torch.autograd.gradcheck(seeded, doubles, fast_mode=True, raise_exception=False)
    except RuntimeError:  # Its other arguments, or its result, have the sample's type.
        return True
    return is_smooth and bool((gradient(subject.inputs) - exact).norm() <= 0.1 * exact.norm())


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, cut: Any = _same) -> torch.Tensor:
    wide = x.float()
    return (wide * cut(wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x) * weight


def _layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, cut: Any = _same) -> Any:
    wide = x.float() - cut(x.float().mean(-1, keepdim=True))
    return _rms_norm(wide, weight).to(x) + bias


def _softmax(x: torch.Tensor, cut: Any = _same) -> torch.Tensor:
    powers = x.float().exp()
    return (powers / cut(powers.sum(-1, keepdim=True))).to(x)


def _swiglu(gate: torch.Tensor, up: torch.Tensor, cut: Any = _same) -> torch.Tensor:
    return gate * cut(gate).sigmoid() * up


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cut: Any = _same) -> Any:
    return _softmax(q @ k.mT * q.shape[-1] ** -0.5, cut) @ v


def _residual(x: torch.Tensor, weight: torch.Tensor, cut: Any = _same) -> torch.Tensor:
    return cut(x) + F.relu(x @ weight.mT / 8) @ weight / 8


def _cross_entropy(logits: torch.Tensor, cut: Any = _same) -> torch.Tensor:
    labels = torch.arange(len(logits), device=logits.device)[:, None] % logits.shape[1]
    return (cut(logits.float().logsumexp(-1)) - logits.gather(1, labels)[:, 0]).mean()


def _drawing(dtype: torch.dtype, device: str) -> Callable[..., torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()


def kernels(dtype: torch.dtype, device: str, rows: int, width: int) -> list[Subject]:
    draw = _drawing(dtype, device)
    x = partial(draw, rows, width)
    cases: dict[Callable[..., Any], Tensors] = {
        _rms_norm: (x(), draw(width)),
        _layer_norm: (x(), draw(width), draw(width)),
        _softmax: (x(),),
        _swiglu: (x(), x()),
        _attention: (x(), x(), x()),
        _residual: (x(), draw(16, width)),
        _cross_entropy: (x(),),
    }
    return [
        Subject(function.__name__[1:], function, inputs, partial(function, cut=torch.Tensor.detach))
        for function, inputs in cases.items()
    ]


def ligers(dtype: torch.dtype, rows: int, width: int) -> list[Subject]:
    from liger_kernel.transformers import functional as liger

    draw = _drawing(dtype, "cuda")
    x, gain = partial(draw, rows, width), partial(draw, width)
    labels = torch.arange(rows, device="cuda") % width
    chances = x().detach().softmax(-1)
    angles = draw(1, rows, 32).detach().repeat(1, 1, 2)
    heads = [draw(2, rows, 4, 64).transpose(1, 2).detach().requires_grad_() for _ in "qk"]
    logs = x().log_softmax(-1).detach().requires_grad_()
    cases: dict[str, tuple[Callable[..., Any], Tensors]] = {
        "rms_norm": (partial(liger.liger_rms_norm, eps=1e-6), (x(), gain())),
        "gemma's rms_norm": (
            partial(liger.liger_rms_norm, eps=1e-6, offset=1.0, casting_mode="gemma"),
            (x(), gain()),
        ),
        "fused_add_rms_norm": (
            partial(liger.liger_fused_add_rms_norm, eps=1e-6),
            (x(), x(), gain()),
        ),
        "layer_norm": (partial(liger.liger_layer_norm, eps=1e-6), (x(), gain(), gain())),
        "swiglu": (liger.liger_swiglu, (x(), x())),
        "geglu": (liger.liger_geglu, (x(), x())),
        "relu_squared": (liger.liger_relu_squared, (x(),)),
        "softmax": (liger.liger_softmax, (x(),)),
        "rope": (partial(liger.liger_rope, cos=angles.cos(), sin=angles.sin()), tuple(heads)),
        "cross_entropy": (partial(liger.liger_cross_entropy, target=labels), (x(),)),
        "fused_linear_cross_entropy": (
            lambda hidden, head: liger.liger_fused_linear_cross_entropy(hidden, head / 16, labels),
            (x(), draw(width, width)),
        ),
        "kl_div": (partial(liger.liger_kl_div, target=chances, reduction="batchmean"), (logs,)),
    }
    return [Subject(name, *case) for name, case in cases.items()]

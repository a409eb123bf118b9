"""Runs each op a second time in a wider type, and so knows what rounding has cost each tensor.

The loop goes on with its own results. Beside each storage lies a shadow, which holds what the wider
computation has more. So both take the same branches, draws and indices.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from enum import Flag, auto
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradaudit._interventions.following import kinds_of_ops as ops
from gradaudit._interventions.following.dither import Dither
from gradaudit._interventions.following.parts import in_parts
from gradaudit._native.shims import shim
from gradaudit._torch import internals, tree
from gradaudit._torch.ops import Call

# A residual has its tensor's layout. Float16 would let it underflow.
_RESIDUAL_TYPES = {
    torch.float16: torch.bfloat16,
    torch.bfloat16: torch.bfloat16,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

# Rounding so few numbers may happen to cost nothing, though all that follows depends on them.
_FEW = 1024

# cuBLAS rounds its operands to TF32, but Triton cuts them off. That costs a product 0.7 eps, always
# towards zero, and a kernel such as attention's backward chains three of them.
_CUTTING_OVER_ROUNDING = 4


class Trail(Flag):
    """What lies between a tensor and its anchors. `core.Trail` says what each means."""

    PLAIN = 0
    FAR = auto()
    OPAQUE = auto()
    KINKED = auto()
    FRAGILE = auto()
    TRUSTED = auto()  # An update that ran only once. See `core.Measurement.is_trusted`.


_UNSEEN = Trail.OPAQUE | Trail.FAR


@dataclass
class _Shadow:
    residual: torch.Tensor | None = None  # As long as the storage. None stands for zeros.
    trail: Trail = Trail.PLAIN
    is_rounded: bool = False  # Whether an op has computed it since its last anchor.
    is_blank: bool = False  # Allocated, and so far unwritten as far as the dispatcher knows.
    is_owned: bool = True  # Whether an op of this run has made it, or written to it.


class Shadows:
    def __init__(self, dither: Dither | None) -> None:
        self._dither = dither
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, _Shadow] = WeakKeyDictionary()
        self._refused: set[tuple[Any, torch.dtype | None]] = set()
        self.coarsest_eps = 0.0  # Of all that the ops have computed in.

    def is_of_this_run(self, tensor: torch.Tensor) -> bool:
        shadow = self._find(tensor)
        return shadow is not None and shadow.is_owned

    def trail_of(self, tensor: torch.Tensor) -> Trail:
        shadow = self._find(tensor)
        if shadow is None:
            return Trail.PLAIN if _has_storage(tensor) else _UNSEEN
        # A kernel that the dispatcher does not see, such as Triton's, may have filled it.
        is_filled = shadow.is_blank and tensor.is_floating_point() and not _is_zero(tensor)
        return _UNSEEN if is_filled else shadow.trail

    def is_rounded(self, tensor: torch.Tensor) -> bool:
        shadow = self._find(tensor)
        return shadow is not None and shadow.is_rounded

    def residual_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The wider result less the tensor."""
        shadow = self._find(tensor)
        if shadow is None or not _fits(shadow.residual, tensor):
            return None
        assert shadow.residual is not None
        return shadow.residual.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def start_again(self, tensor: torch.Tensor, *, may_be_unrounded: bool) -> None:
        """The tensor now has its anchor's values. The candidate may have used finer ones."""
        shadow = self._find(tensor)
        assert shadow is not None
        if _is_whole(tensor):
            shadow = self._shadows[tensor.untyped_storage()] = _Shadow()
        residual = None
        if self._dither and may_be_unrounded and tensor.dtype in _RESIDUAL_TYPES:
            residual = self._dither.of(tensor, self.coarsest_eps)
        self._set_residual(shadow, tensor, residual)

    def lengthen_trail(self, tensor: torch.Tensor, trail: Trail) -> None:
        if _has_storage(tensor):
            self._shadows.setdefault(
                tensor.untyped_storage(), _Shadow(is_owned=False)
            ).trail |= trail

    def end_step(self) -> None:
        """What outlives a step without an anchor gathers the rounding of many."""
        for shadow in self._shadows.values():
            if shadow.is_rounded:
                shadow.trail |= Trail.FAR

    def run_plainly(self, call: Call, *, is_in_step: bool) -> Any:
        """Nobody knows how far what such a step computes has drifted from the candidate's."""
        result = call.run()
        for output in call.outputs(result):
            trail = Trail.FRAGILE if is_in_step and output.is_floating_point() else Trail.PLAIN
            self._note(output, None, trail, is_rounded=False)
        return result

    def run_on_trust(self, call: Call) -> Any:
        result = call.run()
        for output in call.outputs(result):
            self._note(output, None, Trail.TRUSTED, is_rounded=True)
        return result

    def run(self, call: Call) -> Any:
        first, *others = map(self._run_whole, in_parts(call))
        return list(chain(first, *others)) if others and first else first

    def _run_whole(self, call: Call) -> Any:
        inputs = call.read_tensors()
        floats = [t for t in inputs if t.is_floating_point() or t.is_complex()]
        trail = reduce(or_, map(self.trail_of, inputs), Trail.PLAIN)
        is_rounded = any(map(self.is_rounded, floats))
        has_residual = any(self.residual_of(tensor) is not None for tensor in floats)
        rounds = bool(floats) and ops.rounds(call)
        wider: list[torch.Tensor] | None = None
        if rounds or has_residual:
            wider, reach = self._run_wider(call, floats, has_residual=has_residual)
            trail |= reach

        result = call.run()
        outputs = call.outputs(result)
        if ops.unshards(call):
            trail, is_rounded, rounds = Trail.PLAIN, False, False
        if ops.may_flip(call, floats, outputs, self.is_rounded):
            trail |= Trail.FRAGILE
        elif floats and ops.tests_signs(call):
            trail |= Trail.KINKED
        narrowed = ops.narrowed_statistics(call, result) if self._dither else []
        for position, output in enumerate(outputs):
            residual = None
            if output.dtype in _RESIDUAL_TYPES and _has_storage(output):
                eps = shim.rounding_eps(call, output) if rounds else 0.0
                self.coarsest_eps = max(self.coarsest_eps, _of_any_kernel(eps, output))
                if wider and len(wider) == len(outputs) and wider[position].shape == output.shape:
                    residual = self._residual(wider[position], output, eps, trail)
                    if any(output is statistic for statistic in narrowed):
                        residual += output.to(call.args[0].dtype) - output
            self._note(output, residual, trail, is_rounded=is_rounded or rounds)
            if ops.is_blank(call) and (shadow := self._find(output)):
                shadow.is_blank = _is_whole(output)
        if call.is_constant and ops.may_be_computed(result):
            self._note(result, None, Trail.FRAGILE, is_rounded=True, is_owned=False)
        return result

    def _run_wider(
        self, call: Call, floats: list[torch.Tensor], *, has_residual: bool
    ) -> tuple[list[torch.Tensor] | None, Trail]:
        """Its outputs, and how well they tell what rounding costs in it."""
        tensors = call.tensors()
        is_plain = all(map(_has_storage, tensors)) and all(
            t.dtype in _RESIDUAL_TYPES for t in floats
        )
        if not (is_plain and ops.may_run_twice(call)):
            return None, _UNSEEN
        sizes = [tensor.element_size() for tensor in floats if tensor.dim() > 0]
        wide = torch.float32 if max(sizes, default=4) == 2 else torch.float64
        if ops.may_be_widened(call, wide) and (outputs := self._try_again(call, wide)) is not None:
            return outputs, Trail.PLAIN
        if not has_residual:
            return None, Trail.FAR
        outputs = self._try_again(call, None)
        return outputs, _UNSEEN if outputs is None else Trail.FAR

    def _try_again(self, call: Call, wide: torch.dtype | None) -> list[torch.Tensor] | None:
        """Nothing if the op refuses that type, or the layout of the copies."""
        if (call.op, wide) not in self._refused:
            try:
                return self._run_again(call, wide)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self._refused.add((call.op, wide))
        return None

    def _run_again(self, call: Call, wide: torch.dtype | None) -> list[torch.Tensor]:
        """Without a wider type, on inputs that have rounded otherwise."""
        written = {id(tensor) for tensor in call.written_tensors()}
        is_stored = self._dither is not None and ops.reads_stored_numbers(call)

        def convert(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [convert(item) for item in value]
            if isinstance(value, torch.dtype):
                return wide if wide and value in _RESIDUAL_TYPES else value
            if not isinstance(value, torch.Tensor):
                return value
            residual = self.residual_of(value)
            dtype = wide if wide and value.dtype in _RESIDUAL_TYPES else value.dtype
            if residual is not None and is_stored:
                return (value + residual).to(value.dtype).to(dtype)
            copy = value.to(dtype, copy=residual is not None or id(value) in written)
            if residual is not None and not wide:
                # Half an ulp alone would be rounded away again. To double more than that would
                # compound from one such op to the next.
                ulp = value.abs() * torch.finfo(value.dtype).eps
                residual = residual + residual.clamp(-ulp, ulp)
            return copy if residual is None else copy.add_(residual)

        args = tuple(map(convert, call.args))
        kwargs = {key: convert(value) for key, value in call.kwargs.items()}
        if wide and call.name in ("_softmax", "_log_softmax"):
            args = (*args[:2], False)  # It would widen the result itself.
        with ExitStack() as stack:
            if call.signature.is_random:
                gpus = {t.device.index for t in tree.tensors(args) if t.is_cuda}
                stack.enter_context(torch.random.fork_rng(list(gpus), device_type="cuda"))
            again = Call(call.op, call.signature, args, kwargs)
            return again.outputs(again.run())

    def _residual(
        self, wider: torch.Tensor, output: torch.Tensor, eps: float, trail: Trail
    ) -> torch.Tensor:
        residual = wider.sub_(output) if wider.is_contiguous() else wider - output
        if self._dither and eps and (output.numel() < _FEW or Trail.FAR in trail):
            residual += self._dither.of(output, eps)
        return residual.nan_to_num_(0, 0, 0)

    def _note(
        self,
        output: torch.Tensor,
        residual: torch.Tensor | None,
        trail: Trail,
        *,
        is_rounded: bool,
        is_owned: bool = True,
    ) -> None:
        if not _has_storage(output):
            return
        shadow = self._find(output)
        if shadow is None or _is_whole(output):
            shadow = self._shadows[output.untyped_storage()] = _Shadow()
        shadow.trail |= trail
        shadow.is_rounded |= is_rounded
        shadow.is_blank, shadow.is_owned = False, is_owned
        self._set_residual(shadow, output, residual)

    def _set_residual(
        self, shadow: _Shadow, tensor: torch.Tensor, residual: torch.Tensor | None
    ) -> None:
        if residual is not None and not _fits(shadow.residual, tensor):
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            make = tensor.new_empty if _is_whole(tensor) else tensor.new_zeros
            shadow.residual = make(length, dtype=_RESIDUAL_TYPES[tensor.dtype])
        if (part := self.residual_of(tensor)) is not None:
            write(part, torch.zeros_like(part) if residual is None else residual)

    def _find(self, tensor: torch.Tensor) -> _Shadow | None:
        return self._shadows.get(tensor.untyped_storage()) if _has_storage(tensor) else None


def write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Also into an expanded tensor."""
    unexpanded(tensor, tensor).copy_(unexpanded(values, tensor))


def unexpanded(tensor: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    if 0 not in layout.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in layout.stride())]


def _of_any_kernel(eps: float, output: torch.Tensor) -> float:
    is_tf32 = output.is_cuda and eps > torch.finfo(output.dtype).eps
    return eps * _CUTTING_OVER_ROUNDING if is_tf32 else eps


def _has_storage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or internals.is_symbolic_zero(tensor))
    )


def _is_zero(tensor: torch.Tensor) -> bool:
    """As an optimizer's new state is."""
    return tensor.dtype in _RESIDUAL_TYPES and not tensor.any()


def _is_whole(tensor: torch.Tensor) -> bool:
    size = unexpanded(tensor, tensor).numel() * tensor.element_size()
    return size >= tensor.untyped_storage().nbytes()


def _fits(residual: torch.Tensor | None, tensor: torch.Tensor) -> bool:
    """A storage may be viewed as another type, and FSDP resizes its own."""
    return (
        residual is not None
        and residual.dtype == _RESIDUAL_TYPES.get(tensor.dtype)
        and residual.nbytes == tensor.untyped_storage().nbytes()
    )

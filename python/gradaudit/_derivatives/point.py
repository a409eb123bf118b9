"""A function at the point where it is tried: its results there, and its gradients."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from gradaudit._derivatives import parts
from gradaudit._derivatives.function import Function, Tensors, UntriableError, copy_of, is_plain
from gradaudit._derivatives.lines import Line, Steps
from gradaudit._derivatives.steps import Dice, Stepper, nearby, room_to_grow, widened
from gradaudit._native import core

Layouts = list[tuple[int, ...] | None]  # The strides of each result's incoming gradient.

SMALL = 1 << 16  # Elements. A trial of so few costs little, and says little.
_MOST_OF_A_KERNEL = 6  # Inputs. In a model, large biases would add up from layer to layer.
_MOST_ON_HOST = 1 << 26  # Numbers of inputs and results. Trials take about 100 bytes for each.


class Point:
    """`broad` is an incoming gradient with a part along the results and one along the ones, since a
    missing term of a norm or a softmax shows only there."""

    def __init__(self, function: Function, layouts: Layouts | None = None) -> None:
        if not all(map(is_plain, function.tensors)):
            raise UntriableError("it takes a tensor that is sparse, nested or a subclass")
        inputs = {i: function.tensors[i] for i in function.arguments if function.tensors[i].numel()}
        if not all(x.is_floating_point() and x.element_size() > 1 for x in inputs.values()):
            raise UntriableError("it takes complex or 8-bit numbers")
        self.function = function
        self.dice = Dice()
        self._layouts = layouts
        self.missing: set[int] = set()
        self.unwritten: dict[int, core.Portion] = {}
        self.start = inputs
        self.middle: Tensors = []
        self.broad: Tensors = []
        self._for_broad: Steps | None = None
        self._is_sharpened = False
        self._look_at({i: nearby(x, self.dice) for i, x in inputs.items()}, inputs)
        dtypes = [t.dtype for t in (*inputs.values(), *self.middle)]
        self.eps = max(torch.finfo(d).eps for d in (*dtypes, *function.autocast.values()))
        # A right backward may hold a constant such as 1 / sqrt(d) in its own type, or use TF32.
        self.floor = max(self.eps, 1e-5 if self.eps < 1e-10 else 2e-3)
        if grown := self._grown_vectors(inputs):
            self._look_at(self.start | grown, self.start)
        self.steppers = {index: Stepper(tensor) for index, tensor in self.start.items()}

    def broad_gradients(self) -> Steps:
        """The first call for each `broad` runs a backward, and sets `missing` and `unwritten`."""
        if self._for_broad is None:
            self._for_broad = self._first_gradients()
        return self._for_broad

    def _look_at(self, start: Steps, otherwise: Steps) -> None:
        """`otherwise` serves where the results at `start` are not finite."""
        self._move_to(start)
        if not (_are_finite(self.middle) or all(x is otherwise[i] for i, x in start.items())):
            self._move_to(otherwise)

    def _move_to(self, start: Steps) -> None:
        with self.function.watched():
            results = self.function.results(start)
        if not any(result.numel() for result in results):
            raise UntriableError("it returns nothing that has a gradient")
        # A GPU that runs out of memory raises, but a host ends the process.
        if sum(t.numel() for t in (*results, *start.values()) if t.is_cpu) > _MOST_ON_HOST:
            raise UntriableError("it is too large to be tried on a CPU")
        self.start, self.middle = start, [result.clone() for result in results]
        self.broad, self._for_broad = self.laid_out(map(self._broad, results)), None

    def _grown_vectors(self, inputs: Steps) -> Steps:
        """In 16 bits, steps of a small bias vanish in the results. Finding that out by trials would
        double the calls of a large function, so it grows until it weighs about as much as they."""
        is_large = any(x.numel() > SMALL for x in inputs.values())
        if self.eps < 5e-4 or not is_large or len(inputs) > _MOST_OF_A_KERNEL:
            return {}
        grown = {}
        for index, x in self.start.items():
            # The user's numbers of one sign may be rates, on which the other gradients rely.
            is_free = x is not inputs[index] or x.min() < 0 < x.max()
            if is_free and x.numel() in x.shape and (room := room_to_grow(x)) > 2:
                weight = self.reach({index: x.abs() * self.broad_gradients()[index].sign()})
                if 0 < weight < 0.25:
                    grown[index] = x * min(2.0 ** -math.floor(math.log2(weight)), room)
        return grown

    def reach(self, steps: Steps) -> float:
        """By what share of their size the results move, if the first gradients are right."""
        gradients = self.broad_gradients()
        change = sum(float((gradients[index] * step).sum()) for index, step in steps.items())
        pairs = zip(self.broad, self.middle, strict=True)
        size = sum(float((widened(given) * result).abs().nansum()) for given, result in pairs)
        return change / (size or math.inf)

    def enlarged(self, indices: list[int]) -> tuple["Point | None", list[int]]:
        """A point at which those of the inputs that are small have a usual size, and which they
        are. Nothing if the function does not take that."""
        tensors = list(self.function.tensors)
        factors = {index: room_to_grow(self.start[index]) for index in indices}
        grown = [index for index, factor in factors.items() if factor > 1]
        for index in grown:
            tensors[index] = copy_of(self.start[index] * factors[index], like=tensors[index])
        with suppress(Exception):
            point = Point(replace(self.function, tensors=tensors), self._layouts) if grown else None
            if point and _are_finite(point.middle):
                point.broad_gradients()  # Its backward may raise.
                return point, grown
        return None, []

    def gradients(self, incoming: Tensors, point: Steps | None = None) -> Steps:
        given = (lambda _: incoming) if point else partial(self._if_same, incoming)
        return self._usable(self.function.gradients(point or self.start, given))

    def laid_out(self, incoming: Iterable[torch.Tensor]) -> Tensors:
        """In the results' types, and as the loop's own gradients lie in memory."""
        known = self._layouts if len(self._layouts or []) == len(self.middle) else None
        return [
            (r.new_empty_strided(r.shape, strides) if strides else r.new_empty(r.shape)).copy_(
                given
            )
            for given, r, strides in zip(
                incoming, self.middle, known or [None] * len(self.middle), strict=True
            )
        ]

    def at_end(self, incoming: Tensors) -> Tensors:
        return self.laid_out(given * parts.last_lines(given) for given in incoming)

    def sharpen(self, aimed: list[tuple[Line, Tensors]]) -> None:
        """Adds to the broad gradient the signs with which a result follows its own input. Behind
        a weight of either sign, a missing mean shows only along those."""
        if self._is_sharpened:
            return
        self._is_sharpened = True
        incoming = list(map(widened, self.broad))
        has_changed = False
        for place, given in enumerate(incoming):
            pairs = ((s, aim[place]) for line, aim in aimed for s in line.steps.values())
            if alike := [step * aim for step, aim in pairs if step.shape == aim.shape][:1]:
                incoming[place], has_changed = given + alike[0].sign() * 0.6, True
        if has_changed:
            self.broad, self._for_broad = self.laid_out(incoming), None

    def strides_errors(self, sets: list[list[int]], incoming: Tensors, usual: Steps) -> list[float]:
        """How the gradients of each set of inputs change if `incoming` has other strides."""
        crosswise = list(map(_with_other_strides, incoming))
        if all(a.stride() == b.stride() for a, b in zip(crosswise, incoming, strict=True)):
            return [0] * len(sets)
        try:
            other = self.gradients(crosswise)
        except (RuntimeError, AssertionError, ValueError):
            return [0] * len(sets)  # It refuses them, which harms nobody silently.
        errors = [self._error(usual, other, indices) for indices in sets]
        # Atomics may make it differ from itself.
        again = self.gradients(incoming) if max(errors) > 8 * self.floor else usual
        return [
            error if error > 8 * max(self.floor, self._error(usual, again, indices)) else 0
            for indices, error in zip(sets, errors, strict=True)
        ]

    def has_only_rounding(self, index: int) -> bool:
        """As its gradient."""
        gradients = self.broad_gradients()
        return _rms(gradients[index]) <= self._rounding_in(index, gradients)

    def _rounding_in(self, index: int, gradients: Steps) -> float:
        """Of a gradient that may be a sum which cancels, by those of larger inputs."""
        larger = [_rms(g) for g in gradients.values() if g.numel() > gradients[index].numel()]
        return 4 * max(self.eps, 1e-5) * max(filter(math.isfinite, larger), default=0)

    def _first_gradients(self) -> Steps:
        """It notes which are missing or partly unwritten."""
        raw = self.function.gradients(self.start, partial(self._if_same, self.broad))
        self.missing = {index for index, grad in raw.items() if grad is None}
        if not _are_finite(grad for grad in raw.values() if grad is not None):
            cleared = self.function.gradients(self.start, lambda _: self.broad, blank=0)
            for index, grad in raw.items():
                other = cleared[index]
                if grad is not None and other is not None:
                    is_unwritten = grad.isnan() & ~other.isnan()
                    if is_unwritten.any():
                        self.unwritten[index] = parts.described(is_unwritten)
        return self._usable(raw)

    def _broad(self, result: torch.Tensor) -> torch.Tensor:
        values = widened(result).nan_to_num(0, 0, 0)
        if result.numel() < 2:
            return self.dice.around_one(result) + 1
        unit = (values / values.abs().max()).nan_to_num_(0)
        unit = (unit / unit.square().mean().sqrt()).nan_to_num_(0).clamp_(-4, 4)
        return (unit + self.dice.signed(result) + 1) * result.isfinite() / 2

    def _if_same(self, incoming: Tensors, results: Tensors) -> Tensors:
        """Raises unless the results are those of before. Atomics may change the last bits."""
        for first, again in zip(self.middle, results, strict=True):
            if first.shape == again.shape and torch.equal(first, again):
                continue
            finite = [widened(result).nan_to_num(0, 0, 0) for result in (first, again)]
            if (
                first.shape != again.shape
                or (finite[0] - finite[1]).norm() > self.floor * finite[0].norm()
            ):
                raise UntriableError(
                    "its forward does not repeat itself, as with a generator of its own"
                )
        return incoming

    def _usable(self, gradients: dict[int, torch.Tensor | None]) -> Steps:
        """Zeros stand for None and NaN, and are wrong if the results move with those elements.
        Our own incoming gradient may have made float16 overflow, and then no trial counts."""
        known = {}
        for index, start in self.start.items():
            grad = gradients[index]
            for_nan = math.inf if start.dtype == torch.float16 else 0
            wide = widened(torch.zeros_like(start) if grad is None else grad)
            known[index] = wide.nan_to_num(for_nan, math.inf, math.inf)
        return known

    def _error(self, usual: Steps, other: Steps, indices: list[int]) -> float:
        if other is usual:
            return 0
        gaps = [(i, _rms(other[i] - usual[i]), _rms(usual[i])) for i in indices]
        errors = (
            gap / size for i, gap, size in gaps if size and not gap <= self._rounding_in(i, usual)
        )
        return max(errors, default=0)


def _with_other_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A kernel that ignores them still reads only this tensor's memory."""
    if not tensor.is_contiguous():
        return tensor.contiguous()
    if sum(size > 1 for size in tensor.shape) > 1:
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    return torch.stack([tensor, -tensor], -1)[..., 0] if tensor.numel() > 1 else tensor


def _rms(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) / math.sqrt(tensor.numel())


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)

"""Makes the trials of one function. The core weighs them, and says where more are needed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch

from gradaudit._derivatives import parts
from gradaudit._derivatives.function import Function, Tensors, UntriableError, is_plain
from gradaudit._derivatives.lines import Line, Steps
from gradaudit._derivatives.steps import Dice, Stepper, nearby, widened
from gradaudit._native import core

Direction = core.Direction
Layouts = list[tuple[int, ...] | None]  # The strides of each result's incoming gradient.

_MOST_GROUPS = 12  # More inputs are stepped several at a time.
_MOST_GROUPS_IF_COMPILED = 3  # That is often a whole model.
_MOST_ON_HOST = 1 << 26  # Numbers of inputs and results. Trials take about 100 bytes for each.
_MOST_HELD = 1 << 25  # Numbers of results, over all lines that wait for one backward.
_LARGEST_SHARE = 1 / 8
_SMALL = 1 << 16  # Elements. A trial of so few costs little, and says little.
_FEW = 16  # Numbers of results, as of a loss. One trial then says little of a gradient's direction.
_MOST_ROUNDS = 8
_SHARP = 0.015


@dataclass
class _Group:
    """Inputs that are stepped together."""

    indices: list[int]
    shares: dict[Direction, float] = field(default_factory=dict)
    trials: dict[Direction, list[core.Trial]] = field(default_factory=dict)
    suspects: list[parts.Part] = field(default_factory=list)
    part: parts.Part | None = None  # The one that is being tried.
    strides_error: float = 0
    has_stairs: bool = False


class Examination:
    def __init__(self, function: Function, layouts: Layouts | None = None) -> None:
        if not all(map(is_plain, function.tensors)):
            raise UntriableError("it takes a tensor that is sparse, nested or a subclass")
        inputs = {i: function.tensors[i] for i in function.arguments if function.tensors[i].numel()}
        if not all(x.is_floating_point() and x.element_size() > 1 for x in inputs.values()):
            raise UntriableError("it takes complex or 8-bit numbers")
        self._function = function
        self._dice = Dice()
        self._layouts = layouts
        self._missing: set[int] = set()
        self._unwritten: dict[int, core.Portion] = {}
        self._start = {index: nearby(tensor, self._dice) for index, tensor in inputs.items()}
        self._middle: Tensors = []
        self._is_sharpened = False
        self._first = self._look()
        if any(x is not inputs[i] for i, x in self._start.items()) and not _are_finite(
            self._middle
        ):
            self._start = inputs
            self._first = self._look()
        self._steppers = {index: Stepper(tensor) for index, tensor in self._start.items()}
        dtypes = [t.dtype for t in (*inputs.values(), *self._middle)]
        self._eps = max(torch.finfo(d).eps for d in (*dtypes, *function.autocast.values()))
        # A right backward may hold a constant such as 1 / sqrt(d) in its own type, or use TF32.
        self._floor = max(self._eps, 1e-5 if self._eps < 1e-10 else 2e-3)

    def derivatives(self) -> list[core.Derivative]:
        indices = list(self._start)
        most = _MOST_GROUPS_IF_COMPILED if self._function.is_compiled else _MOST_GROUPS
        size = math.ceil(len(indices) / most) or 1
        groups = self._examine([indices[i : i + size] for i in range(0, len(indices), size)])
        found = []
        for group in groups:
            alone = self._examine([[i] for i in group.indices]) if self._needs_split(group) else []
            found += alone if any(map(self._is_wrong, alone)) else [group]
        return list(map(self._derivative, found))

    def _look(self) -> tuple[Tensors, Steps]:
        """The first backward. Its incoming gradient has a part along the results and one along the
        ones, since a missing term of a norm or a softmax shows only there."""
        incoming: Tensors = []

        def broad(results: Tensors) -> Tensors:
            if not any(result.numel() for result in results):
                raise UntriableError("it returns nothing that has a gradient")
            # A GPU that runs out of memory raises, but a host ends the process.
            if (
                sum(t.numel() for t in (*results, *self._start.values()) if t.is_cpu)
                > _MOST_ON_HOST
            ):
                raise UntriableError("it is too large to be tried on a CPU")
            self._middle = [result.clone() for result in results]
            incoming[:] = self._laid_out(map(self._broad, results))
            return incoming

        raw = self._function.gradients(self._start, broad)
        self._missing = {index for index, grad in raw.items() if grad is None}
        if not _are_finite(grad for grad in raw.values() if grad is not None):
            cleared = self._function.gradients(self._start, lambda _: incoming, blank=0)
            for index, grad in raw.items():
                other = cleared[index]
                if grad is not None and other is not None:
                    is_unwritten = grad.isnan() & ~other.isnan()
                    if is_unwritten.any():
                        self._unwritten[index] = parts.described(is_unwritten)
        return incoming, self._usable(raw)

    def _broad(self, result: torch.Tensor) -> torch.Tensor:
        values = widened(result).nan_to_num(0, 0, 0)
        if result.numel() < 2:
            return self._dice.around_one(result) + 1
        unit = (values / values.abs().max()).nan_to_num_(0)
        unit = (unit / unit.square().mean().sqrt()).nan_to_num_(0).clamp_(-4, 4)
        return (unit + self._dice.signed(result) + 1) * result.isfinite() / 2

    def _examine(self, sets: list[list[int]]) -> list[_Group]:
        groups = [_Group(indices) for indices in sets]
        at_once = max(_MOST_HELD // sum(result.numel() for result in self._middle), 1)
        for first in range(0, len(groups), at_once):
            self._try_at_random(groups[first : first + at_once])
        for group in groups:
            self._try(group, Direction.STEEPEST)
            self._try_parts(group)
            if self._has_few_results():
                for direction in (Direction.OUTWARD, Direction.RANDOM, Direction.RANDOM):
                    self._try(group, direction)
        for _ in range(_MOST_ROUNDS - 1):
            if not (blunt := list(filter(self._wants_more, groups))):
                break
            for group in blunt:
                self._try(group, Direction.RANDOM)
                self._try(group, Direction.STEEPEST)
        for group in groups:
            for direction in sorted(group.trials, key=lambda one: one != Direction.PART):
                if not self._is_wrong(group) and self._weigh(group, direction).is_in_doubt:
                    self._confirm(group, direction)
            self._try_as_idle(group)
        return groups

    def _try_at_random(self, groups: list[_Group]) -> None:
        """One backward serves all groups."""
        aimed = [self._best_line(group, Direction.RANDOM) for group in groups]
        sums = [sum(aims[1:], aims[0]) for aims in zip(*(aim for _, aim in aimed), strict=True)]
        incoming = self._laid_out(sums)
        gradients = self._gradients(incoming)
        at_end = self._at_end(incoming)
        last = self._gradients(at_end) if any(given.any() for given in at_end) else None
        for group, (line, aim) in zip(groups, aimed, strict=True):
            if any(one.any() for one in aim):
                _add(group, Direction.RANDOM, line.trial(incoming, gradients))
                group.shares[Direction.LAST_LINE] = line.share
                if last is not None:
                    _add(group, Direction.LAST_LINE, line.trial(at_end, last))
            if len(group.indices) == 1:
                group.suspects = self._suspects(line, incoming, gradients)
        self._try_other_strides(groups, incoming, gradients)
        if not self._is_sharpened:
            self._sharpen(aimed)

    def _sharpen(self, aimed: list[tuple[Line, Tensors]]) -> None:
        """Adds to the broad gradient the signs with which a result follows its own input. Behind
        a weight of either sign, a missing mean shows only along those."""
        self._is_sharpened = True
        incoming = list(map(widened, self._first[0]))
        has_changed = False
        for place, given in enumerate(incoming):
            pairs = ((s, aim[place]) for line, aim in aimed for s in line.steps.values())
            if alike := [step * aim for step, aim in pairs if step.shape == aim.shape][:1]:
                incoming[place], has_changed = given + alike[0].sign() * 0.6, True
        if has_changed:
            incoming = self._laid_out(incoming)
            self._first = incoming, self._gradients(incoming)

    def _suspects(self, line: Line, incoming: Tensors, gradients: Steps) -> list[parts.Part]:
        ((index, step),) = line.steps.items()
        found = [parts.empty_part(self._first[1][index])]
        if len(incoming) == 1 and incoming[0].shape == step.shape:
            observed = incoming[0] * line.responses[0].slope
            found.append(parts.outlying_part(gradients[index] * step, observed))
        return list(filter(None, found))

    def _try_parts(self, group: _Group) -> None:
        for part in group.suspects:
            group.part = part
            group.shares.pop(Direction.PART, None)
            group.trials.pop(Direction.PART, None)
            self._try(group, Direction.PART)
            if self._weigh(group, Direction.PART).is_in_doubt:
                return

    def _try_other_strides(self, groups: list[_Group], incoming: Tensors, usual: Steps) -> None:
        crosswise = list(map(_with_other_strides, incoming))
        if all(a.stride() == b.stride() for a, b in zip(crosswise, incoming, strict=True)):
            return
        try:
            other = self._gradients(crosswise)
        except (RuntimeError, AssertionError, ValueError):
            return  # It refuses them, which harms nobody silently.
        errors = [self._error(usual, other, group) for group in groups]
        if max(errors) > 8 * self._floor:
            again = self._gradients(incoming)  # Atomics may make it differ from itself.
            for group, error in zip(groups, errors, strict=True):
                if error > 8 * max(self._floor, self._error(usual, again, group)):
                    group.strides_error = error

    def _try(self, group: _Group, direction: Direction) -> None:
        line, incoming = self._best_line(group, direction)
        if direction == Direction.STEEPEST:
            self._add_steepest(group, line)
        elif direction == Direction.OUTWARD:
            _add(group, direction, line.outward_trial(*self._first, floor=self._floor))
        elif incoming is self._first[0]:
            _add(group, direction, line.trial(*self._first))
        elif any(given.any() for given in incoming):
            incoming = self._laid_out(incoming)
            _add(group, direction, line.trial(incoming, self._gradients(incoming)))

    def _add_steepest(self, group: _Group, line: Line) -> None:
        if not any(self._first[1][index].any() for index in group.indices):
            # A gradient of zeros shows no direction. It is right if nothing moves the results.
            line, _ = self._line(group, Direction.RANDOM, _LARGEST_SHARE)
            if line.is_level() and any(step.any() for step in line.steps.values()):
                _add(group, Direction.STEEPEST, core.Trial(0, 0, 0, 0, line.share))
        elif group.has_stairs or (line.has_jumps() and line.has_stairs()):
            # Large steps see their mean slope, which a straight-through estimator has too.
            group.has_stairs, group.shares[Direction.STEEPEST] = True, _LARGEST_SHARE / 2
            line, incoming = self._line(group, Direction.STEEPEST, _LARGEST_SHARE / 2)
            if any(given.any() for given in incoming):
                _add(group, Direction.STEEPEST, line.trial(incoming, self._gradients(incoming)))
        else:
            _add(group, Direction.STEEPEST, line.trial(*self._first))

    def _try_as_idle(self, group: _Group) -> None:
        """The gradient of a bias before a BatchNorm is rounding alone, and so is its effect."""
        if not all(self._weigh(group, direction).limit > 0.3 for direction in group.trials):
            return
        gradients = self._first[1]
        if all(_rms(gradients[i]) <= self._rounding_in(i, gradients) for i in group.indices):
            line, _ = self._line(group, Direction.RANDOM, _LARGEST_SHARE)
            if line.is_only_rounding():
                group.trials = {Direction.STEEPEST: [core.Trial(0, 0, 0, 0, line.share)]}

    def _rounding_in(self, index: int, gradients: Steps) -> float:
        """Of a gradient that may be a sum which cancels, by those of larger inputs."""
        larger = [_rms(g) for g in gradients.values() if g.numel() > gradients[index].numel()]
        return 4 * max(self._eps, 1e-5) * max(filter(math.isfinite, larger), default=0)

    def _error(self, usual: Steps, other: Steps, group: _Group) -> float:
        gaps = [(i, _rms(other[i] - usual[i]), _rms(usual[i])) for i in group.indices]
        errors = (
            gap / size for i, gap, size in gaps if size and not gap <= self._rounding_in(i, usual)
        )
        return max(errors, default=0)

    def _confirm(self, group: _Group, direction: Direction) -> None:
        """New trials take the place of the old. They also take the gradient at both ends of a
        step, and allow for all that a kink between has changed."""
        share = group.shares[direction]
        other = min(share / 2, _LARGEST_SHARE / 3)  # Larger ones are mostly cut short.
        other = other if other >= self._least_share(group) else 2 * share
        is_zero = not any(trial.claimed for trial in group.trials.pop(direction))
        if is_zero and self._is_staircase(group, direction, share):
            return
        for number in range(_MOST_ROUNDS):
            weighed = self._weigh(group, direction)
            if number >= core.CONFIRMING_TRIALS and (weighed.is_wrong or weighed.limit <= _SHARP):
                return
            line, incoming = self._line(group, direction, (share, other)[number % 2])
            if direction == Direction.LAST_LINE:
                incoming = self._at_end(incoming)
            incoming = self._laid_out(incoming)
            ends = [self._gradients(incoming, line.point(time)) for time in (-1, 1)]
            trial = line.trial
            if direction == Direction.OUTWARD:
                trial = partial(line.outward_trial, floor=self._floor)
            if any(given.any() for given in incoming):
                _add(group, direction, trial(incoming, self._gradients(incoming), ends))

    def _is_staircase(self, group: _Group, direction: Direction, share: float) -> bool:
        """Then zero is the right gradient, though large steps see a slope."""
        usual, _ = self._line(group, direction, share)
        if usual.has_stairs() or self._eps > 1e-4:
            return usual.has_stairs()
        fine, _ = self._line(group, direction, 16 * self._least_share(group))
        return 4 * fine.moving() < usual.moving() > 8

    def _best_line(self, group: _Group, direction: Direction) -> tuple[Line, Tensors]:
        """Rounding drowns a small step, and curvature a large one."""
        make = partial(self._line, group, direction)
        if direction in group.shares:
            return make(group.shares[direction])
        least = self._least_share(group)
        first = group.shares.get(Direction.RANDOM, min(max(self._eps**0.5 / 3, 2**-9), 2**-5))
        first = 2**-16 if self._eps < 1e-10 and not group.shares else first
        factor = 2 if self._eps > 5e-3 else 4
        goal = self._goal(group, direction)
        best = make(first)
        blur, is_curved = _blur(*best)
        for change in (1 / factor, factor) if is_curved else (factor, 1 / factor):
            share = best[0].share
            while blur > goal and least <= share * change < 0.9 * _LARGEST_SHARE * factor:
                is_far = change > 1 and not is_curved and 2 * goal < blur < math.inf
                share = min(share * (4 if is_far and _is_level(*best) else change), _LARGEST_SHARE)
                other = make(share)
                other_blur, _ = _blur(*other)
                seeks_signal = blur == math.inf and change > 1 and not best[0].has_jumps()
                if other_blur >= blur and not seeks_signal:
                    break
                best, blur = other, other_blur
            if best[0].share != first and blur < math.inf:
                break
        group.shares[direction] = best[0].share
        return best

    def _goal(self, group: _Group, direction: Direction) -> float:
        """One sharp direction shows a wrong factor. The others need only show gross faults."""
        if direction == Direction.PART:
            return 0.1
        if self._is_small(group):
            return 0.6 * self._floor
        if self._has_few_results():
            return max(self._floor, 0.005 if direction != Direction.RANDOM else 0.015)
        is_last_chance = self._weigh(group, Direction.RANDOM).limit > _SHARP
        return (
            max(self._floor, 0.005) if direction == Direction.STEEPEST and is_last_chance else 0.04
        )

    def _has_few_results(self) -> bool:
        count = sum(result.numel() for result in self._middle)
        return count <= _FEW < sum(tensor.numel() for tensor in self._start.values())

    def _is_small(self, group: _Group) -> bool:
        tensors = (*self._middle, *(self._start[index] for index in group.indices))
        return sum(tensor.numel() for tensor in tensors) <= _SMALL

    def _least_share(self, group: _Group) -> float:
        own = max(torch.finfo(self._start[index].dtype).eps for index in group.indices)
        return max(own, 2**-24)

    def _line(self, group: _Group, direction: Direction, share: float) -> tuple[Line, Tensors]:
        """With the incoming gradient that suits it."""
        steps = {}
        for index in group.indices:
            stepper = self._steppers[index]
            if direction == Direction.STEEPEST:
                way = stepper.steepest(self._first[1][index]) * self._dice.around_one(stepper.size)
            elif direction == Direction.OUTWARD:
                way = stepper.start.sign() * self._dice.around_one(stepper.size)
            else:
                way = self._dice.signed(stepper.size)
            if direction == Direction.PART and group.part:
                way *= group.part.mask
            steps[index] = stepper.along(way.clamp_(-2, 2), share)
        line = Line(self._function, self._start, self._middle, steps, share)
        is_one_number = sum(result.numel() for result in self._middle) == 1
        if direction == Direction.OUTWARD or (
            direction == Direction.RANDOM and is_one_number and self._has_few_results()
        ):
            return line, self._first[0]
        if direction != Direction.STEEPEST:
            # A change of few ulps overstates the slope. Against a claim of 0, any change counts.
            is_empty = direction == Direction.PART and group.part and group.part.is_empty
            return line, line.aim(least_ulps=0 if is_empty else 3)
        return line, line.on_level(self._first[0]) if group.has_stairs else self._first[0]

    def _gradients(self, incoming: Tensors, point: Steps | None = None) -> Steps:

        def given(results: Tensors) -> Tensors:
            if point is None:
                self._require_same(results)
            return incoming

        return self._usable(self._function.gradients(point or self._start, given))

    def _require_same(self, results: Tensors) -> None:
        """Atomics may change the last bits."""
        for first, again in zip(self._middle, results, strict=True):
            if first.shape == again.shape and torch.equal(first, again):
                continue
            finite = [widened(result).nan_to_num(0, 0, 0) for result in (first, again)]
            if first.shape != again.shape or torch.dist(*finite) > self._floor * finite[0].norm():
                raise UntriableError(
                    "its forward does not repeat itself, as with a generator of its own"
                )

    def _usable(self, gradients: dict[int, torch.Tensor | None]) -> Steps:
        """Zeros stand for None and NaN, and are wrong if the results move with those elements.
        Our own incoming gradient may have made float16 overflow, and then no trial counts."""
        known = {}
        for index, start in self._start.items():
            grad = gradients[index]
            for_nan = math.inf if start.dtype == torch.float16 else 0
            wide = widened(torch.zeros_like(start) if grad is None else grad)
            known[index] = wide.nan_to_num(for_nan, math.inf, math.inf)
        return known

    def _laid_out(self, incoming: Iterable[torch.Tensor]) -> Tensors:
        """In the results' types, and as the loop's own gradients lie in memory."""
        known = self._layouts if len(self._layouts or []) == len(self._middle) else None
        return [
            (r.new_empty_strided(r.shape, strides) if strides else r.new_empty(r.shape)).copy_(
                given
            )
            for given, r, strides in zip(
                incoming, self._middle, known or [None] * len(self._middle), strict=True
            )
        ]

    def _at_end(self, incoming: Tensors) -> Tensors:
        return self._laid_out(given * parts.last_lines(given) for given in incoming)

    def _weigh(self, group: _Group, direction: Direction) -> core.Weighed:
        return core.weigh_trials(group.trials.get(direction, []), self._floor)

    def _is_wrong(self, group: _Group) -> bool:
        return any(self._weigh(group, direction).is_wrong for direction in group.trials)

    def _needs_split(self, group: _Group) -> bool:
        return len(group.indices) > 1 and self._is_wrong(group)

    def _wants_more(self, group: _Group) -> bool:
        weighed = [self._weigh(group, d) for d in (Direction.RANDOM, Direction.STEEPEST)]
        is_blunt = _SHARP < min(one.limit for one in weighed) < 1
        return self._is_small(group) and is_blunt and not any(one.is_in_doubt for one in weighed)

    def _derivative(self, group: _Group) -> core.Derivative:
        first, last = (self._function.arguments[group.indices[end]] for end in (0, -1))
        tensor = self._start[group.indices[0]]
        made = core.Derivative()
        if len(group.indices) == 1:
            made.position, made.name = first
            made.form = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        else:
            made.name = " to ".join(one.name or str(one.position) for one in (first, last))
        made.floor, made.trials, made.strides_error = self._floor, group.trials, group.strides_error
        made.part = group.part.portion if group.part else None
        made.unwritten = next(filter(None, map(self._unwritten.get, group.indices)), None)
        made.is_missing = self._missing.issuperset(group.indices)
        return made


def _add(group: _Group, direction: Direction, trial: core.Trial) -> None:
    if all(map(math.isfinite, (trial.claimed, trial.observed, trial.noise, trial.slack))):
        group.trials.setdefault(direction, []).append(trial)


def _blur(line: Line, incoming: Tensors) -> tuple[float, bool]:
    """The relative error that a trial on this line could not see, and whether that is mostly for
    its curvature."""
    trial = line.trial(incoming)
    if trial.observed == 0 or not math.isfinite(trial.noise + trial.slack):
        return math.inf, trial.slack == math.inf
    return core.weigh_trials([trial], 0).limit, trial.slack > 4 * trial.noise + 2 * line.unseen(
        incoming
    )


def _is_level(line: Line, incoming: Tensors) -> bool:
    """Whether its blur is mostly from results that the step was too small to move."""
    return line.unseen(incoming) > line.trial(incoming).noise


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

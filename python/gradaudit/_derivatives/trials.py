"""Makes the trials of one function. The core weighs them, and says where more are needed."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch

from gradaudit._derivatives import parts
from gradaudit._derivatives.function import Tensors
from gradaudit._derivatives.lines import Line, Steps
from gradaudit._derivatives.point import SMALL, Point
from gradaudit._native import core

Direction = core.Direction

_MOST_GROUPS = 12  # More inputs are stepped several at a time.
_MOST_GROUPS_IF_COMPILED = 3  # That is often a whole model.
_MOST_HELD = 1 << 25  # Numbers of results, over all lines that wait for one backward.
_LARGEST_SHARE = 1 / 8
_FEW = 16  # Numbers of results, as of a loss. One trial then says little of a gradient's direction.
_MOST_ROUNDS = 8
_SHARP = 0.015
_BLUNT = 0.025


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
    is_straight: bool = False  # Whether the results seemed linear in it, as in a norm's weight.


class Examination:
    def __init__(self, point: Point) -> None:
        self._point = point
        self._result_count = sum(result.numel() for result in point.middle)

    def derivatives(self) -> list[core.Derivative]:
        indices = list(self._point.start)
        most = _MOST_GROUPS_IF_COMPILED if self._point.function.is_compiled else _MOST_GROUPS
        size = math.ceil(len(indices) / most) or 1
        groups = self._examine([indices[i : i + size] for i in range(0, len(indices), size)])
        found = []
        for group in groups:
            alone = self._examine([[i] for i in group.indices]) if self._needs_split(group) else []
            found += alone if any(map(self._is_wrong, alone)) else [group]
        blunt = [g for g in found if len(g.indices) == 1 and self._limit(g) > _BLUNT]
        made = {group.indices[0]: self._derivative(group) for group in found}
        return list((made | self._at_larger_values(blunt)).values())

    def _at_larger_values(self, blunt: list[_Group]) -> dict[int, core.Derivative]:
        """A step of a small bias hardly moves the results that it is added to."""
        point, indices = self._point.enlarged([group.indices[0] for group in blunt])
        if point is None:
            return {}
        again = Examination(point)
        limits = {group.indices[0]: self._limit(group) for group in blunt}
        return {
            group.indices[0]: again._derivative(group)
            for group in again._examine([[index] for index in indices])
            if again._limit(group) < limits[group.indices[0]]
        }

    def _examine(self, sets: list[list[int]]) -> list[_Group]:
        groups = [_Group(indices) for indices in sets]
        at_once = max(_MOST_HELD // self._result_count, 1)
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
        self._point.sharpen(aimed)
        sums = [sum(aims[1:], aims[0]) for aims in zip(*(aim for _, aim in aimed), strict=True)]
        incoming = self._point.laid_out(sums)
        gradients = self._point.gradients(incoming)
        at_end = self._point.at_end(incoming)
        last = self._point.gradients(at_end) if any(given.any() for given in at_end) else None
        for group, (line, aim) in zip(groups, aimed, strict=True):
            if any(one.any() for one in aim):
                _add(group, Direction.RANDOM, line.trial(incoming, gradients))
                group.shares[Direction.LAST_LINE] = line.share
                if last is not None:
                    _add(group, Direction.LAST_LINE, line.trial(at_end, last))
            if len(group.indices) == 1:
                group.suspects = self._suspects(line, incoming, gradients)
        errors = self._point.strides_errors([one.indices for one in groups], incoming, gradients)
        for group, error in zip(groups, errors, strict=True):
            group.strides_error = error

    def _suspects(self, line: Line, incoming: Tensors, gradients: Steps) -> list[parts.Part]:
        ((index, step),) = line.steps.items()
        found = [parts.empty_part(self._point.broad_gradients()[index])]
        # It has the result's shape, or is repeated over its rows as a bias is.
        if len(incoming) == 1 and incoming[0].shape[-step.dim() :] == step.shape:
            observed = (incoming[0] * line.responses[0].slope).sum_to_size(step.shape)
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

    def _try(self, group: _Group, direction: Direction) -> None:
        line, incoming = self._best_line(group, direction)
        if direction == Direction.STEEPEST:
            self._add_steepest(group, line)
        elif direction == Direction.OUTWARD:
            _add(group, direction, line.outward_trial(*self._broad(), floor=self._point.floor))
        elif incoming is self._point.broad:
            _add(group, direction, line.trial(*self._broad()))
        elif any(given.any() for given in incoming):
            incoming = self._point.laid_out(incoming)
            _add(group, direction, line.trial(incoming, self._point.gradients(incoming)))

    def _add_steepest(self, group: _Group, line: Line) -> None:
        if not any(self._point.broad_gradients()[index].any() for index in group.indices):
            # A gradient of zeros shows no direction. It is right if nothing moves the results.
            line, _ = self._line(group, Direction.RANDOM, _LARGEST_SHARE)
            if line.is_level() and any(step.any() for step in line.steps.values()):
                _add(group, Direction.STEEPEST, core.Trial(0, 0, 0, 0, line.share))
        elif group.has_stairs or (line.has_jumps() and line.has_stairs()):
            # Large steps see their mean slope, which a straight-through estimator has too.
            group.has_stairs, group.shares[Direction.STEEPEST] = True, _LARGEST_SHARE / 2
            line, incoming = self._line(group, Direction.STEEPEST, _LARGEST_SHARE / 2)
            if any(given.any() for given in incoming):
                _add(
                    group, Direction.STEEPEST, line.trial(incoming, self._point.gradients(incoming))
                )
        else:
            _add(group, Direction.STEEPEST, line.trial(*self._broad()))

    def _broad(self) -> tuple[Tensors, Steps]:
        return self._point.broad, self._point.broad_gradients()

    def _try_as_idle(self, group: _Group) -> None:
        """The gradient of a bias before a BatchNorm is rounding alone, and so is its effect."""
        if not all(self._weigh(group, direction).limit > 0.3 for direction in group.trials):
            return
        if all(map(self._point.has_only_rounding, group.indices)):
            line, _ = self._line(group, Direction.RANDOM, _LARGEST_SHARE)
            if line.is_only_rounding():
                group.trials = {Direction.STEEPEST: [core.Trial(0, 0, 0, 0, line.share)]}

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
                incoming = self._point.at_end(incoming)
            incoming = self._point.laid_out(incoming)
            if not any(given.any() for given in incoming):
                continue
            ends = [self._point.gradients(incoming, line.point(time)) for time in (-1, 1)]
            trial = line.trial
            if direction == Direction.OUTWARD:
                trial = partial(line.outward_trial, floor=self._point.floor)
            _add(group, direction, trial(incoming, self._point.gradients(incoming), ends))

    def _is_staircase(self, group: _Group, direction: Direction, share: float) -> bool:
        """Then zero is the right gradient, though large steps see a slope."""
        usual, _ = self._line(group, direction, share)
        if (has_stairs := usual.has_stairs()) or self._point.eps > 1e-4:
            return has_stairs
        fine, _ = self._line(group, direction, 16 * self._least_share(group))
        return usual.stands_still_in(fine)

    def _best_line(self, group: _Group, direction: Direction) -> tuple[Line, Tensors]:
        """Rounding drowns a small step, and curvature a large one."""
        make = partial(self._line, group, direction, may_be_short=self._is_large(group))
        if direction in group.shares:
            return make(group.shares[direction])
        least = self._least_share(group)
        first = group.shares.get(Direction.RANDOM, min(max(self._point.eps**0.5 / 3, 2**-9), 2**-5))
        first = 2**-16 if self._point.eps < 1e-10 and not group.shares else first
        if direction == Direction.STEEPEST and self._is_large(group):
            first = self._steepest_share(group, first)
        factor = 2 if self._point.eps > 5e-3 else 4
        goal = self._goal(group, direction)
        best = make(first)
        blur, is_curved = _blur(*best)
        for change in (1 / factor, factor) if is_curved else (factor, 1 / factor):
            share = best[0].share
            if change < 1 and best[0].is_straight:
                continue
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

    def _steepest_share(self, group: _Group, usual: float) -> float:
        """A first guess, from how far the gradient says that the results will move."""
        if group.is_straight:
            # A weight is linear, but what a norm takes only seems so in a random direction.
            count = sum(self._point.start[index].numel() for index in group.indices)
            return _LARGEST_SHARE if count < self._result_count else _LARGEST_SHARE / 2
        reach = self._point.reach(self._steps(group, Direction.STEEPEST, usual)) / usual
        if reach > 1.4:
            return usual / 2 if usual / 2 >= self._least_share(group) else usual
        if self._weigh(group, Direction.RANDOM).limit > _SHARP:
            return min(usual * (4 if reach < 0.7 else 2), _LARGEST_SHARE)
        return usual

    def _goal(self, group: _Group, direction: Direction) -> float:
        """One sharp direction shows a wrong factor. The others need only show gross faults."""
        if direction == Direction.PART:
            return 0.1
        if self._is_small(group):
            return 0.6 * self._point.floor
        if self._has_few_results():
            return max(self._point.floor, 0.005 if direction != Direction.RANDOM else 0.015)
        is_last_chance = self._weigh(group, Direction.RANDOM).limit > _SHARP
        is_sharp = direction == Direction.STEEPEST and is_last_chance
        return max(1.25 * self._point.floor, 0.005) if is_sharp else 0.04

    def _has_few_results(self) -> bool:
        return self._result_count <= _FEW < sum(x.numel() for x in self._point.start.values())

    def _is_small(self, group: _Group) -> bool:
        inputs = sum(self._point.start[index].numel() for index in group.indices)
        return inputs + self._result_count <= SMALL

    def _is_large(self, group: _Group) -> bool:
        """Then calls are worth saving, and sums over the results are steady."""
        return not (self._is_small(group) or self._has_few_results())

    def _least_share(self, group: _Group) -> float:
        own = max(torch.finfo(self._point.start[index].dtype).eps for index in group.indices)
        return max(own, 2**-24)

    def _line(
        self, group: _Group, direction: Direction, share: float, *, may_be_short: bool = False
    ) -> tuple[Line, Tensors]:
        """With the incoming gradient that suits it."""
        point = self._point
        steps = self._steps(group, direction, share)
        line = Line(point.function, point.start, point.middle, steps, share)
        if may_be_short and line.draw_if_straight():
            incoming = self._incoming(group, direction, line, may_be_short=True)
            trial = line.trial(incoming)
            if trial.noise <= point.floor / 8 * abs(trial.observed):
                group.is_straight |= direction == Direction.RANDOM
                return line, incoming
        line.draw()
        return line, self._incoming(group, direction, line, may_be_short=may_be_short)

    def _steps(self, group: _Group, direction: Direction, share: float) -> Steps:
        point = self._point
        steps = {}
        for index in group.indices:
            stepper = point.steppers[index]
            if direction == Direction.STEEPEST:
                way = stepper.steepest(point.broad_gradients()[index]) * point.dice.around_one(
                    stepper.size
                )
            elif direction == Direction.OUTWARD:
                way = stepper.start.sign() * point.dice.around_one(stepper.size)
            else:
                way = point.dice.signed(stepper.size)
            if direction == Direction.PART and group.part:
                way *= group.part.mask
            steps[index] = stepper.along(way.clamp_(-2, 2), share)
        return steps

    def _incoming(
        self, group: _Group, direction: Direction, line: Line, *, may_be_short: bool
    ) -> Tensors:
        broad = self._point.broad
        if direction == Direction.STEEPEST:
            return line.on_level(broad) if group.has_stairs else broad
        is_loss = self._result_count == 1 and self._has_few_results()
        if direction == Direction.OUTWARD or (direction == Direction.RANDOM and is_loss):
            return broad
        is_empty = direction == Direction.PART and group.part and group.part.is_empty
        return line.aim(against_zero=bool(is_empty), may_be_short=may_be_short)

    def _weigh(self, group: _Group, direction: Direction) -> core.Weighed:
        return core.weigh_trials(group.trials.get(direction, []), self._point.floor)

    def _is_wrong(self, group: _Group) -> bool:
        return any(self._weigh(group, direction).is_wrong for direction in group.trials)

    def _limit(self, group: _Group) -> float:
        """The sharpest, or 0 if it is wrong."""
        limits = (self._weigh(group, direction).limit for direction in group.trials)
        return 0 if self._is_wrong(group) else min(limits, default=math.inf)

    def _needs_split(self, group: _Group) -> bool:
        return len(group.indices) > 1 and self._is_wrong(group)

    def _wants_more(self, group: _Group) -> bool:
        weighed = [self._weigh(group, d) for d in (Direction.RANDOM, Direction.STEEPEST)]
        is_blunt = _SHARP < min(one.limit for one in weighed) < 1
        return self._is_small(group) and is_blunt and not any(one.is_in_doubt for one in weighed)

    def _derivative(self, group: _Group) -> core.Derivative:
        first, last = (self._point.function.arguments[group.indices[end]] for end in (0, -1))
        tensor = self._point.start[group.indices[0]]
        made = core.Derivative()
        if len(group.indices) == 1:
            made.position, made.name = first
            made.form = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        else:
            made.name = " to ".join(one.name or str(one.position) for one in (first, last))
        made.floor, made.trials, made.strides_error = (
            self._point.floor,
            group.trials,
            group.strides_error,
        )
        made.part = group.part.portion if group.part else None
        made.unwritten = next(filter(None, map(self._point.unwritten.get, group.indices)), None)
        made.is_missing = self._point.missing.issuperset(group.indices)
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

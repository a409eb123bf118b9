"""How a function's results change along a straight line through its inputs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from gradaudit._derivatives.function import Function, Tensors
from gradaudit._derivatives.steps import FARTHEST, widened
from gradaudit._native import core

Steps = dict[int, torch.Tensor]

_FOURTH_DIFFERENCE_VARIANCE = 70  # Of five values whose own is 1.
_SECOND_DIFFERENCE_VARIANCE = 6
_MEDIAN_SAMPLE = 1 << 14


class Response(NamedTuple):
    """Of one result. All are zero where it is not finite somewhere on the line."""

    slope: torch.Tensor  # For each step. The third derivative has no part in it.
    bend: torch.Tensor  # How the slope differs between steps of two sizes.
    wobble: torch.Tensor  # The fourth difference: rounding, kinks and jumps.
    variance: torch.Tensor  # Of the slope.
    unseen: torch.Tensor  # Where nothing changed: the slope that rounding could have swallowed.
    is_finite: torch.Tensor
    grain: torch.Tensor  # The spacing of bfloat16 there. What wobbles more is no rounding.


class Line:
    def __init__(
        self, function: Function, start: Steps, middle: Tensors, steps: Steps, share: float
    ) -> None:
        """`start` is where the inputs are, and `middle` the results there. It has no responses
        until it is drawn."""
        self.steps, self.share = steps, share
        self._function, self._start, self._middle = function, start, middle
        self._inner_eps = max(
            (torch.finfo(dtype).eps for dtype in function.autocast.values()), default=0
        )
        self._known = {0: middle}
        self.responses: list[Response] = []
        self.is_straight = False

    def draw_if_straight(self) -> bool:
        """From its ends alone, if all that lies between them and the middle is rounding."""
        changes = [_changes(*values) for values in self._along(0, -2, 2)]
        for middle, (back, ahead) in zip(self._middle, changes, strict=True):
            curve, rise, ulps = (
                float(vector_norm(part, dtype=torch.float64))
                for part in (ahead + back, ahead - back, _ulp_of(middle))
            )
            if not curve <= 0.75 * ulps + rise / 400 < math.inf:
                return False
        # A slope from the ends has an eighth of one value's variance.
        scale = math.sqrt(_FOURTH_DIFFERENCE_VARIANCE / _SECOND_DIFFERENCE_VARIANCE / 8)
        self.responses = []
        for middle, (back, ahead) in zip(self._middle, changes, strict=True):
            slope = (ahead - back) / 4
            self.responses.append(self._response(middle, slope, slope, (ahead + back) * scale))
        self.is_straight = True
        return True

    def draw(self) -> None:
        """From five points."""
        self.responses, self.is_straight = [], False
        for middle, *around in self._along(0, -2, -1, 1, 2):
            far_back, back, ahead, far_ahead = _changes(middle, *around)
            near, far = (ahead - back) / 2, (far_ahead - far_back) / 4
            wobble = (far_back + far_ahead).sub_(back + ahead, alpha=4)
            self.responses.append(self._response(middle, near, far, wobble))

    def point(self, time: int) -> Steps:
        moved = {
            index: widened(self._start[index]).add(step, alpha=time).to(self._start[index].dtype)
            for index, step in self.steps.items()
        }
        return self._start | moved

    def has_jumps(self) -> bool:
        return any((r.wobble.abs() > 8 * r.grain).any() for r in self.responses)

    def has_stairs(self) -> bool:
        """Whether much of the change is in numbers that stand still in one of the steps."""
        moving = stairs = 0.0
        for values in self._along(-2, -1, 0, 1, 2):
            rises = widened(torch.stack(values)).diff(dim=0).abs()
            moves = rises.amax(0).where(rises.amax(0) > 3 * _ulp_of(values[2]), 0).nan_to_num_(0, 0)
            moving += float(moves.double().square().sum())
            stairs += float((moves * (rises.amin(0) == 0)).double().square().sum())
        return 3 * stairs > moving

    def on_level(self, incoming: Tensors) -> Tensors:
        """Only where the results stand still. Any rounding may be why, so trials allow for that."""
        levels = [(r.slope == 0) & (r.wobble == 0) & r.is_finite for r in self.responses]
        self.responses = [
            r._replace(unseen=r.grain * is_level / 4)
            for r, is_level in zip(self.responses, levels, strict=True)
        ]
        return [given * is_level for given, is_level in zip(incoming, levels, strict=True)]

    def is_level(self) -> bool:
        return not any(r.slope.any() or r.wobble.any() for r in self.responses)

    def is_only_rounding(self) -> bool:
        """Whether the results' change is no larger than their noise, and that is small."""
        slopes, noise, grains = (
            sum(float(part(r).sum()) for r in self.responses)
            for part in (
                lambda r: r.slope.double().square(),
                lambda r: r.variance,
                lambda r: r.grain.double().square(),
            )
        )
        return any(step.any() for step in self.steps.values()) and slopes <= 4 * noise <= 4 * grains

    def stands_still_in(self, finer: "Line") -> bool:
        """Whether most of its change is in numbers that the other line does not move at all."""
        count = total = shared = 0.0
        for own, other in zip(self.responses, finer.responses, strict=True):
            squares = own.slope.double().square()
            count += int(squares.count_nonzero())
            total += float(squares.sum())
            shared += float((squares * (other.slope != 0)).sum())
        return count > 8 and 4 * shared < total

    def aim(self, *, against_zero: bool, may_be_short: bool) -> Tensors:
        """An incoming gradient that follows the results' own change, so that the signal grows with
        their number.

        A change of few ulps overstates the slope, but against a claim of zero any change counts.
        """
        aims = []
        changes = self._other_changes(may_be_short=may_be_short)
        for middle, change, response in zip(self._middle, changes, self.responses, strict=True):
            change.nan_to_num_(0, 0, 0)
            ulp, wobble = _ulp_of(middle), response.wobble.abs()
            usual = response.grain.clamp_max(_median(wobble))
            is_smooth = wobble <= change.abs() / 2 + 4 * usual + 8 * ulp
            change *= response.is_finite & is_smooth
            if against_zero:
                aims.append(change)
                continue
            change *= change.abs() > 3 * ulp
            # No few elements outweigh the others, and no result the rest.
            total = change.abs().sum()
            change *= change.count_nonzero() / total
            aims.append((change / (change.square() + 1) / total).nan_to_num_(0, 0, 0))
        largest = max((float(aim.abs().max()) for aim in aims if aim.numel()), default=0)
        return [aim / (largest or 1) for aim in aims]

    def trial(
        self, incoming: Tensors, gradients: Steps | None = None, ends: list[Steps] | None = None
    ) -> core.Trial:
        """Without `gradients`, as if the backward were exact. `ends` are those at the steps -1 and
        1. Where they do not bend as the forward does, a kink lies between."""
        rows = []
        for given, response in zip(incoming, self.responses, strict=True):
            weights = widened(given)
            products = (
                weights * response.slope,
                weights * response.bend,
                weights * response.wobble,
                weights.abs() * response.unseen,
                weights.square() * response.variance,
                (weights != 0) & ~response.is_finite,
                (weights * response.slope).double().square(),
                (weights * response.grain).double().square(),
            )
            rows.append(torch.stack([p.sum(dtype=torch.float64) for p in products]).cpu())
        observed, bend, wobble, unseen, variance, lost, slopes, grains = (
            torch.stack(rows).sum(0).tolist()
        )
        # Many jumps would pass for a slope.
        is_rough = variance > slopes / 16 and variance > grains / 4
        # Elements may share their rounding, as those of a row share its norm.
        variance = max(variance, wobble**2 / _FOURTH_DIFFERENCE_VARIANCE)
        claimed, of_backward, underflow = self._claim(gradients) if gradients else (observed, 0, 0)
        noise = math.sqrt(variance + of_backward)
        kinks = 0.0
        if ends:
            kinks = abs(sum(self._claim(end)[0] for end in ends) / 2 - claimed + bend)
        slack = max(kinks - noise, 0) + max(abs(bend) - noise, 0) / 3 + unseen + underflow
        return core.Trial(
            claimed, observed, noise, math.inf if lost or is_rough else slack, self.share
        )

    def outward_trial(
        self, incoming: Tensors, gradients: Steps, ends: list[Steps] | None = None, *, floor: float
    ) -> core.Trial:
        """Its terms may cancel, as those of a softmax with an offset do, while their rounding does
        not. Where the results ignore the input's scale, nothing else is left."""
        trial = self.trial(incoming, gradients, ends)
        halves = [
            self._claim({index: gradients[index].clamp(*bounds) for index in self.steps})[0]
            for bounds in ((0, None), (None, 0))
        ]
        spread = math.hypot(*(float((gradients[i] * s).norm()) for i, s in self.steps.items()))
        slack = trial.slack + floor * (abs(halves[0]) + abs(halves[1]) - abs(sum(halves)))
        slack = slack if abs(trial.observed) > 2 * spread else math.inf
        return core.Trial(trial.claimed, trial.observed, trial.noise, slack, self.share)

    def unseen(self, incoming: Tensors) -> float:
        """The part of a trial's slack that a larger step would lessen."""
        pairs = zip(incoming, self.responses, strict=True)
        return sum(float((given.abs() * r.unseen).sum(dtype=torch.float64)) for given, r in pairs)

    def _other_changes(self, *, may_be_short: bool) -> Tensors:
        """Over `FARTHEST` steps. They must not share the slope's rounding. So they come from
        another point, or weigh the line's own orthogonally to the slope and the wobble."""
        if not may_be_short:
            return [widened(far) - middle for middle, far in self._along(0, FARTHEST)]
        if self.is_straight:
            changes = (_changes(*values) for values in self._along(0, -2, 2, FARTHEST))
            return [far - (back + ahead) / 3 for back, ahead, far in changes]
        return [
            (widened(ahead) - back).add_(widened(far_ahead) - far_back, alpha=8) * (FARTHEST / 34)
            for far_back, back, ahead, far_ahead in self._along(-2, -1, 1, 2)
        ]

    def _claim(self, gradients: Steps) -> tuple[float, float, float]:
        """The change that they predict, its variance by rounding, and what underflow may hide."""
        rows = []
        for index, step in self.steps.items():
            kind = torch.finfo(self._start[index].dtype)
            terms = (gradients[index] * step).where(step != 0, 0).double()
            sums = [
                terms.sum(),
                terms.square().sum() * (0.3 * kind.eps) ** 2,
                step.abs().sum(dtype=torch.float64) * (kind.smallest_normal * kind.eps / 2),
            ]
            rows.append(torch.stack(sums).cpu())
        claimed, variance, underflow = torch.stack(rows).sum(0).tolist()
        return claimed, variance, underflow

    def _along(self, *times: int) -> Iterator[tuple[torch.Tensor, ...]]:
        """Each result at those steps."""
        self._known |= {time: self._results_at(time) for time in times if time not in self._known}
        return zip(*(self._known[time] for time in times), strict=True)

    def _results_at(self, time: int) -> Tensors:
        results = self._function.results(self.point(time))
        if [r.shape for r in results] == [middle.shape for middle in self._middle]:
            return results
        return [torch.full_like(middle, math.nan) for middle in self._middle]

    def _response(
        self, middle: torch.Tensor, near: torch.Tensor, far: torch.Tensor, wobble: torch.Tensor
    ) -> Response:
        """`near` and `far` are the slopes over one step and over two."""
        is_finite = (wobble + near + far).isfinite()
        ulp = _ulp_of(middle)
        variance = (wobble.double().square() / _FOURTH_DIFFERENCE_VARIANCE).maximum(
            (0.2 * ulp.double()).square()
        )
        is_level = (near == 0) & (far == 0) & (wobble == 0)
        unseen = ulp.maximum(widened(middle).abs() * self._inner_eps).mul_(is_level) / 4
        bend = near - far
        parts = (near + bend / 3, bend, wobble, variance, unseen)
        slope, bend, wobble, variance, unseen = (part.where(is_finite, 0) for part in parts)
        size = widened(middle).abs().where(is_finite, 0)
        grain = size.maximum(_median(size)).mul_(torch.finfo(torch.bfloat16).eps)
        return Response(slope, bend, wobble, variance, unseen, is_finite, grain)


def eps_of(result: torch.Tensor) -> float:
    """Of the narrowest type that holds its values, since it may have been widened at the end."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        is_narrower = torch.finfo(dtype).bits < torch.finfo(result.dtype).bits
        if is_narrower and torch.equal(result.to(dtype).to(result.dtype), result):
            return float(torch.finfo(dtype).eps)
    return float(torch.finfo(result.dtype).eps)


def _changes(middle: torch.Tensor, *around: torch.Tensor) -> Tensors:
    """Their sums round far less than those of the results."""
    return [widened(result) - middle for result in around]


def _ulp_of(result: torch.Tensor) -> torch.Tensor:
    size = widened(result).abs().clamp_min(torch.finfo(result.dtype).smallest_normal)
    return size.mul_(eps_of(result))


def _median(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.flatten()
    return flat[:: len(flat) // _MEDIAN_SAMPLE | 1].median()

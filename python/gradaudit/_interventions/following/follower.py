"""At each probe, measures the run's tensor against its anchor, and goes on with the anchor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradaudit._interventions.following import measuring
from gradaudit._interventions.following.dither import Dither
from gradaudit._interventions.following.matching import Matching
from gradaudit._interventions.following.shadows import Shadows, Trail, write
from gradaudit._native import core
from gradaudit._run.anchors import START, Anchors, load_anchors
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._run.watching.sites import Kind
from gradaudit._torch import internals
from gradaudit._torch.ops import Call, OpMode
from gradaudit._torch.settings import syncs_allowed


@contextmanager
def following(run: OpenRun, plan: core.Following) -> Iterator[None]:
    follower = _Follower(run, plan)
    run.step_listeners.append(follower)
    with follower:
        yield


class _Follower(OpMode, StepListener):
    skips_views = True

    def __init__(self, run: OpenRun, plan: core.Following) -> None:
        super().__init__()
        self._run = run
        self._folder = run.anchors / plan.set
        self._shadows = Shadows(Dither(plan.dither) if plan.dither else None)
        self._matching = Matching({})
        self._before: Anchors | None = None  # Of the step before.
        self._is_at_start = False

    def step_begins(self, step: int) -> None:
        self._is_at_start = self._before is None and self._run.steps.is_compared
        if self._run.steps.is_compared:
            self._shadows.end_step()
            self._move_on(START if self._is_at_start else step)

    def start_recorded(self) -> None:
        assert self._run.steps.current is not None
        self._is_at_start = False
        self._move_on(self._run.steps.current)

    def handle(self, call: Call) -> Any:
        if self._before is None or self._run.graphs.capturing:
            return self._shadows.run_plainly(call, is_in_step=self._run.steps.current is not None)
        with syncs_allowed():
            if call.namespace != "gradaudit":
                return self._shadows.run(call)
            result = call.run()
            if call.name == "observe" and self._run.steps.is_compared:
                tensor, name, kind, recorder, unless = call.args
                if recorder == core.AUDIT_RECORDER and (unless is None or not unless.item()):
                    with internals.below_autograd():
                        self._follow(tensor, name, kind)
            return result

    def _move_on(self, step: int) -> None:
        self._before = self._matching.anchors
        self._matching = Matching(load_anchors(self._folder, step))

    def _follow(self, tensor: torch.Tensor, name: str, kind: int) -> None:
        shadows = self._shadows
        found = self._matching.find((name, kind), tensor)
        if found is None or tensor.numel() == 0:
            if shadows.is_rounded(tensor):
                shadows.lengthen_trail(tensor, Trail.FAR)
            return
        occurrence, is_new = found
        anchor = self._matching.anchors[name, kind][occurrence].to(tensor.device)
        made = core.Measurement(self._run.steps.current or 0, name, kind, occurrence)
        is_equal = self._measure(made, tensor, anchor, (name, kind))
        # A mask may have another form on purpose, and wrong indices may point anywhere.
        is_other = not made.is_comparable and kind == Kind.INPUT
        if not (tensor.is_floating_point() or tensor.is_complex()):
            is_other = not is_equal and Trail.FRAGILE not in shadows.trail_of(tensor)
        if shadows.is_of_this_run(tensor) and not is_other:
            if not is_equal:
                write(tensor, anchor)
                made.was_replaced = True
            shadows.start_again(tensor, may_be_unrounded=kind in Kind.OF_ACTIVATIONS)
        if is_new and not self._is_at_start:
            self._run.measurements.append(made)

    def _measure(
        self,
        made: core.Measurement,
        tensor: torch.Tensor,
        anchor: torch.Tensor,
        site: tuple[str, int],
    ) -> bool:
        """Returns whether the two are equal."""
        shadows = self._shadows
        is_equal = tensor.dtype == anchor.dtype and _are_equal(tensor, anchor)
        trail = shadows.trail_of(tensor)
        made.trail, made.is_far = _weakest_link(trail), Trail.FAR in trail
        made.coarsest_eps = shadows.coarsest_eps
        if not all(t.is_floating_point() or t.is_complex() for t in (tensor, anchor)):
            made.is_comparable = made.is_copy = is_equal
            return is_equal
        made.eps = max(torch.finfo(t.dtype).eps for t in (tensor, anchor))
        made.is_copy = is_equal and not shadows.is_rounded(tensor) and not trail
        if made.is_copy or self._is_at_start:
            return is_equal
        has_masks = site[1] in (Kind.INPUT, Kind.VALUE)
        sides = measuring.sides_of(tensor, shadows.residual_of(tensor), anchor, has_masks=has_masks)
        if sides is None:
            made.is_comparable = False
            return False
        before = None
        if site[1] == Kind.STATE and self._before and site in self._before:
            old = self._before[site][0]
            if old.shape == sides.truth.shape and not old.is_complex():
                before = old.to(sides.truth)
        measuring.measure(made, sides, before, is_image=tensor.dim() in (4, 5))
        return is_equal


def _weakest_link(trail: Trail) -> core.Trail:
    if Trail.FRAGILE in trail:
        return core.Trail.FRAGILE
    if Trail.KINKED in trail:
        return core.Trail.KINKED
    return core.Trail.OPAQUE if Trail.OPAQUE in trail else core.Trail.PLAIN


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.element_size() == 1 and one.is_floating_point():
        return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
    return torch.equal(one, other)

"""At each probe, measures the run's tensor against its anchor, and goes on with the anchor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from gradaudit._interventions.following import measuring
from gradaudit._interventions.following.backlog import Backlog
from gradaudit._interventions.following.dither import Dither
from gradaudit._interventions.following.matching import Matching, Site
from gradaudit._interventions.following.shadows import Shadows, Trail, write
from gradaudit._native import core
from gradaudit._run.anchors import START, Anchors
from gradaudit._run.open_run import OpenRun
from gradaudit._run.steps import StepListener
from gradaudit._run.watching.sites import Kind
from gradaudit._torch import internals
from gradaudit._torch.ops import Call, OpMode
from gradaudit._torch.settings import syncs_allowed
from gradaudit._torch.updates import UpdateListener

# Where one run calls a module more often, a tensor that is so far off is of such a call.
_UNRELATED = 0.3


@contextmanager
def following(run: OpenRun, plan: core.Following) -> Iterator[None]:
    follower = _Follower(run, plan)
    run.step_listeners.append(follower)
    if plan.trusts_updates:
        run.updates.listeners.append(follower)
    try:
        with follower:
            yield
    finally:
        follower.step_recorded()


class _Follower(OpMode, StepListener, UpdateListener):
    skips_views = True
    wants_gradients = True

    def __init__(self, run: OpenRun, plan: core.Following) -> None:
        super().__init__()
        self._run = run
        self._set = plan.set
        self._shadows = Shadows(Dither(plan.dither) if plan.dither else None)
        self._matching = Matching({}, set(plan.uneven))
        self._before: Anchors | None = None  # Of the step before.
        self._is_at_start = False
        self._is_trusting = False
        self._backlog = Backlog(run.measurements)

    def step_begins(self, step: int) -> None:
        self._is_at_start = self._before is None and self._run.steps.is_compared
        if self._run.steps.is_compared:
            self._shadows.end_step()
            self._move_on(START if self._is_at_start else step)

    def start_recorded(self) -> None:
        assert self._run.steps.current is not None
        self._is_at_start = False
        self._move_on(self._run.steps.current)

    def step_recorded(self) -> None:
        with internals.unobserved(), internals.below_autograd(), syncs_allowed():
            self._backlog.work_off()

    def gradients_ready(self, optimizer: Optimizer) -> None:
        self._is_trusting = True

    def update_ended(self, optimizer: Optimizer, *, is_nested: bool) -> None:
        self._is_trusting = False

    def handle(self, call: Call) -> Any:
        if self._before is None or self._run.graphs.capturing:
            return self._shadows.run_plainly(call, is_in_step=self._run.steps.current is not None)
        if self._is_trusting and call.namespace != "gradaudit":
            return self._shadows.run_on_trust(call)
        self._is_trusting = False  # A closure may run the model again.
        with syncs_allowed():
            if call.namespace != "gradaudit":
                return self._shadows.run(call)
            result = call.run()
            if call.name == "observe" and self._run.steps.is_compared:
                tensor, name, kind, recorder, unless = call.args
                if recorder == core.AUDIT_RECORDER and (unless is None or not unless.item()):
                    with internals.below_autograd():
                        self._follow(tensor, (name, kind))
            return result

    def _move_on(self, step: int) -> None:
        self._before = self._matching.anchors
        self._matching = Matching(self._run.anchors.get(self._set, step), self._matching.uneven)

    def _follow(self, tensor: torch.Tensor, site: Site) -> None:
        shadows, anchors = self._shadows, self._matching.anchors.get(site, [])
        occurrence = self._matching.find(site, tensor) if tensor.numel() > 0 else None
        if occurrence is None:
            if anchors and all(anchor.shape != tensor.shape for anchor in anchors):
                shadows.lengthen_trail(tensor, Trail.FRAGILE)
            elif shadows.is_rounded(tensor):
                shadows.lengthen_trail(tensor, Trail.FAR)
            return
        anchor = anchors[occurrence].to(tensor.device)
        made = core.Measurement(self._run.steps.current or 0, *site, occurrence)
        is_equal = self._measure(made, tensor, anchor, site)
        if site in self._matching.uneven and not (made.is_comparable and made.error < _UNRELATED):
            shadows.lengthen_trail(tensor, Trail.FAR)
            return
        if self._matching.claim(site, occurrence) and not self._is_at_start:
            self._backlog.add(made)
        # Loops may leave `.grad` as they like. What is wrong with it must show in the next sum.
        if site[1] == Kind.SURVIVING_GRAD:
            is_equal = is_equal or measuring.are_equal(tensor, anchor)
            if not is_equal:
                return
        if not self._may_replace(tensor, made, site):
            if not is_equal and tensor.dtype == anchor.dtype:
                shadows.lengthen_trail(tensor, Trail.FRAGILE)
            return
        if not is_equal:
            write(tensor, anchor)
            made.was_replaced = True
        shadows.start_again(tensor, may_be_unrounded=site[1] in Kind.OF_ACTIVATIONS)

    def _may_replace(self, tensor: torch.Tensor, made: core.Measurement, site: Site) -> bool:
        """A mask may have another form on purpose, and wrong indices may point anywhere."""
        if not self._shadows.is_of_this_run(tensor):
            return False
        if tensor.is_floating_point() or tensor.is_complex():
            return made.is_comparable or site[1] != Kind.INPUT
        return made.is_comparable or Trail.FRAGILE in self._shadows.trail_of(tensor)

    def _measure(
        self,
        made: core.Measurement,
        tensor: torch.Tensor,
        anchor: torch.Tensor,
        site: Site,
    ) -> bool:
        """Returns whether the two are known to be equal."""
        shadows = self._shadows
        trail = shadows.trail_of(tensor)
        made.trail, made.is_far = _weakest_link(trail), Trail.FAR in trail
        made.coarsest_eps = shadows.coarsest_eps
        are_floats = all(t.is_floating_point() or t.is_complex() for t in (tensor, anchor))
        if are_floats:
            made.eps = max(torch.finfo(t.dtype).eps for t in (tensor, anchor))
        if Trail.TRUSTED in trail:  # The core compares their hashes, which waits for no device.
            made.is_trusted = made.is_copy = True
            return False
        if not are_floats:
            made.is_comparable = made.is_copy = measuring.are_equal(tensor, anchor)
            return made.is_copy
        if self._is_at_start:
            return measuring.are_equal(tensor, anchor)
        # What the rounding of state costs bears on no other limit.
        is_update = site[1] == Kind.STATE and self._run.is_reference
        may_be_copy = is_update or not (trail or shadows.is_rounded(tensor))
        if may_be_copy and measuring.are_equal(tensor, anchor):
            made.is_copy = True
            return True
        sides = self._sides(tensor, anchor, site)
        # For these, the result decides whether the run goes on with the anchor.
        is_urgent = site[1] == Kind.INPUT or site in self._matching.uneven
        if is_urgent or not (shadows.is_of_this_run(tensor) and Backlog.takes(tensor)):
            return measuring.measure(made, sides)
        self._backlog.put_off(made, sides)
        return False

    def _sides(self, tensor: torch.Tensor, anchor: torch.Tensor, site: Site) -> measuring.Sides:
        before = None
        if site[1] == Kind.STATE and self._before and site in self._before:
            old = self._before[site][0]
            before = old if old.shape == tensor.shape and not tensor.is_complex() else None
        return measuring.Sides(
            measuring.as_real(tensor),
            self._shadows.residual_of(tensor),
            measuring.as_real(anchor),
            None if before is None else before.to(tensor.device),
            is_image=tensor.dim() in (4, 5),
            has_masks=site[1] in (Kind.INPUT, Kind.VALUE),
        )


def _weakest_link(trail: Trail) -> core.Trail:
    if Trail.FRAGILE in trail:
        return core.Trail.FRAGILE
    if Trail.KINKED in trail:
        return core.Trail.KINKED
    return core.Trail.OPAQUE if Trail.OPAQUE in trail else core.Trail.PLAIN

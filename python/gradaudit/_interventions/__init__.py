"""The ways in which a plan has a run depart from the loop as written.

Each is a field of `RunPlan`, and a context manager in a file of its own.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradaudit._interventions.capture_path import on_capture_path
from gradaudit._interventions.dropout import without_dropout
from gradaudit._interventions.following.follower import following
from gradaudit._interventions.inquiry.inquiring import inquiring
from gradaudit._interventions.losses import with_losses_probed, with_losses_scaled
from gradaudit._interventions.noise import jittered
from gradaudit._interventions.rank_lines import noting_rank_lines
from gradaudit._interventions.saved_calls import saving_calls
from gradaudit._interventions.stages import up_to_stage
from gradaudit._native import core
from gradaudit._run.open_run import OpenRun


@contextmanager
def intervening(run: OpenRun, plan: core.RunPlan) -> Iterator[None]:
    with ExitStack() as stack:
        if plan.stage is not None:
            stack.enter_context(up_to_stage(run, plan.stage))
        if plan.jitter is not None:
            stack.enter_context(jittered(run, plan.jitter))
        if plan.following is not None:
            stack.enter_context(following(run, plan.following))
        if plan.capturing_steps is not None:
            stack.enter_context(on_capture_path(run, plan.capturing_steps))
        if plan.without_dropout:
            stack.enter_context(without_dropout(run))
        if plan.probe_losses:
            stack.enter_context(with_losses_probed(run))
        if plan.loss_factor != 1:
            stack.enter_context(with_losses_scaled(plan.loss_factor))
        if plan.inquiry is not None:
            stack.enter_context(inquiring(run, plan.inquiry))
        if plan.saved_calls:
            stack.enter_context(saving_calls(run, plan))
        if plan.placing and plan.placing.notes_lines:
            stack.enter_context(noting_rank_lines(run))
        yield

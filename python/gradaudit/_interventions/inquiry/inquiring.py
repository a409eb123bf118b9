"""Sets up the parts of an inquiry that a plan asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradaudit._errors import StopLoop
from gradaudit._interventions.inquiry.lost_updates import LostUpdates
from gradaudit._interventions.inquiry.mutations import Mutations
from gradaudit._interventions.inquiry.replacements import Replacements
from gradaudit._interventions.inquiry.samples import Samples
from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import compiler
from gradaudit._torch.functions import FunctionListener, Functions


@contextmanager
def inquiring(run: OpenRun, inquiry: core.Inquiry) -> Iterator[None]:
    """Functions are tried once the loop has ended, so that calling them again cannot change it."""
    samples = Samples(run)
    listeners: list[FunctionListener] = []
    try:
        with ExitStack() as stack:
            # They would be recorded anew for each copy of a weight, and overwrite their results.
            stack.enter_context(compiler.without_cuda_graphs())
            if inquiry.is_full:
                listeners.append(stack.enter_context(samples.watching()))
                stack.enter_context(Replacements(run).watching())
                run.updates.listeners.append(LostUpdates(run))
            if inquiry.notes_mutations or inquiry.protect:
                listeners.append(stack.enter_context(Mutations(run, inquiry).watching()))
            if listeners:
                stack.enter_context(Functions(listeners).watching())
            yield
    except StopLoop:
        run.answers.functions = samples.try_all()
        raise
    run.answers.functions = samples.try_all()

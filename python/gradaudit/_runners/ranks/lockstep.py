"""Lets each rank audit its own shards, though every run of the loop needs all ranks.

Before each run, every rank says which one its audit wants. All then make the lowest rank's, and
those that wanted another ask again.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress

from gradaudit._errors import RemoteError
from gradaudit._native import core
from gradaudit._report.report import Report
from gradaudit._runners.ranks.exchange import Exchange

Execute = Callable[[core.RunPlan], core.Trace]

_TRACE, _ERROR = b"t", b"e"


def audit_together(
    config: core.Config,
    exchange: Exchange,
    execute: Execute,
    audit: Callable[[Execute], core.Report],
) -> Report:
    """`audit` is this rank's, as a function of its runner."""

    def next_run(wish: core.RunPlan | None) -> tuple[core.Trace | None, bool]:
        """The run's trace, if any rank wanted one, and whether it is the one wished for."""
        wishes = exchange.gather(b"" if wish is None else core.pack_plan(wish))
        if not any(wishes):
            return None, False
        plan = core.unpack_plan(next(filter(None, wishes)))
        if wish is not None and core.is_same_run(wish, plan):
            plan = wish
        return run_together(config, exchange, execute, plan), plan is wish

    def run(wish: core.RunPlan) -> core.Trace:
        while True:
            trace, is_mine = next_run(wish)
            if trace is not None and is_mine:
                return trace

    result = audit(run)
    while next_run(None)[0] is not None:
        pass
    ballots = exchange.gather(result.ballot().encode())
    speaker = core.elect(ballots)
    result.speak_for_all(ballots)
    reports = exchange.gather(pickle.dumps(Report(result)) if exchange.rank == speaker else b"")
    report: Report = pickle.loads(reports[speaker])
    return report


def run_together(
    config: core.Config, exchange: Exchange, execute: Execute, plan: core.RunPlan
) -> core.Trace:
    """If the loop raises on any rank, this raises on all."""
    try:
        with exchange.running_loop():
            trace = execute(plan)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        exchange.tell_trouble(reason)
        with suppress(RemoteError):  # This rank's own error says more.
            exchange.gather(_ERROR + reason.encode(errors="replace"))
        raise
    if failure := trace.facts.failure:
        exchange.tell_trouble(failure.message)
    is_compared = plan.jitter is None and plan.last_step is None
    digests = exchange.gather(_TRACE + (trace.digest(config) if is_compared else b""))
    for rank, digest in enumerate(digests):
        if digest.startswith(_ERROR):
            raise RemoteError(f"rank {rank} stopped: {digest[1:].decode()}")
    if is_compared:
        trace.set_ranks([digest[1:] for digest in digests])
    return trace

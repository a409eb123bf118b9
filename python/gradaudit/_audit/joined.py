"""An audit whose sides have different numbers of ranks."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from gradaudit._audit.prepared import Progress, prepared
from gradaudit._audit.ranks import Counts
from gradaudit._audit.subject import name_subject
from gradaudit._errors import RemoteError
from gradaudit._native import core
from gradaudit._report.report import Report
from gradaudit._runners.choice import Runners
from gradaudit._runners.determinism import with_determinism
from gradaudit._runners.ranks.exchange import Exchange, between_ranks
from gradaudit._runners.ranks.launched import LaunchedTeam
from gradaudit._runners.ranks.team import Team, Work, started_team
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import ConfigSource, Determinism, Loops, Setup
from gradaudit._torch.internals import has_other_ranks


def audit_joined(
    config: ConfigSource, settings: Mapping[str, Any], counts: Counts, progress: Progress
) -> Report:
    folder = Path.cwd()
    job = partial(_start_rank, config, settings, folder)
    with prepared(config, settings) as (setup, loops, stack):
        launched = None
        if has_other_ranks():
            exchange = stack.enter_context(between_ranks())
            launched = LaunchedTeam(exchange, _answering(setup, loops, stack, exchange))
            if exchange.rank > 0:
                report: Report = launched.serve()
                return report

        def attempt(chosen: Setup) -> Report:
            with ExitStack() as teams:
                reference = teams.enter_context(started_team(counts.reference, job))
                candidate = launched or teams.enter_context(started_team(counts.candidate, job))
                result = core.audit_ranks(
                    chosen.config, partial(_run, reference, candidate, chosen.determinism, progress)
                )
            name_subject(result, chosen.config, loops)
            return Report(result)

        report = with_determinism(setup, attempt)
        if launched:
            launched.dismiss(report)
        return report


def _run(
    reference: Team, candidate: Team, mode: Determinism, progress: Progress, plan: core.RunPlan
) -> list[bytes]:
    progress(plan.purpose, None)
    team = reference if plan.role == core.Role.REFERENCE else candidate
    return team.ask((core.pack_plan(plan), mode))


def _start_rank(
    config: ConfigSource, settings: Mapping[str, Any], folder: Path, stack: ExitStack
) -> Work:
    setup, loops, own = stack.enter_context(prepared(config, settings, folder))
    exchange = own.enter_context(between_ranks()) if has_other_ranks() else None
    return _answering(setup, loops, own, exchange)


def _answering(setup: Setup, loops: Loops, stack: ExitStack, exchange: Exchange | None) -> Work:
    runners = Runners(loops, Servers(stack))

    def answer(request: tuple[bytes, Determinism]) -> bytes:
        plan, mode = request
        chosen = dataclasses.replace(setup, determinism=mode)
        trace = runners.answer(chosen, core.unpack_plan(plan), exchange=exchange)
        if exchange and (failure := trace.facts.failure):  # The others may wait for this rank.
            raise RemoteError(f"{failure.message}\n{failure.traceback}")
        return core.pack_share(trace)

    return answer

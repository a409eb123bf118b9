"""`gradaudit.audit`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gradaudit._audit.joined import audit_joined
from gradaudit._audit.prepared import Progress, prepared
from gradaudit._audit.ranks import Counts, on_started_ranks, with_own_ranks
from gradaudit._audit.reproduce import reproduce
from gradaudit._audit.subject import name_subject
from gradaudit._errors import ConfigError
from gradaudit._files import write_text
from gradaudit._native import core
from gradaudit._probes.inspection import GraphDump
from gradaudit._report.report import Finding, Report, Repro
from gradaudit._run import anchors
from gradaudit._run.open_run import OpenRun
from gradaudit._run.run import Run
from gradaudit._run.steps import StepListener
from gradaudit._runners.choice import Runners
from gradaudit._runners.determinism import with_determinism
from gradaudit._runners.ranks.exchange import Exchange, between_ranks
from gradaudit._runners.ranks.lockstep import audit_together
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import ConfigSource, Setup
from gradaudit._torch.internals import has_other_ranks

_MOST_STEPS = 16  # To wait for a graph's second replay.


def audit(
    train: Callable[[Run], object] | str | Mapping[str, Any] | None = None,
    *,
    reference: Callable[[Run], object] | str | Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    **settings: Any,
) -> Report:
    """Runs a training loop eagerly and captured, from the same seed, and compares the two.

    Args:
        train: the loop, as a function of a `Run`, or as a config names one, such as
            `{"script": ["train.py"]}`. By default, the config's.
        reference: another loop for the reference runs.
        config: the path of a YAML file, or a mapping.
        settings: top-level config keys, which win over `config`.

    Raises:
        ConfigError: for a bad config or a wrong use. An exception in the reference loop is passed
            on as it is.
    """
    loops = {"train": train, "reference": reference}
    settings.update({key: loop for key, loop in loops.items() if loop is not None})
    return run_audit(config, settings, _show_nothing)


def run_audit(
    config: ConfigSource,
    settings: Mapping[str, Any],
    progress: Progress,
    dump_folder: Path | None = None,
    on_trace: Callable[[core.Trace], None] = lambda _trace: None,
    servers: Servers | None = None,
) -> Report:
    def attempt(chosen: Mapping[str, Any], counts: Counts) -> Report:
        if counts.candidate != counts.reference:
            if dump_folder:
                raise ConfigError("--dump-graphs needs the same number of ranks on both sides")
            return audit_joined(config, chosen, counts, progress)
        if counts.must_start:
            progress(f"{counts.candidate} ranks", None)
            work = partial(_audit_here, config, chosen, _show_nothing, dump_folder)
            return on_started_ranks(counts.candidate, work)
        return _audit_here(config, chosen, progress, dump_folder, on_trace, servers)

    return with_own_ranks(config, settings, attempt)


def _show_nothing(_purpose: str, _step: int | None) -> None:
    pass


def _audit_here(
    config: ConfigSource,
    settings: Mapping[str, Any],
    progress: Progress,
    dump_folder: Path | None,
    on_trace: Callable[[core.Trace], None] = lambda _trace: None,
    servers: Servers | None = None,
) -> Report:
    """In this process, which may be one of several ranks."""
    with prepared(config, settings) as (setup, loops, stack):
        if dump_folder and isinstance(loops.train, Script):
            raise ConfigError("--dump-graphs needs a loop that is a function, not a script")
        exchange = stack.enter_context(between_ranks()) if has_other_ranks() else None
        dump_folder = dump_folder if setup.rank == 0 else None
        runners = Runners(loops, servers or Servers(stack))
        report = with_determinism(
            setup, lambda chosen: _audit(chosen, runners, progress, dump_folder, exchange, on_trace)
        )
    if exchange is None and report.findings:
        report._reproduce = partial(_reproduce, config, settings, Path.cwd())
    return report


def run_until_replayed(
    config: ConfigSource, settings: Mapping[str, Any], progress: Progress, servers: Servers
) -> Report:
    """Doubles the steps while a graph of the script's own has been replayed less than twice."""
    first, end = settings["steps"]["from"], settings["steps"]["to"]
    is_early = False

    def note(trace: core.Trace) -> None:
        nonlocal is_early
        facts = trace.facts
        if facts.replays and not facts.compilation.graphs_run:  # Inductor has graphs of its own.
            is_early = is_early or (facts.stopped and min(facts.replays) < 2)

    while True:
        steps = {"from": first, "to": end}
        report = run_audit(config, {**settings, "steps": steps}, progress, None, note, servers)
        if (
            not is_early
            or report.verdict == "fail"
            or has_other_ranks()
            or end - first >= _MOST_STEPS
        ):
            return report
        end, is_early = 2 * end - first, False


def _reproduce(
    config: ConfigSource, settings: Mapping[str, Any], start: Path, finding: Finding, folder: Path
) -> Repro:
    with prepared(config, settings, start) as (setup, loops, stack):
        runners = Runners(loops, Servers(stack))
        return with_determinism(setup, lambda chosen: reproduce(chosen, runners, finding, folder))


def _audit(
    setup: Setup,
    runners: Runners,
    progress: Progress,
    dump_folder: Path | None,
    exchange: Exchange | None,
    on_trace: Callable[[core.Trace], None],
) -> Report:
    loops = runners.loops
    dump = None if dump_folder is None else GraphDump(dump_folder)
    unused = [dump] if dump else []

    def run(plan: core.RunPlan) -> core.Trace:
        def on_open(opened: OpenRun) -> None:
            opened.step_listeners.append(_Showing(progress, plan.purpose))
            if plan.role == core.Role.CANDIDATE and unused:
                opened.graphs.listeners.insert(0, unused.pop())

        progress(plan.purpose, None)
        trace = runners.answer(setup, plan, on_open, exchange)
        if plan.last_step is None:
            on_trace(trace)
        return trace

    def audit_with(runner: Callable[[core.RunPlan], core.Trace]) -> core.Report:
        is_script = isinstance(loops.train, Script)
        result = core.audit(
            setup.config,
            runner,
            runners.expect,
            loops.reference != loops.train,
            is_script,
            anchors.MOST_BYTES,
        )
        name_subject(result, setup.config, loops)
        return result

    if exchange is None:
        with runners.overlapping(setup):
            report = Report(audit_with(run))
    else:
        report = audit_together(setup.config, exchange, run, audit_with)
    if dump:
        sites = [(f.site, f.kind) for f in report.findings if f.site and f.kind]
        dump.write(sites[0] if sites else None)
        if report.coverage["compiled_graphs"] and exchange is None:  # It takes one more run.
            _dump_aten_graphs(setup, runners, progress, dump.folder)
    return report


def _dump_aten_graphs(setup: Setup, runners: Runners, progress: Progress, folder: Path) -> None:
    plan = core.RunPlan(core.Role.BARE)
    plan.stage = core.Stage.AOT_AUTOGRAD
    progress("candidate, for its ATen graphs", None)
    runs: list[OpenRun] = []
    runners.answer(setup, plan, runs.append)
    for number, (graph, phase) in enumerate(runs[0].aten_graphs.items(), start=1):
        write_text(folder / f"aten{number}.{phase}.py", graph.print_readable(print_output=False))


class _Showing(StepListener):
    def __init__(self, progress: Progress, purpose: str) -> None:
        self._show = partial(progress, purpose)

    def step_begins(self, step: int) -> None:
        self._show(step)

"""Makes the runs that an audit has announced beside the one that it is waiting for."""

import os
from contextlib import suppress
from dataclasses import dataclass

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._native import core
from gradaudit._runners.scripts import memory, shield
from gradaudit._runners.scripts.process import ScriptProcess, run_in_process
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers, terminating_as_on_ctrl_c
from gradaudit._runners.setup import Setup

_MOST_JOBS = 12
_JOBS_FOR_A_CORE = 0.75
_SECONDS_BETWEEN_LOOKS = 0.02


@dataclass
class _Announced:
    script: Script
    plan: core.RunPlan
    process: ScriptProcess | None = None

    @property
    def is_keeping_anchors(self) -> bool:
        """Or has yet to begin with that."""
        return self.plan.anchoring is not None and not (self.process and self.process.has_result())


class Overlap:
    """A run that had company counts only if nothing went wrong in it. Otherwise it is made again,
    and all runs from then on have the machine to themselves."""

    def __init__(self, setup: Setup, servers: Servers) -> None:
        self._setup = setup
        self._servers = servers
        self._jobs = _jobs_for(setup)
        self._least_free = memory.free_on_host() // 2
        self._announced: dict[bytes, _Announced] = {}
        self._taken: list[ScriptProcess] = []  # They may not have ended yet.
        self._has_overlapped = False
        self._has_batches = False  # The first run that shares them saves them for the others.

    def expect(self, script: Script, plan: core.RunPlan) -> None:
        can_begin = self._jobs > 1 and (self._has_batches or not plan.shares_batches)
        if can_begin and (key := core.pack_plan(plan)) not in self._announced:
            self._drop_users_of_anchors(plan)
            self._announced[key] = _Announced(script, plan)

    def answer(self, script: Script, plan: core.RunPlan) -> core.Trace:
        if plan.shares_batches and not self._has_batches:
            self._has_batches, self._has_overlapped = True, False
            self.close()
        known = self._announced.pop(core.pack_plan(plan), None)
        if not (known and known.process):
            self._drop_users_of_anchors(plan)
        if self._jobs > 1 and (self._announced or self._has_overlapped):
            process = (known and known.process) or self._begin(script, plan, is_ahead=False)
            if trace := self._await(_Announced(script, plan, process)):
                return trace
            self._jobs = 1
            self.close()
        return run_in_process(self._setup, script, plan, None, self._servers)

    def close(self) -> None:
        for key in list(self._announced):
            self._drop(key)
        while self._taken:
            self._taken.pop().close()

    def _await(self, run: _Announced) -> core.Trace | None:
        process = run.process
        assert process is not None
        self._taken.append(process)
        process.let_follow()
        with terminating_as_on_ctrl_c():
            while True:
                self._fill_jobs(run)
                if process.has_result() or process.has_ended(within=_SECONDS_BETWEEN_LOOKS):
                    break
                if memory.free_on_host() < self._least_free:
                    return None
            with suppress(ConfigError, RemoteError):
                trace = process.trace()
                # A script that finds its port taken may also just exit.
                if trace.facts.watched and not (trace.facts.failure or process.needs_all_memory):
                    return trace
        return None

    def _fill_jobs(self, awaited: _Announced) -> None:
        for process in [process for process in self._taken[:-1] if process.has_ended()]:
            self._taken.remove(process)
            process.close()
        runs = self._announced.values()
        busy = 1 + sum(not run.process.has_ended() for run in runs if run.process)
        unready = {_side_of(run.plan) for run in (awaited, *runs) if run.is_keeping_anchors}

        def must_wait(run: _Announced) -> bool:
            return run.plan.following is not None and _side_of(run.plan) in unready

        queue = sorted((run for run in runs if not run.process), key=must_wait)
        for run in queue[: max(self._jobs - busy, 0)]:
            run.process = self._begin(run.script, run.plan, is_ahead=True)
            self._has_overlapped = True
        for run in runs:
            if run.process and not must_wait(run):
                run.process.let_follow()

    def _begin(self, script: Script, plan: core.RunPlan, *, is_ahead: bool) -> ScriptProcess:
        return ScriptProcess(self._setup, script, plan, self._servers, is_ahead=is_ahead)

    def _drop_users_of_anchors(self, plan: core.RunPlan) -> None:
        """A run that keeps anchors removes its side's earlier ones."""
        side = plan.anchoring and _side_of(plan)
        for key, run in list(self._announced.items()):
            if side and _side_of(run.plan) == side:
                self._drop(key)

    def _drop(self, key: bytes) -> None:
        if process := self._announced.pop(key).process:
            process.close()


def _side_of(plan: core.RunPlan) -> str | None:
    anchors = plan.anchoring or plan.following
    return anchors.set.partition("/")[0] if anchors else None


def _jobs_for(setup: Setup) -> int:
    """Without the shield, runs would meet in the user's files. On a CPU, one fills all cores."""
    given = os.environ.get("GRADAUDIT_JOBS")
    if given and not (given.isascii() and given.isdigit() and int(given) > 0):
        raise ConfigError(f"GRADAUDIT_JOBS must be a whole number from 1; got {given!r}")
    if not shield.is_wanted():
        return 1
    if given:
        return int(given)
    cores = len(os.sched_getaffinity(0)) if setup.device.type == "cuda" else 1
    return min(int(cores * _JOBS_FOR_A_CORE), _MOST_JOBS)

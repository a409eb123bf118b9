"""Records a script into a trace."""

import json
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import datetime, timezone
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from gradaudit._audit.ranks import Counts, on_started_ranks, with_own_ranks
from gradaudit._errors import OwnRanksError, RemoteError
from gradaudit._native import core
from gradaudit._runners.determinism import with_determinism
from gradaudit._runners.ranks.exchange import Exchange, between_ranks
from gradaudit._runners.ranks.lockstep import run_together
from gradaudit._runners.scripts.process import run_in_process
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import Setup, prepare
from gradaudit._torch.internals import has_other_ranks
from gradaudit._torch.source import encodable

# A recording cannot run again with a larger log, as an audit does.
_LOG_RECORDS = 32768


def record(
    path: Path, config: Path | None, settings: dict[str, Any], *, noise: bool
) -> tuple[int, int]:
    """Returns how many steps were stored, and the most records that one of them lost."""
    is_new = not path.exists()

    def attempt(chosen: Mapping[str, Any], counts: Counts) -> tuple[int, int]:
        work = partial(_record_here, path, config, chosen, noise)
        try:
            return on_started_ranks(counts.candidate, work) if counts.must_start else work()
        except OwnRanksError:
            if is_new:
                shutil.rmtree(path, ignore_errors=True)
            raise

    return with_own_ranks(config, {**settings, "reference": None, "reference_ranks": None}, attempt)


def _record_here(
    path: Path, config: Path | None, settings: Mapping[str, Any], noise: bool
) -> tuple[int, int]:
    with ExitStack() as stack:
        setup, (script, _) = prepare(config, settings, stack)
        assert isinstance(script, Script)
        exchange = stack.enter_context(between_ranks()) if has_other_ranks() else None
        if setup.rank == 0:
            provenance = json.dumps(_provenance(setup, script))
            core.Recording.create(path, setup.config, provenance, exchange.size if exchange else 1)
        if exchange:
            exchange.gather(b"")
        recording = core.Recording.open(path.absolute())
        servers = Servers(stack)
        lost = with_determinism(
            setup, lambda chosen: _record_runs(chosen, script, recording, exchange, servers, noise)
        )
        return len(list(recording.folder(setup.rank, 0).glob("step*"))), lost


def plans(seed: int, *, noise: bool) -> Iterator[core.RunPlan]:
    """The run itself, and then its noise runs in mirrored pairs."""
    for number in range(1 + core.NOISE_RUNS * noise):
        plan = core.RunPlan(core.Role.CANDIDATE)
        plan.log_records = _LOG_RECORDS
        plan.note_layers = number == 0
        plan.placing = core.Placing() if has_other_ranks() else None
        if number > 0:
            plan.jitter = core.Jitter(number - 1, seed, 0)
            plan.stage = core.Stage.NONE
        yield plan


def _record_runs(
    setup: Setup,
    script: Script,
    recording: core.Recording,
    exchange: Exchange | None,
    servers: Servers,
    noise: bool,
) -> int:
    lost = 0
    itself, *noise_runs = enumerate(plans(setup.config.seed, noise=noise))
    # The run itself keeps what it writes, so it comes last.
    for number, plan in (*noise_runs, itself):

        def run(plan: core.RunPlan, number: int = number) -> core.Trace:
            folder = recording.folder(setup.rank, number)
            trace = run_in_process(setup, script, plan, exchange, servers, folder)
            if failure := trace.facts.failure:
                which = f"noise run {number} of " if number else ""
                raise RemoteError(f"{which}{script.path.name} failed.\n{failure.traceback}")
            return trace

        trace = run(plan) if exchange is None else run_together(setup.config, exchange, run, plan)
        lost = max(lost, trace.lost)
    return lost


def _provenance(setup: Setup, script: Script) -> dict[str, Any]:
    is_cuda = setup.device.type == "cuda"
    return {
        "gradaudit": metadata.version("gradaudit"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if is_cuda else None,
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(setup.device)
        if is_cuda
        else f"cpu ({torch.backends.cpu.get_cpu_capability()})",
        "command": [encodable(word) for word in (script.path.name, *script.arguments)],
        "commit": _commit(script.path.parent),
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


def _commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None

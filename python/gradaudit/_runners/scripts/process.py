"""Starts the process of one run of a script, and takes its result."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._native import core
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts import shield
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.setup import Setup

_OUTPUT_SHOWN = 2000  # Bytes.


@dataclass(frozen=True)
class Job:
    setup: Setup
    script: Script
    plan: bytes
    store_in: Path | None  # A recording's folder for this run. Then the result has no records.
    parent: int | None  # None under the shield, which ends the run itself.


@dataclass(frozen=True)
class Result:
    trace: bytes = b""
    config_error: str = ""
    traceback: str = ""


def run_in_process(
    setup: Setup,
    script: Script,
    plan: core.RunPlan,
    exchange: Exchange | None,
    store_in: Path | None = None,
) -> core.Trace:
    """Only a recording's own run shows the script's output, reads standard input and keeps the
    files that it writes."""
    is_shown = store_in is not None and plan.jitter is None
    is_shielded = shield.is_wanted() and not is_shown
    job = Job(setup, script, core.pack_plan(plan), store_in, None if is_shielded else os.getpid())
    with tempfile.TemporaryDirectory(prefix="gradaudit-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-m", "gradaudit._runners.scripts.child", name]
        if is_shielded:
            own = [folder, setup.scratch, *([store_in.parent] if store_in else [])]
            command[:0] = shield.command(script, shield.new_store(setup.scratch, exchange), own)
        with (folder / "output").open("w+b") as output:
            status = subprocess.call(
                command,
                cwd=script.folder,
                env=_environment(setup, exchange),
                stdin=None if is_shown else subprocess.DEVNULL,
                stdout=None if is_shown else output,
                stderr=None if is_shown else subprocess.STDOUT,
            )
            output.seek(max(0, output.tell() - _OUTPUT_SHOWN))
            said = output.read().decode(errors="replace").strip()
        if is_shielded and status == shield.CANNOT_START:
            raise ConfigError(
                f"cannot keep {script.path.name} from changing your files ({said}). That needs "
                "ptrace and seccomp, and no debugger. If the script may write as it likes in "
                "every run, set GRADAUDIT_SHIELD=off"
            )
        said = f"The end of its output:\n{said}\n\n" if said else ""
        if not (folder / "result").exists():
            how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else "ended abruptly"
            raise RemoteError(f"{script.path.name} {how}, with status {status}. {said}".strip())
        result: Result = pickle.loads((folder / "result").read_bytes())
    if result.config_error:
        raise ConfigError(result.config_error)
    if result.traceback:
        raise RemoteError(f"{script.path.name} failed. {said}{result.traceback}")
    return core.unpack_trace(result.trace)


def _environment(setup: Setup, exchange: Exchange | None) -> dict[str, str]:
    environment = dict(os.environ)
    environment.setdefault("PYTHONHASHSEED", "0")  # The order of a set must not differ by run.
    if setup.config.device.text == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if "MASTER_PORT" in environment and (exchange or "TORCHELASTIC_RUN_ID" in environment):
        # The script starts a process group of its own, which must not meet an earlier run's keys.
        with socket.socket() as spare:
            spare.bind(("", 0))
            port = b"%d" % spare.getsockname()[1]
        environment["MASTER_PORT"] = (exchange.gather(port)[0] if exchange else port).decode()
        environment["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    return environment

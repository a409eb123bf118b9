"""Has each run of a script made in a process of its own, and takes its result."""

import os
import pickle
import signal
import socket
import tempfile
from pathlib import Path

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._native import core
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts import shield
from gradaudit._runners.scripts.job import JOB, OUTPUT, RESULT, Job, Result
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers
from gradaudit._runners.setup import Setup

_OUTPUT_SHOWN = 2000  # Bytes.


def run_in_process(
    setup: Setup,
    script: Script,
    plan: core.RunPlan,
    exchange: Exchange | None,
    servers: Servers,
    store_in: Path | None = None,
) -> core.Trace:
    """Only a recording's own run shows the script's output, reads standard input and keeps the
    files that it writes."""
    is_shown = store_in is not None and plan.jitter is None
    is_shielded = shield.is_wanted() and not is_shown
    guard = _shield_for(setup, script, exchange, store_in) if is_shielded else None
    job = Job(setup, script, core.pack_plan(plan), store_in, _new_port(exchange), is_shown, guard)
    with tempfile.TemporaryDirectory(dir=setup.scratch) as name:
        folder = Path(name)
        (folder / JOB).write_bytes(pickle.dumps(job))
        server = servers.start(script.folder, hides_gpus=setup.config.device.text == "cpu")
        status = server.run(folder)
        said = _end_of(folder / OUTPUT)
        if is_shielded and status == shield.CANNOT_START:
            raise ConfigError(
                f"cannot keep {script.path.name} from changing your files ({said}). That needs "
                "ptrace and seccomp, and no debugger. If the script may write as it likes in "
                "every run, set GRADAUDIT_SHIELD=off"
            )
        said = f"The end of its output:\n{said}\n\n" if said else ""
        if not (folder / RESULT).exists():
            how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else "ended abruptly"
            raise RemoteError(f"{script.path.name} {how}, with status {status}. {said}".strip())
        result: Result = pickle.loads((folder / RESULT).read_bytes())
    if result.config_error:
        raise ConfigError(result.config_error)
    if result.traceback:
        raise RemoteError(f"{script.path.name} failed. {said}{result.traceback}")
    return core.unpack_trace(result.trace)


def _shield_for(
    setup: Setup, script: Script, exchange: Exchange | None, store_in: Path | None
) -> shield.Shield:
    store = shield.empty_store(setup.scratch, exchange.gather if exchange else None)
    return shield.for_run(script, store, [setup.scratch, *([store_in.parent] if store_in else [])])


def _end_of(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_SHOWN))
        return file.read().decode(errors="replace").strip()


def _new_port(exchange: Exchange | None) -> dict[str, str]:
    """A script starts a process group of its own, which must not meet an earlier run's keys."""
    if "MASTER_PORT" not in os.environ or not (exchange or "TORCHELASTIC_RUN_ID" in os.environ):
        return {}
    with socket.socket() as spare:
        spare.bind(("", 0))
        port = b"%d" % spare.getsockname()[1]
    port = exchange.gather(port)[0] if exchange else port
    return {"MASTER_PORT": port.decode(), "TORCHELASTIC_USE_AGENT_STORE": "False"}

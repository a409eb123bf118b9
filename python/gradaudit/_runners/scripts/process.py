"""Has each run of a script made in a process of its own, and takes its result."""

import os
import pickle
import signal
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._native import core
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts import shield
from gradaudit._runners.scripts.job import JOB, OUTPUT, RESULT, Job, Result
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Server
from gradaudit._runners.setup import Setup

_OUTPUT_SHOWN = 2000  # Bytes.


def run_in_process(
    setup: Setup,
    script: Script,
    plan: core.RunPlan,
    exchange: Exchange | None,
    servers: "Servers",
    store_in: Path | None = None,
) -> core.Trace:
    """Only a recording's own run shows the script's output, reads standard input and keeps the
    files that it writes."""
    is_shown = store_in is not None and plan.jitter is None
    job = Job(setup, script, core.pack_plan(plan), store_in, _new_port(exchange), is_shown)
    with tempfile.TemporaryDirectory(dir=setup.scratch) as name:
        folder = Path(name)
        (folder / JOB).write_bytes(pickle.dumps(job))
        server = servers.ready_for(job, exchange)
        status = server.run(folder)
        said = _end_of(servers.log if server.has_ended else folder / OUTPUT)
        if server.has_ended and status == shield.CANNOT_START:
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


class Servers:
    """Those of one audit, each started when it is first needed."""

    def __init__(self, scratch: Path, stack: ExitStack) -> None:
        self.log = scratch / "server.log"
        self._scratch = scratch
        self._stack = stack
        self._started: dict[object, Server] = {}

    def ready_for(self, job: Job, exchange: Exchange | None) -> Server:
        is_shielded = shield.is_wanted() and not job.is_shown
        store = shield.empty_store(self._scratch, exchange) if is_shielded else None
        own = [self._scratch, *([job.store_in.parent] if job.store_in else [])]
        prefix = shield.command(job.script, store, own) if store else []
        key = job.script.folder, job.is_shown, *prefix
        if key not in self._started or self._started[key].has_ended:
            log = None if job.is_shown else self.log
            self._started[key] = Server(prefix, job.script.folder, _environment(job.setup), log)
            self._stack.callback(self._started[key].close)
        return self._started[key]


def _end_of(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_SHOWN))
        return file.read().decode(errors="replace").strip()


def _environment(setup: Setup) -> dict[str, str]:
    environment = dict(os.environ)
    environment.setdefault("PYTHONHASHSEED", "0")  # The order of a set must not differ by run.
    if setup.config.device.text == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _new_port(exchange: Exchange | None) -> dict[str, str]:
    """A script starts a process group of its own, which must not meet an earlier run's keys."""
    if "MASTER_PORT" not in os.environ or not (exchange or "TORCHELASTIC_RUN_ID" in os.environ):
        return {}
    with socket.socket() as spare:
        spare.bind(("", 0))
        port = b"%d" % spare.getsockname()[1]
    port = exchange.gather(port)[0] if exchange else port
    return {"MASTER_PORT": port.decode(), "TORCHELASTIC_USE_AGENT_STORE": "False"}

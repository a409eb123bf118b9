"""Has each run of a script made in a process of its own, and takes its result."""

import os
import pickle
import select
import shutil
import signal
import socket
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._native import core
from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.scripts import shield
from gradaudit._runners.scripts.job import JOB, OUTPUT, RESULT, WAIT, Job, Result
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.server import Servers, terminating_as_on_ctrl_c
from gradaudit._runners.setup import Setup

_OUTPUT_SHOWN = 2000  # Bytes.
_SECONDS_TO_END = 30


class ScriptProcess:
    """One run. It begins at once, and ends with `close` at the latest."""

    def __init__(
        self,
        setup: Setup,
        script: Script,
        plan: core.RunPlan,
        servers: Servers,
        exchange: Exchange | None = None,
        store_in: Path | None = None,
        *,
        is_ahead: bool = False,
    ) -> None:
        """Only a recording's own run shows the script's output, reads standard input and keeps the
        files that it writes."""
        is_shown = store_in is not None and plan.jitter is None
        self._script = script
        self._folder = folder = Path(tempfile.mkdtemp(dir=setup.scratch))
        self._is_shielded = shield.is_wanted() and not is_shown
        guard = (
            _shield_for(setup, script, folder, exchange, store_in) if self._is_shielded else None
        )
        packed, ports = core.pack_plan(plan), _new_port(exchange)
        job = Job(setup, script, packed, store_in, ports, is_shown, guard, is_ahead)
        (folder / JOB).write_bytes(pickle.dumps(job))
        self._is_waiting = is_ahead and plan.following is not None
        if self._is_waiting:
            (folder / WAIT).touch()
        self._server = servers.start(script.folder, hides_gpus=setup.config.device.text == "cpu")
        self._channel = self._server.begin(folder)
        self.needs_all_memory = False

    def let_follow(self) -> None:
        """A run that is begun ahead waits for this before it reads anchors."""
        if self._is_waiting:
            (self._folder / WAIT).unlink()
            self._is_waiting = False

    def has_ended(self, within: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        return bool(poll.poll(1000 * within))

    def has_result(self) -> bool:
        """To give back a GPU then takes it about a second more."""
        return (self._folder / RESULT).exists()

    def trace(self) -> core.Trace:
        """Waits for its end, unless it has a result."""
        status = 0 if self.has_result() else self._server.status_of(self._channel)
        name, said = self._script.path.name, _end_of(self._folder / OUTPUT)
        if self._is_shielded and status == shield.CANNOT_START:
            raise ConfigError(
                f"cannot keep {name} from changing your files ({said}). That needs ptrace and "
                "seccomp, and no debugger. If the script may write as it likes in every run, set "
                "GRADAUDIT_SHIELD=off"
            )
        said = f"The end of its output:\n{said}\n\n" if said else ""
        if not self.has_result():
            how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else "ended abruptly"
            raise RemoteError(f"{name} {how}, with status {status}. {said}".strip())
        result: Result = pickle.loads((self._folder / RESULT).read_bytes())
        self.needs_all_memory = result.needs_all_memory
        if result.config_error:
            raise result.config_error
        if result.traceback:
            raise RemoteError(f"{name} failed. {said}{result.traceback}")
        return core.unpack_trace(result.trace)

    def close(self) -> None:
        if self.has_result():
            self.has_ended(within=_SECONDS_TO_END)  # It may clean up after itself.
        with self._channel, suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
            self.has_ended(within=_SECONDS_TO_END)
        # What is left goes with the scratch folder.
        shutil.rmtree(self._folder, ignore_errors=True)


def run_in_process(
    setup: Setup,
    script: Script,
    plan: core.RunPlan,
    exchange: Exchange | None,
    servers: Servers,
    store_in: Path | None = None,
) -> core.Trace:
    with (
        terminating_as_on_ctrl_c(),
        closing(ScriptProcess(setup, script, plan, servers, exchange, store_in)) as process,
    ):
        return process.trace()


def _shield_for(
    setup: Setup, script: Script, folder: Path, exchange: Exchange | None, store_in: Path | None
) -> shield.Shield:
    """Ranks share one store. Any other run has one in its own `folder`, since runs may overlap."""
    if exchange:
        store = shield.empty_store(setup.scratch, exchange.gather)
    else:
        store = shield.empty_store(folder)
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

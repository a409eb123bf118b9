"""The process that imports torch once, and forks each run of a script."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gradaudit._errors import Terminated


class Servers:
    """Those of one command or audit. They end with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._started: dict[tuple[Path, bool], Server] = {}

    def start(self, folder: Path, *, hides_gpus: bool) -> "Server":
        """Unless it is running. Its import goes on beside whatever the caller does next."""
        key = folder, hides_gpus
        if key not in self._started or self._started[key].has_ended:
            environment = dict(os.environ)
            environment.setdefault("PYTHONHASHSEED", "0")  # A set's order must not differ by run.
            if hides_gpus:
                environment["CUDA_VISIBLE_DEVICES"] = ""
            self._started[key] = Server(folder, environment)
            self._stack.callback(self._started[key].close)
        return self._started[key]


class Server:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            arguments = str(theirs.fileno()), str(os.getpid())
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gradaudit._runners.scripts.child", *arguments],
                cwd=folder,
                env=environment,
                pass_fds=[theirs.fileno()],
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def begin(self, job: Path) -> socket.socket:
        """Returns the run's channel. Shutting it for writing ends the run."""
        channel, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [os.fsencode(job)], [theirs.fileno()])
        return channel

    def status_of(self, channel: socket.socket) -> int:
        """Waits for the run's exit status, or the server's own if that has ended."""
        with suppress(ConnectionError), channel.makefile("rb") as replies:
            if reply := replies.readline():
                return int(reply)
        self._process.kill()
        return self._process.wait()

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


def _terminate(*_: object) -> None:
    raise Terminated


@contextmanager
def terminating_as_on_ctrl_c() -> Iterator[None]:
    """So that what the runs wrote is removed."""
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _terminate)
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield

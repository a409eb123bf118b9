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
from typing import BinaryIO


class Server:
    def __init__(
        self, prefix: list[str], folder: Path, environment: dict[str, str], log: Path | None
    ) -> None:
        """`prefix` stands before its command. Without a `log`, it has our standard streams."""
        self._socket, theirs = socket.socketpair()
        self._replies: BinaryIO = self._socket.makefile("rb")
        module = "gradaudit._runners.scripts.child"
        with theirs, ExitStack() as stack:
            output = stack.enter_context(log.open("wb")) if log else None
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-m", module, str(theirs.fileno())],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL if log else None,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def run(self, job: Path) -> int:
        """Returns the exit status of the run, or the server's own if that has ended."""
        with _terminating_as_on_ctrl_c(), suppress(ConnectionError):
            self._socket.sendall(os.fsencode(job).hex().encode() + b"\n")
            if reply := self._replies.readline():
                return int(reply)
        return self._process.wait()

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
        self._process.kill()
        self._process.wait()


@contextmanager
def _terminating_as_on_ctrl_c() -> Iterator[None]:
    """So that what the runs wrote is removed."""
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield

"""The server's own side: `python -m gradaudit._runners.scripts.child DESCRIPTOR PARENT`."""

import atexit
import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

if TYPE_CHECKING:
    from gradaudit._runners.scripts.job import Job

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# For threads that a script would have stopped, had it been let run to its end.
_SECONDS_TO_EXIT = 10


def serve(channel: socket.socket, parent: int) -> None:
    """It also returns in each fork, whose interpreter then ends."""
    atexit.register(_exit_at_once)  # The first to be registered is the last to run.
    _die_with(parent)
    server = os.getpid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A process that has started CUDA cannot fork, and asking for a GPU would start it.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        import_module("gradaudit._runners.scripts.runner")
        import_module("gradaudit._torch.compiler").load()
    from gradaudit._runners.scripts.job import JOB

    gc.freeze()  # Collections in a run then neither walk nor copy all that.
    with channel, channel.makefile("rb") as requests:
        for line in requests:
            folder = Path(os.fsdecode(bytes.fromhex(line.decode())))
            job: Job = pickle.loads((folder / JOB).read_bytes())
            if (child := os.fork()) == 0:
                break
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if not job.is_shown:
                _end_descendants()
            channel.sendall(b"%d\n" % status)
        else:
            return
    _die_with(server)
    _run(job, folder)
    if job.is_shown:
        atexit.unregister(_exit_at_once)  # The files that it has left open must be written.
        gc.unfreeze()  # Or extensions report their objects as leaked.


def _exit_at_once() -> None:
    """To free all objects, a fork would copy all its pages, which takes seconds."""
    os._exit(0)


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # No signal comes for a death that is past.
        os._exit(1)


def _end_descendants() -> None:
    """All that a run left are this process's children now, or will be when their parents end."""
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for status in Path("/proc").glob("[0-9]*/stat"):
                with suppress(OSError):
                    if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(status.parent.name), signal.SIGKILL)


def _run(job: "Job", folder: Path) -> None:
    from gradaudit._errors import ConfigError
    from gradaudit._native import core
    from gradaudit._runners.scripts.job import OUTPUT, RESULT, Result
    from gradaudit._runners.scripts.runner import ScriptRunner
    from gradaudit._runners.scripts.trackers import keep_trackers_local
    from gradaudit._torch.source import user_traceback

    os.chdir(job.script.folder)
    os.environ.update(job.environment)
    if not job.is_shown:
        keep_trackers_local(folder)
        with Path(os.devnull).open("rb") as nothing, (folder / OUTPUT).open("ab") as output:
            for number, file in enumerate((nothing, output, output)):
                os.dup2(file.fileno(), number)
    if job.shield:
        job.shield.enter()
    has_stopped = True
    try:
        writer = None if job.store_in is None else core.RunWriter(job.store_in)
        trace = ScriptRunner(job.setup, job.script, writer).answer(core.unpack_plan(job.plan))
        has_stopped = trace.facts.stopped or trace.facts.failure is not None
        result = Result(trace=core.pack_trace(trace))
    except ConfigError as error:
        result = Result(config_error=str(error))
    except Exception as error:
        result = Result(traceback=user_traceback(error))
    (folder / "draft").write_bytes(pickle.dumps(result))
    (folder / "draft").rename(folder / RESULT)
    if has_stopped:
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [0])
        timer.daemon = True
        timer.start()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))

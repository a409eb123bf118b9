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
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradaudit._runners.imports import import_for_forks

if TYPE_CHECKING:
    from gradaudit._runners.scripts.job import Job

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_PATH = 4096

# For threads that a script would have stopped, had it been let run to its end.
_SECONDS_TO_EXIT = 10


def serve(channel: socket.socket, parent: int) -> None:
    """It also returns in each fork, whose interpreter then ends."""
    atexit.register(_exit_at_once)  # The first to be registered is the last to run.
    # Ctrl-C reaches the whole group, and it is for the audit to end its runs.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with(parent)
    server = os.getpid()
    import_for_forks("gradaudit._runners.scripts.runner")
    from gradaudit._runners.scripts.job import JOB

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the keepers.
    with channel:
        while True:
            request, descriptors, _, _ = socket.recv_fds(channel, _LONGEST_PATH, 1)
            if not request:
                return
            if os.fork() == 0:
                break
            os.close(descriptors[0])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _die_with(server)
    folder = Path(os.fsdecode(request))
    job: Job = pickle.loads((folder / JOB).read_bytes())
    with socket.socket(fileno=descriptors[0]) as replies:
        _fork_kept(replies, job)
    _run(job, folder, on_interrupt)
    if job.is_shown:
        atexit.unregister(_exit_at_once)  # The files that it has left open must be written.
        gc.unfreeze()  # Or extensions report their objects as leaked.


def _fork_kept(channel: socket.socket, job: "Job") -> None:
    """Returns in the run. This process stays as its keeper, and replies with its status."""
    keeper = os.getpid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (child := os.fork()) == 0:
        _die_with(keeper)
        return

    def end_when_told() -> None:
        with suppress(ConnectionError):
            channel.recv(1)
        os.kill(child, signal.SIGKILL)

    threading.Thread(target=end_when_told, daemon=True).start()
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # So its id stays its own.
    assert ended is not None
    if not job.is_shown:
        _end_descendants(but=child)
    channel.sendall(b"%d\n" % (ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)))
    os._exit(0)


def _exit_at_once() -> None:
    """To free all objects, a fork would copy all its pages, which takes seconds."""
    os._exit(0)


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # No signal comes for a death that is past.
        os._exit(1)


def _end_descendants(*, but: int) -> None:
    """All that a run left are this process's children now, or will be when their parents end."""
    while children := _children() - {but}:
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _children() -> set[int]:
    children = set()
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(status.parent.name))
    return children


def _run(job: "Job", folder: Path, on_interrupt: Any) -> None:
    from gradaudit._errors import ConfigError
    from gradaudit._native import core
    from gradaudit._runners.scripts import memory
    from gradaudit._runners.scripts.job import OUTPUT, RESULT, WAIT, Result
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
    signal.signal(signal.SIGINT, on_interrupt)
    if job.is_ahead:
        memory.be_killed_first()
    if job.shield:
        job.shield.enter()
    job.setup.anchors.wait_while(folder / WAIT)
    has_stopped = True
    try:
        writer = None if job.store_in is None else core.RunWriter(job.store_in)
        with memory.noting_need() as needs_all_memory:
            trace = ScriptRunner(job.setup, job.script, writer).answer(core.unpack_plan(job.plan))
        has_stopped = trace.facts.stopped or trace.facts.failure is not None
        result = Result(trace=core.pack_trace(trace), needs_all_memory=needs_all_memory())
    except ConfigError as error:
        result = Result(config_error=error)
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

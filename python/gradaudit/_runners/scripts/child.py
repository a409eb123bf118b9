"""The process of one run of a script: `python -m gradaudit._runners.scripts.child FOLDER`."""

import ctypes
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

_PR_SET_PDEATHSIG = 1

# For threads that a script would have stopped, had it been let run to its end.
_SECONDS_TO_EXIT = 10


def main(folder: Path) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Never outlive the audit.

    from gradaudit._errors import ConfigError
    from gradaudit._native import core
    from gradaudit._runners.scripts.process import Job, Result
    from gradaudit._runners.scripts.runner import ScriptRunner
    from gradaudit._torch.source import user_traceback

    job: Job = pickle.loads((folder / "job").read_bytes())
    if job.parent not in (None, os.getppid()):
        return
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
    except KeyboardInterrupt:
        return
    (folder / "draft").write_bytes(pickle.dumps(result))
    (folder / "draft").rename(folder / "result")
    if has_stopped:
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [0])
        timer.daemon = True
        timer.start()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

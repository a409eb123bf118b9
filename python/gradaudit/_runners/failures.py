"""Describes the exception that ended a candidate run."""

import traceback

from gradaudit._backends.host_syncs import ON_DEVICE
from gradaudit._errors import NotCapturableError
from gradaudit._native import core
from gradaudit._torch import compiler, source

# By words of CUDA's and torch's messages.
_FIXES = {
    "not permitted when stream is capturing": ON_DEVICE,
    "Cannot copy between CPU and CUDA tensors during": (
        "make such tensors on the device before the capture; torch.tensor, a list as an index, and "
        "a number given to a distribution all copy from the host"
    ),
}


def describe_failure(
    error: BaseException, step: int | None, end_error: BaseException | None
) -> core.Failure:
    """`end_error` is what ending a capture raised, which only follows from an error within it."""
    while error.__context__ is not None and (error is end_error or _is_aftermath(error)):
        error = error.__context__
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, NotCapturableError):
        message, fix = summary, error.fix
    elif inner := compiler.backends_error(error):
        reason = str(inner).strip().partition("\n")[0]
        message = f"the compiler raised {type(inner).__name__}: {reason}"
        fix = "keep this code out of the graph with torch.compiler.disable, or mend the backend"
    else:
        message = f"the loop raised {type(error).__name__}: {summary}"
        fix = next((fix for words, fix in _FIXES.items() if words in summary), "")
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return core.Failure(
        step=step,
        message=source.encodable(message),
        fix=fix,
        source=source.user_line(reversed(frames)),
        traceback=source.encodable(source.user_traceback(error)),
        is_of_emulation=isinstance(error, NotCapturableError) and error.is_of_emulation,
    )


def _is_aftermath(error: BaseException) -> bool:
    return "previous error during capture" in str(error)

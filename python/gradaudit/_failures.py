"""Describes the exception that ended a candidate run."""

import traceback

from gradaudit import _source
from gradaudit._backends.host_syncs import ON_DEVICE
from gradaudit._errors import NotCapturableError
from gradaudit._native import core


def describe_failure(
    error: BaseException, step: int | None, end_error: BaseException | None
) -> core.Failure:
    """`end_error` is what ending a capture raised, which only follows from an error within it."""
    while error.__context__ is not None and (error is end_error or _is_aftermath(error)):
        error = error.__context__
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, NotCapturableError):
        message, fix = summary, error.fix
    else:
        message = f"the loop raised {type(error).__name__}: {summary}"
        fix = ON_DEVICE if "not permitted when stream is capturing" in summary else ""
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return core.Failure(
        step=step,
        message=_source.encodable(message),
        fix=fix,
        source=_source.user_line(reversed(frames)),
        traceback=_source.encodable(_source.user_traceback(error)),
    )


def _is_aftermath(error: BaseException) -> bool:
    return "previous error during capture" in str(error)

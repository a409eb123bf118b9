"""Names the audited loops for the report."""

import inspect
import shlex
from functools import partial
from typing import Any

import torch

from gradaudit._native import core
from gradaudit._runners.setup import Loops
from gradaudit._torch import source


def name_subject(report: core.Report, config: core.Config, loops: Loops) -> None:
    train = _of_target(config.train) or name_of_function(loops.train)
    reference = _of_target(config.reference) or name_of_function(loops.reference)
    is_same = loops.reference == loops.train
    names = train, "" if is_same else reference, str(torch.__version__)
    report.set_subject(*map(source.encodable, names))


def _of_target(target: core.LoopTarget | None) -> str:
    if target is None:
        return ""
    return shlex.join([target.text, *target.arguments]) if target.is_script else target.text


def name_of_function(loop: Any) -> str:
    if isinstance(loop, partial):
        keywords = (f"{key}={_of_argument(value)}" for key, value in loop.keywords.items())
        arguments = ", ".join([*map(_of_argument, loop.args), *keywords])
        return f"{name_of_function(loop.func)}({arguments})"
    name = getattr(loop, "__qualname__", type(loop).__qualname__)
    code = getattr(inspect.unwrap(loop), "__code__", None)
    return f"{source.shown(code.co_filename)}:{name}" if code else name


def _of_argument(value: Any) -> str:
    """The text of anything else may be long, or hold an address."""
    is_plain = value is None or isinstance(value, (int, float, str, torch.dtype))
    return repr(value) if is_plain else "..."

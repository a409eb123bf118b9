"""The options and the output that all commands with a report share."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gradaudit._errors import ConfigError

# The formats need NumPy and rich, which `--help` and the other commands should not wait for.
if TYPE_CHECKING:
    from gradaudit._report.report import Report

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        metavar="PATH",
        type=Path,
        action="append",
        default=[],
        help="also write the report as .html, .json, .xml (JUnit) or .txt; may be repeated",
    )
    parser.add_argument(
        "--tensorboard", metavar="DIR", type=Path, help="write each step's statistics there"
    )


def check(arguments: argparse.Namespace) -> None:
    """Refuses what cannot be written before the audit, not after it."""
    from gradaudit._report import tensorboard
    from gradaudit._report.formats import renderer_for

    for path in arguments.report:
        renderer_for(path)
    if arguments.tensorboard:
        tensorboard.writer_type()


def deliver(report: "Report", arguments: argparse.Namespace) -> None:
    """One place that cannot be written does not cost the others."""
    targets: list[tuple[str, Callable[[], None]]] = []
    targets += [(str(path), partial(report.write, path)) for path in arguments.report]
    if folder := arguments.tensorboard:
        targets.append((str(folder), partial(report.write_tensorboard, folder)))
    targets.append(("standard output", partial(_show, report)))
    problems = []
    for place, write in targets:
        try:
            write()
        except OSError as error:
            problems.append(f"{place}: cannot write the report: {error.strerror}")
    if problems:
        raise ConfigError("\n".join(problems))


def _show(report: "Report") -> None:
    from gradaudit._report import terminal

    if sys.stdout is None or sys.stdout.closed:
        return
    try:
        terminal.show(report._content)
    except OSError as error:
        # Python would try the rest again as it exits, and then change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # Its reader has seen enough.
            raise

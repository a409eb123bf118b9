"""The options and the output that all commands with a report share."""

import argparse
from collections.abc import Callable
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
    """A file that cannot be written does not cost the others."""
    from gradaudit._report import terminal

    terminal.show(report._content)
    targets: list[tuple[Path, Callable[[Path], None]]] = []
    targets += [(path, report.write) for path in arguments.report]
    if arguments.tensorboard:
        targets.append((arguments.tensorboard, report.write_tensorboard))
    problems = []
    for path, write in targets:
        try:
            write(path)
        except OSError as error:
            problems.append(f"{path}: cannot write the report: {error.strerror}")
    if problems:
        raise ConfigError("\n".join(problems))

"""compare two traces; needs no GPU"""

import argparse
from pathlib import Path

from gradaudit._cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", metavar="REFERENCE_TRACE", type=Path)
    parser.add_argument("candidate", metavar="CANDIDATE_TRACE", type=Path)
    parser.add_argument(
        "--config", metavar="C", type=Path, help="wins over the config of the candidate's recording"
    )
    output.configure(parser)


def main(arguments: argparse.Namespace) -> int:
    output.check(arguments)

    from gradaudit._native import core
    from gradaudit._report.report import Report

    reference, candidate = map(core.Recording.open, (arguments.reference, arguments.candidate))
    config = candidate.config
    config.read_settings("steps: null", "diff")  # Each trace knows where it starts and ends.
    if arguments.config:
        config.read_file(arguments.config)
    report = Report(core.diff(config, reference, candidate))
    output.deliver(report, arguments)
    return output.STATUS[report.verdict]

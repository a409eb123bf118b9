"""audit a training loop"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from gradaudit._cli import output, target
from gradaudit._cli.progress import progress_display
from gradaudit._errors import ConfigError
from gradaudit._runners.scripts.server import Servers

if TYPE_CHECKING:
    from gradaudit._report.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [OPTIONS] SCRIPT.py [ARGS...]\n"
        "       %(prog)s [OPTIONS] -m MODULE [ARGS...]\n"
        "       %(prog)s CONFIG.yaml | FILE.py:FUNCTION [OPTIONS]"
    )
    target.configure(parser)
    output.configure(parser)
    parser.add_argument(
        "--dump-graphs", metavar="DIR", type=Path, help="write each captured graph into this folder"
    )
    parser.add_argument(
        "--repro",
        metavar="DIR",
        type=Path,
        help="write a script there that shows the finding alone",
    )


def main(arguments: argparse.Namespace) -> int:
    target.finish_parsing(arguments)
    output.check(arguments)
    with ExitStack() as stack:
        servers = Servers(stack)
        if target.is_script(arguments.words[0]):  # Both processes then import torch at once.
            servers.start(Path.cwd(), hides_gpus=arguments.device == "cpu")
        return _run(arguments, servers)


def _run(arguments: argparse.Namespace, servers: Servers) -> int:
    config, settings, is_script = target.target_of(arguments)

    folder = arguments.dump_graphs
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"{folder}: cannot make this folder: {error.strerror}") from None

    from gradaudit._audit.audit import run_audit, run_until_replayed
    from gradaudit._runners.ranks.launch import process_group

    with process_group() as is_speaker:
        with progress_display(enabled=is_speaker) as progress:
            is_open = is_script and "steps" in settings and not folder
            if is_open:
                report = run_until_replayed(config, settings, progress, servers)
            else:
                report = run_audit(config, settings, progress, folder, servers=servers)
        if is_speaker:
            if folder and not any(folder.iterdir()):
                print(f"{folder}: the backend made no graph that could be written", file=sys.stderr)
            output.deliver(report, arguments)
    if arguments.repro and report.findings and is_speaker:
        _write_repro(report, arguments.repro)
    return output.STATUS[report.verdict]


def _write_repro(report: "Report", folder: Path) -> None:
    """Whatever comes of it, the exit status stays the verdict's."""
    from gradaudit._native import core

    try:
        repro = report._write_repro(folder)
        lines = [f"repro   {repro.script}", *([f"bisect  {repro.advice}"] if repro.advice else [])]
    except (ConfigError, OSError) as error:
        lines = [f"repro   {error}"]
    for line in lines:
        print(f"  {core.printable(line)}", file=sys.stderr)

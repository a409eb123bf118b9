"""run an unchanged script, and store its fingerprints as a trace"""

import argparse
import sys
from pathlib import Path
from typing import Any

from gradaudit._cli import output
from gradaudit._errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="TRACE", type=Path, required=True, help="a new folder"
    )
    parser.add_argument("--config", metavar="C", type=Path, help="probes, seed and other settings")
    parser.add_argument("--steps", metavar="N", type=int, help="stop the script after N steps")
    parser.add_argument("--ranks", metavar="N", type=int, help="start N ranks on this machine")
    parser.add_argument(
        "--noise", action="store_true", help="add noise runs, so that diff can allow for rounding"
    )
    parser.add_argument("script", metavar="SCRIPT.py")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False


def main(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        raise ConfigError(f"--steps must be at least 1; got {arguments.steps}")

    from gradaudit._audit.recording import record
    from gradaudit._native import core
    from gradaudit._runners.ranks.launch import process_group
    from gradaudit._runners.setup import read_config

    settings: dict[str, Any] = {"train": {"script": [arguments.script, *arguments.arguments]}}
    if arguments.ranks is not None:
        settings["ranks"] = arguments.ranks
    if arguments.steps:
        read_config(arguments.config, {}, config := core.Config())
        settings["steps"] = {"from": config.first_step, "to": config.first_step + arguments.steps}
    with process_group() as is_speaker:
        steps, lost = record(arguments.output, arguments.config, settings, noise=arguments.noise)
    if is_speaker:
        why = "; a step ends with an update" if not steps else ""
        why += f"; a step lost {lost} records, so probe fewer sites" if lost else ""
        print(f"{arguments.output}: {steps} step{'s' * (steps != 1)}{why}", file=sys.stderr)
    return 0 if steps and not lost else output.STATUS["inconclusive"]

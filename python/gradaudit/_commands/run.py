"""audit a training loop"""

import argparse
import sys
from pathlib import Path

from gradaudit._errors import ConfigError
from gradaudit._progress import progress_display
from gradaudit._report import renderer_for

_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="CONFIG.yaml | FILE.py:FUNCTION")
    parser.add_argument("--backend", metavar="B", help="wins over the config's backend")
    parser.add_argument("--device", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--report",
        metavar="PATH",
        type=Path,
        action="append",
        default=[],
        help="also write the report, in the format of the suffix; may be repeated",
    )
    parser.add_argument(
        "--dump-graphs", metavar="DIR", type=Path, help="write each captured graph into this folder"
    )


def main(arguments: argparse.Namespace) -> int:
    for path in arguments.report:
        renderer_for(path)  # Refuse a bad name before the audit, not after it.
    given = {"backend": arguments.backend, "device": arguments.device}
    settings = {key: value for key, value in given.items() if value is not None}
    config = arguments.target
    if config.endswith(".py"):
        raise ConfigError(f"{config}: name the loop too, as in {config}:train")
    if ":" in config and not config.lower().endswith((".yaml", ".yml")):
        settings["train"], config = config, None

    folder = arguments.dump_graphs
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"{folder}: cannot make this folder: {error.strerror}") from None

    from gradaudit._audit import run_audit

    with progress_display() as progress:
        report = run_audit(config, settings, progress, folder)
    if folder and not any(folder.iterdir()):
        print(f"{folder}: the backend made no graph that could be written", file=sys.stderr)
    encoding = sys.stdout.encoding or "utf-8"
    print(str(report).encode(encoding, "backslashreplace").decode(encoding))
    for path in arguments.report:
        try:
            report.write(path)
        except OSError as error:
            raise ConfigError(f"{path}: cannot write the report: {error.strerror}") from None
    return _STATUS[report.verdict]

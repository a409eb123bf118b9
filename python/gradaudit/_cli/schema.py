"""print the JSON Schema of configs or of JSON reports"""

import argparse
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "schemas"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("of", choices=("config", "report"), metavar="config|report")


def main(arguments: argparse.Namespace) -> int:
    print((_FOLDER / f"{arguments.of}.schema.json").read_text(encoding="utf-8"), end="")
    return 0

"""Turns what `gradaudit run` is asked to audit into a config and settings."""

import argparse
import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradaudit._errors import ConfigError

_STEPS = 4
_CHECKS = ["parity", "gradients"]


class Target(NamedTuple):
    config: str | None
    settings: dict[str, Any]
    is_script: bool = False


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        metavar='"ARGS"',
        help="the same script with these arguments is the reference",
    )
    parser.add_argument("--config", metavar="C", help="a config with further settings")
    parser.add_argument(
        "--check",
        metavar="C",
        action="append",
        help="parity, accumulation or gradients; for a script, parity and gradients by default",
    )
    parser.add_argument(
        "--steps", metavar="N", type=int, help=f"compare N steps; of a script, {_STEPS} by default"
    )
    parser.add_argument("--detect", metavar="R", type=float, help="the error that must show")
    parser.add_argument("--backend", metavar="B", help="wins over the config's backend")
    parser.add_argument("--device", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--ranks", metavar="N", type=int, help="start N ranks on this machine")
    parser.add_argument(
        "--reference-ranks", metavar="N", type=int, help="hold them against N ranks, mostly 1"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as in python -m")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(parser=parser)


def joined(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--reference --eager` for an option."""
    for position, word in enumerate(words[:-1]):
        if word == "--reference":
            return [*words[:position], f"{word}={words[position + 1]}", *words[position + 2 :]]
        if is_script(word):
            break
    return list(words)


def finish_parsing(arguments: argparse.Namespace) -> None:
    """All that follows a script is the script's, but options may follow a config or a function."""
    words = arguments.words
    if arguments.module is not None:
        arguments.words = ["-m", *arguments.module, *words]
    elif not words:
        arguments.parser.error("name a script, a config or FILE.py:FUNCTION")
    elif not is_script(words[0]):
        arguments.parser.parse_args(words[1:], arguments)
        if arguments.words or arguments.module is not None:
            arguments.parser.error(f"only a script takes arguments, and {words[0]} is none")
        arguments.words = words[:1]


def target_of(arguments: argparse.Namespace) -> Target:
    from gradaudit._native import core
    from gradaudit._runners.setup import read_config

    name, config = arguments.words[0], arguments.config
    keys = "backend", "device", "check", "detect", "ranks", "reference_ranks"
    given = {key: getattr(arguments, key) for key in keys}
    settings = {key: value for key, value in given.items() if value is not None}
    if is_script(name):
        settings["train"] = {"script": arguments.words}
    elif arguments.reference is not None:
        raise ConfigError(f"--reference takes a script's other arguments, and {name} is no script")
    elif ":" in name and not name.lower().endswith((".yaml", ".yml")):
        settings["train"] = name
    elif config is None:
        config = name
    else:
        raise ConfigError(f"{name} is a config already, so leave out --config")

    read_config(None, {"check": _CHECKS} if is_script(name) else {}, read := core.Config())
    read_config(config, {}, read)
    if is_script(name) and (arguments.reference_ranks or read.reference_ranks):
        # Between two numbers of ranks, there is only parity.
        read_config(config, {}, read := core.Config())
    if is_script(name):
        settings.setdefault("check", json.loads(read.json())["check"])
    steps = arguments.steps
    if steps is not None and steps < 1:
        raise ConfigError(f"--steps must be at least 1; got {steps}")
    if steps or (is_script(name) and read.end_step is None):
        settings["steps"] = {"from": read.first_step, "to": read.first_step + (steps or _STEPS)}
    if arguments.reference is not None:
        start = arguments.words[: 2 if name == "-m" else 1]
        settings["reference"] = {"script": [*start, *_split(arguments.reference)]}
    if is_script(name) and read.backend.text == "auto":
        read_config(None, settings, read)
        has_other = read.reference is not None or read.reference_ranks is not None
        is_alone = not has_other and "parity" in json.loads(read.json())["check"]
        settings.setdefault("backend", "compile" if is_alone else "eager")
    return Target(config, settings, is_script(name))


def is_script(word: str) -> bool:
    return word == "-m" or word.endswith(".py")


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"--reference: {str(error).lower()} in {text!r}") from None

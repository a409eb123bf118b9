"""The `gradaudit` command. A new subcommand joins `_COMMANDS`."""

import argparse
import re
import sys
from collections.abc import Sequence

import gradaudit
from gradaudit._cli import diff, doctor, record, run, schema
from gradaudit._errors import ConfigError, RemoteError

_COMMANDS = {"run": run, "record": record, "diff": diff, "doctor": doctor, "schema": schema}

_ERROR = 2
_INTERRUPTED = 130

# The core has `printable` for this, but errors must also be shown when the core cannot be loaded.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gradaudit",
        description=gradaudit.__doc__,
        epilog="Exit status: 0 pass, 1 fail, 2 error, 3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=gradaudit.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].main(arguments)
    except (ConfigError, RemoteError) as error:
        _complain(str(error))
        return _ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (Exception, SystemExit) as error:  # A loop's sys.exit(0) must not read as a pass.
        _complain(_traceback(error))
        return _ERROR
    return status


def _complain(text: str) -> None:
    """Messages quote users' text, which must not steer the terminal."""
    print(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text), file=sys.stderr)


def _traceback(error: BaseException) -> str:
    try:
        from gradaudit._torch.source import user_traceback
    except ImportError as broken:
        return str(broken)
    return user_traceback(error)

"""The `gradaudit` command. A new subcommand joins `_COMMANDS`."""

import argparse
import sys
from collections.abc import Sequence

import gradaudit
from gradaudit._commands import doctor, run
from gradaudit._errors import ConfigError

_COMMANDS = {"run": run, "doctor": doctor}

_ERROR = 2
_INTERRUPTED = 130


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
    except ConfigError as error:
        print(error, file=sys.stderr)
        return _ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (Exception, SystemExit) as error:  # A loop's sys.exit(0) must not read as a pass.
        print(_traceback(error), file=sys.stderr)
        return _ERROR
    return status


def _traceback(error: BaseException) -> str:
    try:
        from gradaudit._source import user_traceback
    except ImportError as broken:
        return str(broken)
    return user_traceback(error)

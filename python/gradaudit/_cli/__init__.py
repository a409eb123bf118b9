"""The `gradaudit` command.

A new subcommand is a module with `configure` and `main`, which imports torch only when it runs, and
joins `_COMMANDS`.
"""

import argparse
import sys
from collections.abc import Sequence

import gradaudit
from gradaudit._cli import diff, doctor, record, run, schema, target
from gradaudit._errors import ConfigError, InstallationError, RemoteError, Terminated

_COMMANDS = {"run": run, "record": record, "diff": diff, "doctor": doctor, "schema": schema}

_DEPENDENCIES = ("torch", "numpy", "jinja2", "rich")

_ERROR = 2
_INTERRUPTED = 130
_TERMINATED = 143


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
    arguments = parser.parse_args(target.joined(sys.argv[1:] if argv is None else argv))
    try:
        status: int = _COMMANDS[arguments.command].main(arguments)
    except KeyboardInterrupt as stop:
        return _TERMINATED if isinstance(stop, Terminated) else _INTERRUPTED
    except (Exception, SystemExit) as error:  # A loop's sys.exit(0) must not read as a pass.
        print(_account_of(error), file=sys.stderr)
        return _ERROR
    return status


def _account_of(error: BaseException) -> str:
    cause = error.__cause__ or error  # The extension imports NumPy as it loads.
    if isinstance(cause, ModuleNotFoundError) and cause.name in _DEPENDENCIES:
        return f"this command needs {cause.name}, which is not installed"
    from gradaudit._native import core

    text = str(error)
    if not isinstance(error, (ConfigError, RemoteError, InstallationError)):
        try:
            from gradaudit._torch.source import user_traceback
        except ImportError as broken:
            return f"torch or gradaudit's shim cannot be loaded: {broken}"
        text = user_traceback(error)
    # Messages quote users' text, which must not steer the terminal.
    return "\n".join(map(core.printable, text.expandtabs().split("\n")))

"""A report on standard output: laid out for a terminal, and `str(report)` anywhere else."""

import io
import os
import sys

from rich.console import Console, Group, RenderableType
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from gradaudit._report.content import Content

_VERDICT_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_STYLES = {
    "first": "bold",
    "because": "bold",
    "fix": "green",
    "note": "dim",
    "unseen": "dim",
    "changed": "dim",
}

# These give way when the screen is too small. A traceback's lines have no label.
_MINOR = ("", "audited", "changed", "nodes", "note", "unseen", "within")


def show(content: Content) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    text = content.text
    if sys.stdout.isatty():
        console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
        text = render(content, console)
    print(text, flush=True)


def render(content: Content, console: Console) -> str:
    lines = list(content.lines)
    while True:
        with console.capture() as captured:
            console.print(_lay_out(content, lines))
        text = "\n".join(line.rstrip() for line in captured.get().splitlines())
        minor = [i for i, (label, _) in enumerate(lines) if label in _MINOR]
        if text.count("\n") < console.height - 2 or not minor:
            return text
        # The end of a traceback says most, and the first of the notes.
        del lines[minor[0] if lines[minor[0]][0] == "" else minor[-1]]


def _lay_out(content: Content, lines: list[tuple[str, str]]) -> RenderableType:
    """Users' text goes into `Text`, never into a string that rich would read as markup."""
    badge = f"bold reverse {_VERDICT_COLOURS[content.verdict]}"
    table = Table.grid(padding=(0, 1))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines:
        cell = Text(text, style=_STYLES.get(label, ""))
        if label == "cause":
            cell.stylize("bold red", 0, text.find(":"))
        is_first_place = label == "where" and text.startswith(f"{content.place} ")
        table.add_row(Text(f"  {label}"), _code(content) if is_first_place else cell)
    if left_out := len(content.lines) - len(lines):
        hint = f"{left_out} more; pipe this or use --report to see all"
        table.add_row("", Text(hint, style="dim"))
    head = Text.assemble((f" {content.verdict.upper()} ", badge), " ", (content.headline, "bold"))
    return Group(head, table)


def _code(content: Content) -> RenderableType:
    code = Syntax(
        "\n".join(line.code for line in content.code),
        "python",
        theme="ansi_dark",
        line_numbers=True,
        start_line=content.code[0].number,
        highlight_lines={line.number for line in content.code if line.is_named},
        word_wrap=True,
    )
    return Group(Text(content.place, style="underline"), code)

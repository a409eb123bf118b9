"""All that the formats show of a report, as plain data."""

import json
import linecache
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gradaudit._native import core

_LINES_AROUND = 2


class Standing(IntEnum):
    """As in checks/report/grid.h."""

    UNSEEN = 0
    EQUAL = 1
    WITHIN = 2
    NOISY = 3
    DIFFERS = 4


class Grid(NamedTuple):
    sites: list[tuple[str, str]]  # Printable names and kinds, in the order of execution.
    steps: list[int | None]  # None for the state before the first.
    cells: NDArray[np.void]  # Sites by steps, with the fields of a Cell in checks/report/grid.h.
    probed_sites: int  # The sites after these are those of the run without probes.


class CodeLine(NamedTuple):
    number: int
    code: str
    is_named: bool


@dataclass(frozen=True)
class Content:
    """All text but `json` is printable: it holds no control characters."""

    json: str
    text: str
    verdict: str
    headline: str
    lines: list[tuple[str, str]]  # The labels and texts below the headline.
    grid: Grid
    place: str  # The first finding's "file:line", or empty,
    code: list[CodeLine]  # and the code around it, as it was at the audit.
    first_site: tuple[str, str] | None


def content_of(report: "core.Report") -> Content:
    from gradaudit._native import core

    text = report.json()
    fields = json.loads(text)
    first = fields["findings"][0] if fields["findings"] else {}
    source = first.get("evidence", {}).get("source")
    code = _code_around(source) if source else []
    return Content(
        json=text,
        text=report.text(),
        verdict=fields["verdict"],
        headline=report.headline(),
        lines=report.lines(),
        grid=Grid(*report.grid()),
        place=core.printable(f"{source['file']}:{source['line']}") if source else "",
        code=[line._replace(code=core.printable(line.code)) for line in code],
        first_site=(core.printable(first["site"]), first["kind"]) if first.get("site") else None,
    )


def _code_around(source: dict[str, Any]) -> list[CodeLine]:
    """The named line alone if the file is gone or has changed, as it may have since a recording."""
    file, named = source["file"], source["line"]
    if linecache.getline(file, named).strip() != source["code"]:
        return [CodeLine(named, source["code"], True)]
    numbers = range(max(1, named - _LINES_AROUND), named + _LINES_AROUND + 1)
    lines = {
        n: line.rstrip().expandtabs(4) for n in numbers if (line := linecache.getline(file, n))
    }
    indent = min((len(text) - len(text.lstrip()) for text in lines.values() if text), default=0)
    return [CodeLine(number, text[indent:], number == named) for number, text in lines.items()]

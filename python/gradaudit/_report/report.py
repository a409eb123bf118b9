"""The result of an audit."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradaudit._errors import ConfigError
from gradaudit._files import write_text
from gradaudit._report.content import Content, content_of
from gradaudit._report.formats import renderer_for

if TYPE_CHECKING:
    from gradaudit._native import core


class Finding(Mapping[str, Any]):
    """A finding or a note. Its fields are those of the JSON report, as attributes or keys."""

    cause: str | None
    step: int | None
    site: str | None
    kind: str | None
    rank: int
    source: str | None
    message: str
    fix: str
    evidence: dict[str, Any]

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        shown = ("cause", "step", "site", "kind", "source", "message")
        return f"Finding({', '.join(f'{key}={self[key]!r}' for key in shown)})"


class Repro(NamedTuple):
    script: Path
    advice: str  # What the bisector found, if Inductor is to blame.


class Report:
    """What `gradaudit.audit` returns."""

    def __init__(self, result: "core.Report") -> None:
        self._content: Content = content_of(result)
        fields = self.to_dict()
        self.verdict: str = fields["verdict"]
        self.bitwise: bool = fields["bitwise"]
        self.sensitivity: float = fields["sensitivity"]
        self.findings = [Finding(finding) for finding in fields["findings"]]
        self.notes = [Finding(note) for note in fields["notes"]]
        self.coverage: dict[str, Any] = fields["coverage"]
        self._reproduce: Callable[[Finding, Path], Repro] | None = None

    def assert_ok(self) -> None:
        """Raises an AssertionError that holds the text report, unless the verdict is "pass"."""
        __tracebackhide__ = True  # pytest then shows the caller's line.
        if self.verdict != "pass":
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self._content.json)
        return fields

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes `.json`, `.html`, `.xml` (JUnit) or `.txt`. A failure leaves an old file whole."""
        target = Path(path)
        write_text(target, renderer_for(target)(self._content, target))

    def write_tensorboard(self, folder: str | os.PathLike[str]) -> None:
        """Adds an event file with each step's statistics. It needs `gradaudit[tensorboard]`."""
        from gradaudit._report.tensorboard import write_events

        write_events(self._content, Path(folder))

    def write_repro(self, folder: str | os.PathLike[str]) -> Path:
        """Writes `repro.py` and its tensors, which show the first finding in one module.

        It runs both loops again. Raises a ConfigError if no module alone shows the fault.
        """
        return self._write_repro(Path(folder)).script

    def _write_repro(self, folder: Path) -> Repro:
        if not self.findings:
            raise ConfigError("no repro was written: the audit has no finding")
        if self._reproduce is None:
            raise ConfigError("no repro was written: that needs the loop, in a single process")
        return self._reproduce(self.findings[0], folder.absolute())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reproduce": None}  # A loop may not be fit for a pickle.

    def __str__(self) -> str:
        return self._content.text

    def __repr__(self) -> str:
        return f"<Report: {self._content.text.splitlines()[0]}>"

    def _repr_html_(self) -> str:
        from gradaudit._report.html import render_frame

        return render_frame(self._content)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

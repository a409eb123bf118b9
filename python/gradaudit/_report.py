"""The result of an audit."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gradaudit._errors import ConfigError
from gradaudit._files import write_text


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


class Report:
    """What `gradaudit.audit` returns."""

    def __init__(self, json_text: str, text: str) -> None:
        self._json = json_text
        self._text = text
        fields = self.to_dict()
        self.verdict: str = fields["verdict"]
        self.bitwise: bool = fields["bitwise"]
        self.sensitivity: float = fields["sensitivity"]
        self.findings = [Finding(finding) for finding in fields["findings"]]
        self.notes = [Finding(note) for note in fields["notes"]]
        self.coverage: dict[str, Any] = fields["coverage"]

    def assert_ok(self) -> None:
        """Raises an AssertionError that holds the text report, unless the verdict is "pass"."""
        __tracebackhide__ = True  # pytest then shows the caller's line.
        if self.verdict != "pass":
            raise AssertionError(self._text)

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self._json)
        return fields

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes the format that the suffix names. A write that fails leaves an old file whole."""
        target = Path(path)
        write_text(target, renderer_for(target)(self))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<Report: {self._text.splitlines()[0]}>"


_RENDERERS: dict[str, Callable[[Report], str]] = {
    ".json": lambda report: report._json,
    ".txt": str,
}


def renderer_for(path: Path) -> Callable[[Report], str]:
    if path.suffix.lower() not in _RENDERERS:
        raise ConfigError(f"{path}: a report's name must end in one of {', '.join(_RENDERERS)}")
    if path.is_dir():
        raise ConfigError(f"{path}: this is a folder, so no report can be written there")
    return _RENDERERS[path.suffix.lower()]

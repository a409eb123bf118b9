"""Lists the audits at the end of a test run."""

from collections import Counter
from typing import Any, TypedDict

import pytest

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}

# Without -v, a long list of passes would push the failures off the screen.
_PASSES_SHOWN = 20


class Entry(TypedDict):
    verdict: str
    text: str
    page: str  # The HTML report's path, or empty.


class Summary:
    def __init__(self) -> None:
        self._audits: list[tuple[str, Entry]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._audits += [(report.nodeid, entry) for entry in getattr(report, "gradaudit", [])]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._audits:
            return
        counts = Counter(entry["verdict"] for _, entry in self._audits)
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _COLOURS if counts[verdict])
        terminalreporter.section(f"gradaudit: {tally}")
        hides_passes = counts["pass"] > _PASSES_SHOWN and terminalreporter.verbosity < 1
        for test, entry in sorted(self._audits, key=lambda a: (a[1]["verdict"] != "pass", a[0])):
            verdict = entry["verdict"]
            if verdict == "pass" and hides_passes:
                continue
            terminalreporter.write(verdict.upper(), bold=True, **{_COLOURS[verdict]: True})
            terminalreporter.line(f"  {test}  {entry['text']}")
            if entry["page"]:
                terminalreporter.line(f"      {entry['page']}")

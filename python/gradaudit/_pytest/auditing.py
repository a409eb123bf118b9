"""Runs one audit on behalf of a test."""

import hashlib
import os
import re
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pytest

import gradaudit
from gradaudit._errors import ConfigError, NoGpuError
from gradaudit._pytest.summary import Entry

if TYPE_CHECKING:
    from gradaudit._report.report import Report

__tracebackhide__ = True

_ENTRIES = pytest.StashKey[list[Entry]]()
_AUDITS = pytest.StashKey[int]()
_LONGEST_STEM = 100


def audit_in_test(item: pytest.Item, arguments: dict[str, Any]) -> "Report":
    try:
        report = gradaudit.audit(**_settings(item, arguments))
    except Exception as error:
        failure = error.with_traceback(_without_our_frames(error.__traceback__))
    else:
        _keep(item, report)
        report.assert_ok()
        return report
    if not isinstance(failure, NoGpuError):
        raise failure
    if os.environ.get("GRADAUDIT_REQUIRE_CUDA") == "1":
        raise ConfigError(f"GRADAUDIT_REQUIRE_CUDA=1, so this is not skipped: {failure}")
    pytest.skip(str(failure))


def check_in_test(
    item: pytest.Item, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> "Report":
    from gradaudit._audit.derivative import check_with

    settings = {
        key: value for key, value in _settings(item, {}).items() if key in ("allow", "detect")
    }
    report = check_with(settings, function, args, kwargs)
    _keep(item, report)
    report.assert_ok()
    return report


def take_entries(item: pytest.Item) -> list[Entry]:
    """Of the audits since the last call."""
    entries = item.stash.get(_ENTRIES, [])
    if entries:
        del item.stash[_ENTRIES]
    return entries


def _settings(item: pytest.Item, arguments: dict[str, Any]) -> dict[str, Any]:
    """The call wins over the nearest marker, and that over the options."""
    settings: dict[str, Any] = {}
    for name in ("backend", "device"):
        key = f"gradaudit_{name}"
        if value := item.config.getoption(key) or item.config.getini(key):
            settings[name] = value
    for marker in reversed(list(item.iter_markers("gradaudit"))):
        if marker.args:
            raise ConfigError('the gradaudit marker takes keywords, as in backend="compile"')
        settings.update(marker.kwargs)
    for key, value in arguments.items():
        if value is not None or key not in ("train", "reference", "config"):
            settings[key] = value
    # Tests may be run from any folder.
    config = settings.get("config")
    if isinstance(config, (str, os.PathLike)) and (item.path.parent / config).exists():
        settings["config"] = item.path.parent / config
    return settings


def _keep(item: pytest.Item, report: "Report") -> None:
    number = item.stash[_AUDITS] = item.stash.get(_AUDITS, 0) + 1
    cause = report.findings[0].cause if report.findings else None
    text = report._content.headline + (f" ({cause})" if cause else "")
    entry = Entry(verdict=report.verdict, text=text, page="")
    item.stash.setdefault(_ENTRIES, []).append(entry)
    if (folder := _report_folder(item.config)) is None:
        return
    # The digest keeps apart the tests whose ids differ only in what a file's name cannot hold.
    digest = hashlib.sha256(item.nodeid.encode(errors="surrogatepass")).hexdigest()[:8]
    words = re.sub(r"\W+", "-", item.nodeid, flags=re.ASCII)[-_LONGEST_STEM:].strip("-")
    stem = f"{words}-{digest}{f'-{number}' if number > 1 else ''}"
    try:
        for suffix in (".json", ".html"):
            report.write(folder / f"{stem}{suffix}")
    except OSError as error:
        message = f"{folder}: cannot write the report: {error.strerror}\n{report}"
        raise ConfigError(message) from None
    entry["page"] = str(folder / f"{stem}.html")


def _report_folder(config: pytest.Config) -> Path | None:
    if given := config.getoption("gradaudit_report_dir"):
        return config.invocation_params.dir / Path(given).expanduser()
    given = config.getini("gradaudit_report_dir")
    return config.rootpath / Path(given).expanduser() if given else None


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    links = []
    while traceback is not None:
        links.append(traceback)
        traceback = traceback.tb_next
    for link in reversed(links):
        if not link.tb_frame.f_globals.get("__name__", "").startswith("gradaudit."):
            traceback = TracebackType(traceback, link.tb_frame, link.tb_lasti, link.tb_lineno)
    return traceback

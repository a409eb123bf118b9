"""The plugin's hooks and fixtures."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gradaudit._pytest.auditing import audit_in_test, check_in_test, take_entries
from gradaudit._pytest.config_files import SUFFIXES, ConfigFile
from gradaudit._pytest.summary import Summary

if TYPE_CHECKING:
    from gradaudit._report.report import Report

_OPTIONS = {
    "backend": ("B", "the backend of audits whose test names none"),
    "device": ("D", "the device of audits whose test names none"),
    "report_dir": ("DIR", "write each audit's report there, as HTML and JSON"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradaudit")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--gradaudit-{name.replace('_', '-')}", metavar=metavar, help=text)
        parser.addini(f"gradaudit_{name}", text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gradaudit(**settings): settings of the test's audits, as for gradaudit.audit"
    )
    config.pluginmanager.register(Summary(), "gradaudit-summary")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> ConfigFile | None:
    if file_path.name.lower().endswith(SUFFIXES):
        return ConfigFile.from_parent(parent, path=file_path)
    return None


def pytest_itemcollected(item: pytest.Item) -> None:
    if {"assert_parity", "assert_derivative"} & set(getattr(item, "fixturenames", ())):
        item.add_marker("gradaudit")  # For `-m gradaudit`.


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if entries := take_entries(item):
        report.gradaudit = entries  # xdist carries a report's plain attributes to its controller.


@pytest.fixture
def assert_parity(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """Takes gradaudit.audit's arguments, fails unless the audit passes, and returns the Report."""

    def check(train: Any = None, **arguments: Any) -> "Report":
        __tracebackhide__ = True
        return audit_in_test(request.node, {"train": train, **arguments})

    return check


@pytest.fixture
def assert_derivative(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """The same for gradaudit.check_derivative."""

    def check(function: Any, /, *args: Any, **kwargs: Any) -> "Report":
        __tracebackhide__ = True
        return check_in_test(request.node, function, args, kwargs)

    return check

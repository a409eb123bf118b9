"""Collects each `*.gradaudit.yaml` as one test."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from gradaudit._errors import ConfigError, RemoteError
from gradaudit._pytest.auditing import audit_in_test

SUFFIXES = (".gradaudit.yaml", ".gradaudit.yml")


class ConfigFile(pytest.File):
    def collect(self) -> Iterator["ConfigItem"]:
        item = ConfigItem.from_parent(self, name="audit")
        item.add_marker("gradaudit")
        yield item


class ConfigItem(pytest.Item):
    def runtest(self) -> None:
        __tracebackhide__ = True
        audit_in_test(self, {"config": self.path})

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        from gradaudit._torch.source import user_traceback

        is_verdict = excinfo.traceback[-1].name == "assert_ok"
        if is_verdict or isinstance(excinfo.value, (ConfigError, RemoteError)):
            return str(excinfo.value)
        return user_traceback(excinfo.value)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name

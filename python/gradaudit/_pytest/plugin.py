"""The entry point. Every project's pytest loads it, so it must work with any release."""

from typing import Any

import pytest

if hasattr(pytest, "version_tuple"):  # From pytest 7 on.
    pytest_plugins = ["gradaudit._pytest.hooks"]
else:

    def pytest_collect_file(path: Any) -> None:
        if path.basename.lower().endswith((".gradaudit.yaml", ".gradaudit.yml")):
            raise pytest.UsageError(f"{path}: gradaudit's plugin needs pytest 7 or later")

"""A guard's settings, and what becomes of its reports."""

import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

from gradaudit._errors import ConfigError, GuardWarning
from gradaudit._native import core
from gradaudit._report import tensorboard as events
from gradaudit._report.report import Report
from gradaudit._runners.setup import read_config
from gradaudit._torch import internals, source

OnFailure = Literal["warn", "raise"] | Callable[[Report], object]
Folder = str | os.PathLike[str]

_SETTINGS = ("tolerance", "probes", "allow", "detect", "config")
_REPORTS_KEPT = 16


class Policy:
    """Until its first report, it can be pickled for a trainer's other processes."""

    def __init__(
        self,
        every: int,
        on_failure: OnFailure,
        tensorboard: Folder | None,
        settings: dict[str, Any],
    ) -> None:
        if type(every) is not int or every < 1:
            raise ConfigError(f"every must be a whole number from 1; got {every!r}")
        if on_failure not in ("warn", "raise") and not callable(on_failure):
            raise ConfigError(
                f'on_failure must be "warn", "raise" or a function; got {on_failure!r}'
            )
        if unknown := [key for key in settings if key not in _SETTINGS]:
            known = ", ".join(_SETTINGS)
            raise ConfigError(f"guard has no setting {unknown[0]!r}; it takes {known}")
        if tensorboard is not None:
            if not isinstance(tensorboard, (str, os.PathLike)):
                raise ConfigError(f"tensorboard must be a folder; got {tensorboard!r}")
            events.writer_type()
        self.every = every
        self.reports: list[Report] = []
        self._on_failure = on_failure
        self._tensorboard = tensorboard
        self._settings = settings
        self._said: set[str] = set()
        self.new_config()  # A bad one is refused before any training.

    def new_config(self) -> core.Config:
        """One step without probes is blunter than an audit, and its report says how much."""
        config, settings = core.Config(), dict(self._settings)
        read_config(None, {"detect": 1}, config)
        read_config(settings.pop("config", None), settings, config)
        read_config(None, {"check": "parity", "backend": "eager", "compile": None}, config)
        return config

    def multiple_after(self, number: int) -> int:
        return (number // self.every + 1) * self.every

    def deliver(self, report: Report) -> None:
        self.reports.append(report)
        del self.reports[:-_REPORTS_KEPT]
        if self._tensorboard is not None and internals.own_rank() == 0:
            try:
                report.write_tensorboard(self._tensorboard)
            except OSError as error:
                warn(f"a report could not be written for TensorBoard: {error}")
        if report.verdict == "inconclusive":
            if (fix := report.to_dict()["obstacles"][0]["fix"]) not in self._said:
                self._said.add(fix)
                warn(str(report))
        elif report.verdict == "fail":
            if callable(self._on_failure):
                self._on_failure(report)
            elif self._on_failure == "raise":
                report.assert_ok()
            else:
                warn(str(report))


def warn(text: str) -> None:
    warnings.warn(text, GuardWarning, stacklevel=source.depth_of_user())

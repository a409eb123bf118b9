"""gradaudit finds the first wrong tensor in a captured or compiled PyTorch training step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradaudit._audit.audit import audit
    from gradaudit._audit.derivative import check_derivative
    from gradaudit._audit.trace import load_trace
    from gradaudit._errors import ConfigError, GuardWarning, TraceError
    from gradaudit._guard.guard import guard
    from gradaudit._probes.aten import aten_graphs
    from gradaudit._probes.inspection import inspect_graph
    from gradaudit._probes.probe import Observation, Probe
    from gradaudit._report.report import Finding, Report
    from gradaudit._run.run import Run

__all__ = [
    "ConfigError",
    "Finding",
    "GuardWarning",
    "Observation",
    "Probe",
    "Report",
    "Run",
    "TraceError",
    "aten_graphs",
    "audit",
    "check_derivative",
    "guard",
    "inspect_graph",
    "load_trace",
]

# Imported on first use, because importing torch takes seconds.
_HOMES = {
    "ConfigError": "_errors",
    "Finding": "_report.report",
    "GuardWarning": "_errors",
    "Observation": "_probes.probe",
    "Probe": "_probes.probe",
    "Report": "_report.report",
    "Run": "_run.run",
    "TraceError": "_errors",
    "aten_graphs": "_probes.aten",
    "audit": "_audit.audit",
    "check_derivative": "_audit.derivative",
    "guard": "_guard.guard",
    "inspect_graph": "_probes.inspection",
    "load_trace": "_audit.trace",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("gradaudit")
    if name not in _HOMES:
        raise AttributeError(f"module 'gradaudit' has no attribute {name!r}")
    return getattr(import_module(f"gradaudit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

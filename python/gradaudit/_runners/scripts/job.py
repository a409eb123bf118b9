"""What goes to a run of a script and comes back, as files in a folder of that run's."""

from dataclasses import dataclass
from pathlib import Path

from gradaudit._errors import ConfigError
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.scripts.shield import Shield
from gradaudit._runners.setup import Setup

JOB, RESULT, OUTPUT = "job", "result", "output"
WAIT = "wait"  # While it exists, the anchors that the run is to follow may not be whole.


@dataclass(frozen=True)
class Job:
    setup: Setup
    script: Script
    plan: bytes
    store_in: Path | None  # A recording's folder for this run. Then the result has no records.
    environment: dict[str, str]  # What differs from run to run.
    is_shown: bool  # A recording's own run, which is the script as the user would run it.
    shield: Shield | None
    is_ahead: bool  # Begun before the audit asked for it.


@dataclass(frozen=True)
class Result:
    trace: bytes = b""
    config_error: ConfigError | None = None
    traceback: str = ""
    needs_all_memory: bool = False  # Whether it ran short of GPU memory, or asked what is free.

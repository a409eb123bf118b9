"""A script with its arguments."""

import runpy
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Script:
    path: Path
    arguments: tuple[str, ...]
    folder: Path  # Its working directory.
    module: str | None = None  # The name under which `python -m` finds that path.

    def run(self) -> None:
        """As `python path arguments` would, so it is meant for a new process."""
        sys.argv = [str(self.path), *self.arguments]
        sys.path[0] = str(self.folder if self.module else self.path.parent)
        try:
            if self.module:
                runpy.run_module(self.module, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(self.path), run_name="__main__")
        except SystemExit as end:
            if end.code not in (None, 0):
                error = RuntimeError(f"the script ended with sys.exit({end.code!r})")
                raise error.with_traceback(end.__traceback__) from None

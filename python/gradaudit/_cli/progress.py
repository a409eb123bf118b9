"""Shows which run and step an audit is at."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_display(*, enabled: bool) -> Iterator[Callable[[str, int | None], None]]:
    """A line on standard error that is gone afterwards; nothing unless that is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda _purpose, _step: None
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as display:
        task = display.add_task("loading the loop", total=None)

        def show(purpose: str, step: int | None) -> None:
            text = f"{purpose}: {'setting up' if step is None else f'step {step}'}"
            display.update(task, description=text, refresh=step is None)

        yield show

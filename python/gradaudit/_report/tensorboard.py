"""Each step's statistics, as TensorBoard scalars."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradaudit._errors import ConfigError
from gradaudit._report.content import Content, Standing


def writer_type() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("this needs TensorBoard: pip install tensorboard") from None
    return SummaryWriter


def write_events(content: Content, folder: Path) -> None:
    with writer_type()(str(folder), max_queue=1024) as writer:
        # Indented, so that Markdown shows it as it is.
        text = "\n".join(f"    {line}" for line in content.text.splitlines())
        writer.add_text("report", text, next((s for s in content.grid[1] if s is not None), 0))
        for tag, value, step in _scalars(content):
            writer.add_scalar(tag, value, step)


def _scalars(content: Content) -> Iterator[tuple[str, float, int]]:
    sites, steps, cells, probed = content.grid
    yield from _of_one_run("", content, sites[:probed], steps, cells[:probed])
    if sites[probed:]:
        yield from _of_one_run("without_probes.", content, sites[probed:], steps, cells[probed:])


def _of_one_run(
    prefix: str, content: Content, sites: list[tuple[str, str]], steps: list[int | None], cells: Any
) -> Iterator[tuple[str, float, int]]:
    kinds = np.array([kind for _, kind in sites], dtype=str)
    rows_of = {kind: kinds == kind for kind in dict.fromkeys(kind for _, kind in sites)}
    detailed = [i for i, s in enumerate(sites) if s[1] == "final_grad" or s == content.first_site]
    for step, column in zip(steps, cells.T, strict=True):
        if step is None:
            continue
        seen = column["standing"] != Standing.UNSEEN
        checked = seen & (column["standing"] != Standing.NOISY)
        yield f"{prefix}sites/compared", int(seen.sum()), step
        yield f"{prefix}sites/differing", int((column["standing"] == Standing.DIFFERS).sum()), step
        for kind, rows in rows_of.items():
            if (errors := column["error"][rows & checked]).size:
                yield f"{prefix}largest_error/{kind}", float(errors.max()), step
        for row in filter(seen.__getitem__, detailed):
            name, kind = sites[row]
            for field in ("error", "limit", "reference_norm", "candidate_norm"):
                yield f"{prefix}{kind}.{field}/{name}", float(column[field][row]), step

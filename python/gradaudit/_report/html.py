"""A report as one page that needs no network. Its parts are in page/."""

import base64
import hashlib
import html
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradaudit._report.content import Content, Grid

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("data.js", "canvas.js", "heat_map.js", "order_plot.js", "site_table.js", "main.js")

# Errors and limits travel as 16-bit logarithms, which page/data.js reads.
_STEPS_PER_OCTAVE = 200
_LARGEST_CODE = 2**16 - 1


def render(content: Content) -> str:
    import jinja2

    from gradaudit._native import core

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = core.printable
    fields = json.loads(content.json)
    first = fields["findings"][0] if fields["findings"] else {}
    evidence = first.get("evidence", {})
    script = "\n".join((_PAGE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return environment.get_template("page.html").render(
        content=content,
        evidence=evidence,
        tiles=_shades(evidence.get("values", {}).get("tiles", {}).get("error", [])),
        bars=_bars(evidence),
        data={**_packed(content.grid), "first": _first_cell(content, first)},
        style=(_PAGE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render_frame(content: Content) -> str:
    """For a notebook, whose own styles and scripts must stay apart from the page's."""
    return (
        '<iframe title="gradaudit report" sandbox="allow-scripts" '
        'style="width:100%;height:640px;border:0;resize:vertical" '
        f'srcdoc="{html.escape(render(content))}"></iframe>'
    )


def _packed(grid: Grid) -> dict[str, Any]:
    arrays = {
        "standing": grid.cells["standing"],
        "error": _logarithms(grid.cells["error"]),
        "limit": _logarithms(grid.cells["limit"]),
    }
    packed = {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
    sites = [
        (name, kind if row < grid.probed_sites else f"{kind}, without probes")
        for row, (name, kind) in enumerate(grid.sites)
    ]
    return {"sites": sites, "steps": grid.steps, **packed}


def _logarithms(values: NDArray[Any]) -> NDArray[np.uint16]:
    """0 for 0, and the largest code for infinity."""
    with np.errstate(divide="ignore"):
        codes = np.rint(np.log2(values) * _STEPS_PER_OCTAVE) + 2**15
    return np.asarray(np.nan_to_num(codes, nan=_LARGEST_CODE).clip(0, _LARGEST_CODE), "<u2")


def _first_cell(content: Content, finding: dict[str, Any]) -> tuple[int, int] | None:
    sites, steps, cells, _ = content.grid
    step = None if finding.get("cause") == "start_state" else finding.get("step", -1)
    if content.first_site is None or content.first_site not in sites or step not in steps:
        return None
    column = steps.index(step)
    rows = [row for row, site in enumerate(sites) if site == content.first_site]
    return max(rows, key=lambda row: cells["standing"][row, column]), column


def _shades(rows: list[list[float | str]]) -> list[list[tuple[float, float]]]:
    """Each error with its opacity. The faintest error is still plain to see."""
    errors = [[float(error) for error in row] for row in rows]
    largest = max((e for row in errors for e in row if math.isfinite(e)), default=0) or 1
    return [[(e, 0.2 + 0.8 * min(e / largest, 1) if e else 0) for e in row] for row in errors]


def _bars(evidence: dict[str, Any]) -> dict[str, Any] | None:
    """Micro-batch weights on a scale from 0 to 100, on which `zero` and `one` lie too."""
    if "weights" not in evidence:
        return None
    columns = (evidence[key] for key in ("weights", "weight_errors", "ambiguous"))
    rows = [
        (f"micro-batch {index}", float(weight), float(error), 1, ambiguous)
        for index, (weight, error, ambiguous) in enumerate(zip(*columns, strict=True))
    ]
    if "previous_weight" in evidence:
        rows.append(("previous step", float(evidence["previous_weight"]), 0.0, 0, False))
    span = [0.0, 1.0, *(row[1] for row in rows if math.isfinite(row[1]))]
    low, high = min(span), max(span) * 1.05

    def place(value: float) -> float:
        return 100 * (min(high, max(low, value)) - low) / (high - low)

    return {
        "zero": place(0),
        "rows": [
            {
                "label": label,
                "weight": weight,
                "error": error,
                "ambiguous": ambiguous,
                "end": place(weight),
                "right": place(right),
                "range": (place(weight - error), place(weight + error)),
            }
            for label, weight, error, right, ambiguous in rows
        ],
    }

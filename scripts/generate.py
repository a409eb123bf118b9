"""Writes what follows from other files: python scripts/generate.py

docs/causes/ comes from the gallery in examples/bugs/, and the schemas' lists of words from the
installed core.
"""

import ast
import json
import re
import textwrap
from pathlib import Path

from gradaudit._native import core

ROOT = Path(__file__).parents[1]
_NEEDS = {
    "gpu_bug": " It needs a GPU.",
    "accumulation_bug": " It needs `check: accumulation`.",
    "gradients_bug": " It needs `check: gradients`.",
    "ranks_bug": " It needs `--ranks 2 --reference-ranks 1`.",
}


def page(path: Path) -> str:
    source = path.read_text()
    module = ast.parse(source)
    parts = [
        f"<!-- Written by scripts/generate.py from examples/bugs/{path.name}. -->",
        f"# `{path.stem}`",
        ast.get_docstring(module),
        "Each loop has its mistake unless `fixed` is true; the [gallery's helpers]"
        "(../../examples/bugs/gallery.py) build the model and the batches. Run one with "
        f"`gradaudit run examples/bugs/{path.name}:NAME`, and its twin with `NAME.fixed`.",
    ]
    lines = source.splitlines()
    for loop in module.body:
        if not isinstance(loop, ast.FunctionDef):
            continue
        if not loop.decorator_list:
            parts.append("\n".join(["```python", *lines[loop.lineno - 1 : loop.end_lineno], "```"]))
            continue
        decorator = loop.decorator_list[0]
        needs = _NEEDS.get(ast.unparse(decorator), "")
        if isinstance(decorator, ast.Call):
            reference = ast.unparse(decorator.args[0])
            needs = f"{_NEEDS['accumulation_bug']} Its `reference` is `{reference}`."
        code = [lines[loop.lineno - 1], *lines[loop.body[0].end_lineno : loop.end_lineno]]
        parts += [
            f"## `{loop.name}`",
            f"{ast.get_docstring(loop)}{needs}",
            "\n".join(["```python", *code, "```"]),
        ]
    return "\n\n".join(map(str, parts)) + "\n"


def pages() -> dict[Path, str]:
    sources = [path for path in (ROOT / "examples/bugs").glob("*.py") if path.stem != "gallery"]
    return {ROOT / "docs/causes" / f"{path.stem}.md": page(path) for path in sources}


def schema(path: Path) -> str:
    """With the core's words in the definition of each name."""
    text = path.read_text()
    for name, words in core.words().items():
        lines = textwrap.wrap(json.dumps(words)[1:-1], 92, break_on_hyphens=False)
        listed = "".join(f"        {line}\n" for line in lines)
        start = rf'(?s)("definitions": .*?\n    "{name}": {{\n      "\w+": \[).*?]'
        text = re.sub(start, rf"\1\n{listed}      ]", text)
    return text


def schemas() -> dict[Path, str]:
    return {path: schema(path) for path in (ROOT / "python/gradaudit/schemas").glob("*.json")}


if __name__ == "__main__":
    for target, text in (pages() | schemas()).items():
        target.write_text(text)

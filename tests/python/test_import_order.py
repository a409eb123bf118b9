"""A folder imports only from its own row of docs/architecture.md, and from the rows above it."""

import ast
import graphlib
import re
from pathlib import PurePosixPath

import pytest

from loops import ROOT

PACKAGE = ROOT / "python/gradaudit"


def rows_under(heading):
    """Each name in the first column of the doc's table, with the number of its row."""
    section = (ROOT / "docs/architecture.md").read_text().partition(f"### {heading}\n")[2]
    cells = re.findall(r"(?m)^\| (`.*?) \|", section.partition("\n#")[0])
    return {name: row for row, cell in enumerate(cells) for name in re.findall("`(.*?)`", cell)}


def cxx_includes():
    for top in ("src", "shield", "checks", "hooks", "library", "python/bindings", "python/shim"):
        for path in (ROOT / top).rglob("*"):
            if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
                for header in re.findall(r'(?m)^#include "(.*)"', path.read_text()):
                    public = f"library/include/{header}"
                    yield (
                        str(path.relative_to(ROOT)),
                        public if (ROOT / public).exists() else header,
                    )


def folder_of(file):
    return f"{PurePosixPath(file).parent}/"


def file_of(module):
    path = PACKAGE.joinpath(*module.split(".")[1:])
    options = (path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi"))
    return next((str(p.relative_to(PACKAGE)) for p in options if p.is_file()), None)


def python_imports():
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                choices = [(f"{node.module}.{item.name}", node.module) for item in node.names]
            else:
                choices = (
                    [(item.name,) for item in node.names] if isinstance(node, ast.Import) else []
                )
            for modules in choices:
                if modules[0].partition(".")[0] == "gradaudit":
                    yield str(path.relative_to(PACKAGE)), next(filter(None, map(file_of, modules)))


def top_of(file):
    return "".join(file.partition("/")[:2])


LANGUAGES = [("C++", cxx_includes, folder_of), ("Python", python_imports, top_of)]


@pytest.mark.parametrize(("heading", "imports", "part_of"), LANGUAGES)
def test_nothing_imports_from_a_row_below(heading, imports, part_of):
    rows, pairs = rows_under(heading), list(imports())
    assert {part_of(file) for pair in pairs for file in pair} == rows.keys()
    assert [pair for pair in pairs if rows[part_of(pair[0])] < rows[part_of(pair[1])]] == []


@pytest.mark.parametrize("imports", [cxx_includes, python_imports])
def test_no_files_import_each_other_in_a_circle(imports):
    sorter = graphlib.TopologicalSorter()
    for importer, imported in imports():
        sorter.add(importer, imported)
    assert len(list(sorter.static_order())) > 50


def test_hooks_know_nothing_of_checks():
    tops = {top_of(header) for file, header in cxx_includes() if top_of(file) == "hooks/"}
    assert tops == {"hooks/", "src/"}


@pytest.mark.parametrize("top", ["src", "checks"])
def test_the_core_and_the_checks_need_no_torch(top):
    texts = [path.read_text() for path in (ROOT / top).rglob("*.*")]
    assert not any(re.search("#include <(torch|ATen|c10|pybind11)/", text) for text in texts)

"""What torch.compile does in one run, whoever calls it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from gradaudit._native import core
from gradaudit._torch import compiler, internals
from gradaudit._torch.source import encodable


class CompiledCode:
    def __init__(self, counts_now: Callable[[], bool]) -> None:
        """`counts_now` says whether a graph that runs at this moment takes part in the audit."""
        self._counts_now = counts_now
        self._before = internals.compile_counts()
        self._backends: dict[object, str] = {}  # Of each graph that took part.

    @property
    def exists(self) -> bool:
        return internals.compile_counts().graphs > self._before.graphs

    def watching(self) -> AbstractContextManager[None]:
        return compiler.on_graph_runs(self._note_run)

    def facts(self) -> core.Compilation:
        graphs, breaks, skips = (
            now - before
            for now, before in zip(internals.compile_counts(), self._before, strict=True)
        )
        backends = set(map(encodable, self._backends.values()))
        return core.Compilation(graphs, breaks, skips, len(self._backends), backends)

    def _note_run(self, graph: object, backend: str) -> None:
        if self._counts_now():
            self._backends[graph] = backend

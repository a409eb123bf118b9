"""What torch.compile does in one run, whoever calls it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradaudit._native import core
from gradaudit._torch import compiler, internals
from gradaudit._torch.source import encodable, user_line


class CompiledCode:
    def __init__(self, counts_now: Callable[[], bool]) -> None:
        """`counts_now` says whether a graph that runs at this moment takes part in the audit."""
        self._counts_now = counts_now
        self._before = internals.compile_counts()
        self._backends: dict[object, str] = {}  # Of each graph that took part.
        self._breaks: dict[tuple[object, str], core.GraphBreak] = {}

    @property
    def exists(self) -> bool:
        return internals.compile_counts().graphs > self._before.graphs

    @contextmanager
    def watching(self) -> Iterator[None]:
        with compiler.on_graph_runs(self._note_run), compiler.on_graph_breaks(self._note_break):
            yield

    def facts(self) -> core.Compilation:
        graphs, breaks, skips = (
            now - before
            for now, before in zip(internals.compile_counts(), self._before, strict=True)
        )
        backends = set(map(encodable, self._backends.values()))
        return core.Compilation(
            graphs, breaks, skips, len(self._backends), backends, list(self._breaks.values())
        )

    def _note_break(self, frames: list[tuple[str, int]], reason: str) -> None:
        """Dynamo meets a break again in each function that leads to it."""
        found = core.GraphBreak(user_line(frames), encodable(reason))
        self._breaks.setdefault((frames[0] if frames else None, reason), found)

    def _note_run(self, graph: object, backend: str) -> None:
        if self._counts_now():
            self._backends[graph] = backend

"""`gradaudit.inspect_graph`, and the dumps of an audit's graphs."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from gradaudit._errors import ConfigError
from gradaudit._files import write_text
from gradaudit._native import core
from gradaudit._torch.graphs import GraphListener


@dataclass(frozen=True)
class GraphNode:
    """One node of a CUDA graph. Fields that do not apply are None."""

    id: int
    type: str  # "kernel", "memcpy", "memset", ...
    name: str | None  # A kernel's, demangled.
    grid: tuple[int, int, int] | None
    block: tuple[int, int, int] | None
    bytes: int  # A kernel's dynamic shared memory, or what is copied or set.
    module: str | None
    phase: str | None  # "forward", "loss" (both ways), "backward" or "update".
    site: str | None  # These two are set if the node is a probe.
    kind: str | None
    probes: tuple[tuple[str, str], ...]  # The site and kind of each that shares its kernel.


class GraphInspection:
    """What `gradaudit.inspect_graph` returns. An edge is a pair of indices into `nodes`."""

    def __init__(self, graph: core.GraphMap, divergent: tuple[str, str] | None = None) -> None:
        self._graph = graph
        self._divergent = divergent
        fields = json.loads(graph.json(divergent))
        for node in fields["nodes"]:
            node.update({key: tuple(node[key]) for key in ("grid", "block") if node[key]})
            node["probes"] = tuple(map(tuple, node["probes"]))
        self.nodes = [GraphNode(**node) for node in fields["nodes"]]
        self.edges: list[tuple[int, int]] = [(start, end) for start, end in fields["edges"]]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes `.dot` for Graphviz, or `.json`."""
        target = Path(path)
        render = {".dot": self._graph.dot, ".json": self._graph.json}.get(target.suffix.lower())
        if render is None:
            raise ConfigError(f"{target}: a graph's file name must end in .dot or .json")
        write_text(target, render(self._divergent))


def inspect_graph(cuda_graph: torch.cuda.CUDAGraph) -> GraphInspection:
    """The nodes and edges of a graph that was made with `CUDAGraph(keep_graph=True)`."""
    if not isinstance(cuda_graph, torch.cuda.CUDAGraph):
        raise ConfigError(f"inspect_graph needs a CUDAGraph; got {type(cuda_graph).__name__}")
    try:
        handle = cuda_graph.raw_cuda_graph()
    except RuntimeError as error:
        raise ConfigError(
            "inspect_graph needs a graph made with CUDAGraph(keep_graph=True), after its capture"
        ) from error
    return GraphInspection(core.inspect_graph(handle))


class GraphDump(GraphListener):
    """Writes each CUDA graph of one run into a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._maps: dict[int, core.GraphMap] = {}

    def capture_ending(self, number: int) -> None:
        # It is read while it is still being captured, since torch keeps no graph by default.
        stream = torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else 0
        if stream and (handle := core.graph_being_captured(stream)):
            self._maps[number] = core.inspect_graph(handle)
            core.write_verbose_dump(handle, str(self.folder / f"graph{number + 1}.cuda.dot"))

    def write(self, divergent: tuple[str, str] | None) -> None:
        for number, graph in self._maps.items():
            for suffix in (".json", ".dot"):
                GraphInspection(graph, divergent).write(self.folder / f"graph{number + 1}{suffix}")

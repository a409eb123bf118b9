"""Stops torch.compile at a stage, and keeps AOTAutograd's graphs for the report."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node

from gradaudit._native import core
from gradaudit._torch import compiler, source

_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Staging:
    def __init__(self, stage: core.Stage) -> None:
        self._stage = stage
        self.graphs: dict[GraphModule, str] = {}  # With "forward" or "backward".

    def in_force(self) -> AbstractContextManager[Any]:
        """It also reaches the user's own calls of torch.compile."""
        if self._stage == core.Stage.AS_WRITTEN:
            return nullcontext()
        if self._stage == core.Stage.NONE:
            stance: Any = torch.compiler.set_stance("force_eager")
        elif self._stage == core.Stage.AOT_AUTOGRAD:
            stance = torch.compiler.set_stance(force_backend=compiler.aot_backend(self._keep))
        else:
            backend = "eager" if self._stage == core.Stage.DYNAMO else "inductor"
            stance = torch.compiler.set_stance(force_backend=backend)
        return stance  # type: ignore[no-any-return]

    def add_nodes_to(self, facts: core.Facts) -> None:
        """For each probe, the nodes on either side of it, as far as the next probed tensors."""
        for graph in self.graphs:
            observe = torch.ops.gradaudit.observe.default
            probes = graph.graph.find_nodes(op="call_function", target=observe)
            probed = {probe.args[0] for probe in probes}
            order = {node: position for position, node in enumerate(graph.graph.nodes)}
            for tensor, name, kind, *_ in (probe.args for probe in probes):
                before = _reach([tensor], lambda node: set(node.all_input_nodes) - probed)  # noqa: B023
                after = _reach(tensor.users, lambda node: () if node in probed else node.users)  # noqa: B023
                for is_before, found in ((True, before), (False, after)):
                    nodes = sorted(filter(_is_aten, found), key=order.__getitem__)
                    if nodes:
                        source = _line_of(nodes[-1 if is_before else 0])
                        facts.add_nodes(
                            name, kind, is_before, [str(n.target) for n in nodes], source
                        )

    def _keep(self, phase: str, graph: GraphModule, _inputs: list[Any]) -> None:
        self.graphs[graph] = phase


def _is_aten(node: Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith("aten.")


def _reach(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(start)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def _line_of(node: Node) -> core.Source | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return source.user_line((file, int(line)) for file, line in reversed(frames))

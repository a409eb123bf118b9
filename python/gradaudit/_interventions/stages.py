"""Stops torch.compile at a stage, and keeps AOTAutograd's graphs for the report."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node

from gradaudit._native import core
from gradaudit._run.open_run import OpenRun
from gradaudit._torch import compiler, source

_FRAME = re.compile(r'File "(.*)", line (\d+)')


@contextmanager
def up_to_stage(run: OpenRun, stage: core.Stage) -> Iterator[None]:
    """It also reaches the user's own calls of torch.compile."""
    graphs = run.aten_graphs

    def keep(phase: str, graph: GraphModule, _inputs: list[Any]) -> None:
        graphs[graph] = phase

    if stage == core.Stage.NONE:
        stance = torch.compiler.set_stance("force_eager")
    elif stage == core.Stage.AOT_AUTOGRAD:
        stance = torch.compiler.set_stance(force_backend=compiler.aot_backend(keep))
    else:
        backend = "eager" if stage == core.Stage.DYNAMO else "inductor"
        stance = torch.compiler.set_stance(force_backend=backend)
    try:
        is_plain = stage == core.Stage.NONE and run.is_reference and run.facts.is_script
        with stance, compiler.without_wrappers() if is_plain else nullcontext():
            yield
    finally:
        for graph in graphs:
            _add_nodes(graph, run.facts)


def _add_nodes(graph: GraphModule, facts: core.Facts) -> None:
    """For each probe, the nodes on either side of it, as far as the next probed tensors."""
    probes = graph.graph.find_nodes(op="call_function", target=torch.ops.gradaudit.observe.default)
    probed = {probe.args[0] for probe in probes}
    order = {node: position for position, node in enumerate(graph.graph.nodes)}
    for tensor, name, kind, *_ in (probe.args for probe in probes):
        before = _reach([tensor], lambda node: set(node.all_input_nodes) - probed)
        after = _reach(tensor.users, lambda node: () if node in probed else node.users)
        for is_before, found in ((True, before), (False, after)):
            if nodes := sorted(filter(_is_aten, found), key=order.__getitem__):
                line = _line_of(nodes[-1 if is_before else 0])
                facts.add_nodes(name, kind, is_before, [str(n.target) for n in nodes], line)


def _is_aten(node: Node) -> bool:
    """But for the views that probe an input's gradient."""
    name = str(node.target) if node.op == "call_function" else ""
    return name.startswith("aten.") and name != "aten.alias.default"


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

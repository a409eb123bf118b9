"""Probes the tensors that a graph writes and that nothing watches, by the calls that write them."""

from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakValueDictionary

import torch

from gradaudit._native import core
from gradaudit._native.shims import shim
from gradaudit._run.steps import StepListener
from gradaudit._run.taping.lines import Lines
from gradaudit._run.watching.sites import Kind, Sites
from gradaudit._run.watching.watcher import Watcher
from gradaudit._torch.graphs import GraphListener, Graphs
from gradaudit._torch.ops import Call, HandingMode


class WriteProbes(GraphListener, StepListener):
    """Its modes must be the innermost, so that tapes and the replay backend see its probes."""

    def __init__(self, calls: set[str], graphs: Graphs, sites: Sites, watcher: Watcher) -> None:
        self._calls = calls
        self._ops = {call.partition(" ")[0] for call in calls}
        self._graphs = graphs
        self._sites = sites
        self._watcher = watcher
        # A freed storage must drop out, since a new one may get its id.
        self._watched: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
        self._lines = Lines()
        self._in_capture = HandingMode(self._handle, skips_views=True)

    def running(self) -> AbstractContextManager[None]:
        return HandingMode(self._handle_eager, skips_views=True).without_compiler()

    def step_begins(self, step: int) -> None:
        self._note_watched()

    def capture_began(self, number: int) -> None:
        self._note_watched()
        self._in_capture.__enter__()

    def capture_ending(self, number: int) -> None:
        self._in_capture.__exit__(None, None, None)

    def _note_watched(self) -> None:
        self._watched.clear()
        for tensor in self._watcher.read_tensors():
            if storage := shim.storage_id(tensor):
                self._watched[storage] = tensor.untyped_storage()

    def _handle_eager(self, call: Call) -> Any:
        return (
            call.run() if self._graphs.capturing or self._graphs.emulating else self._handle(call)
        )

    def _handle(self, call: Call) -> Any:
        result = call.run()
        op = f"{call.namespace}.{call.name}"
        line = self._lines.source() if op in self._ops else None
        if line and (name := core.name_of_call(op, line)) in self._calls:
            for tensor in call.outputs(result):
                if shim.storage_id(tensor) not in self._watched:
                    self._sites.observe(tensor, name, Kind.VALUE)
                    self._observe_place(tensor, name)
        return result

    def _observe_place(self, tensor: torch.Tensor, name: str) -> None:
        """A slice may get the right values in the wrong place. The whole could hold memory that
        nothing has written, and the place in a whole of another size says nothing."""
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.numel() < size:
            place = tensor.new_full((), int(tensor.storage_offset()), dtype=torch.int64)
            self._sites.observe(place, f"{name}[offset in {size}]", Kind.VALUE)

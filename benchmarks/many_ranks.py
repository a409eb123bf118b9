"""Joins made-up traces of up to 1,024 ranks: python benchmarks/many_ranks.py

Each rank has its rows of every tensor. The time and the memory are those of the process that joins
them, and holds them against one process.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import gradaudit
from gradaudit._native import core
from gradaudit._native.shims import shim

PARAMETERS, STEPS, SHAPE = 20, 2, (1024, 8)
TENSORS_OF_STEP = 2 * PARAMETERS


def share_of(rank: int, ranks: int, tensors: torch.Tensor) -> bytes:
    plan = core.RunPlan(core.Role.CANDIDATE)
    plan.placing = core.Placing()
    tracer = core.Tracer(core.Config(), plan, "")
    rows = SHAPE[0] // ranks
    placement = core.Placement(list(SHAPE), [[(rank * rows, rows)], [(0, SHAPE[1])]])
    names = [f"layers.{number}.weight" for number in range(PARAMETERS)]
    remaining = iter(tensors[:, rank * rows : (rank + 1) * rows])

    def observe(kind: core.Kind) -> None:
        for name in names:
            tracer.place(name, kind.value, placement)
            shim.observe(next(remaining), name, kind.value, core.AUDIT_RECORDER, None)

    for step in range(STEPS):
        tracer.begin_step(step)
        if step == 0:
            observe(core.Kind.STATE)
            tracer.end_start()
        observe(core.Kind.FINAL_GRAD)
        observe(core.Kind.STATE)
        tracer.end_step(None)
    facts = core.Facts()
    facts.watched, facts.names, facts.optimized = True, set(names), set(names)
    return core.pack_share(tracer.close(facts, None, [], core.Answers()))


def measure(ranks: int) -> tuple[float, float, int]:
    """Seconds, MiB of memory, and the bytes of one rank's share."""
    torch.manual_seed(0)
    tensors = torch.randn(PARAMETERS + STEPS * TENSORS_OF_STEP, *SHAPE)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    whole = [share_of(0, 1, tensors)]
    shares = [share_of(rank, ranks, tensors) for rank in range(ranks)]
    start = time.perf_counter()
    result = core.audit_ranks(
        core.Config(), lambda plan: whole if plan.role == core.Role.REFERENCE else shares
    )
    seconds = time.perf_counter() - start
    gradaudit.Report(result).assert_ok()
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, (after - before) / 1024, len(shares[0])


def main() -> None:
    print("| ranks | time | for each rank | memory | for each rank | bytes a tensor and step |")
    for ranks in (64, 256, 1024):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, mebibytes, size = pool.submit(measure, ranks).result()
        each = size / (PARAMETERS + STEPS * TENSORS_OF_STEP)
        print(
            f"| {ranks:,} | {seconds:.2f} s | {1e3 * seconds / ranks:.2f} ms | {mebibytes:.0f} MiB "
            f"| {mebibytes / ranks:.2f} MiB | {each:,.0f} |"
        )


if __name__ == "__main__":
    main()

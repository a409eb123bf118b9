"""Counts false alarms and catches: python benchmarks/false_alarms.py

It audits the models of zoo.py under torch.compile, and the loops of ordinary.py. For the first,
beside gradaudit it shows `torch._dynamo.utils.same` and `torch.testing.assert_close`, at their
defaults, on the first step's gradients of the same eager and compiled runs. With `--results`, a run
that was stopped goes on where it was, also on another machine.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.utils import same
from torch.nn import functional as F

import gradaudit
import ordinary
from ordinary import HALF_TYPES
from zoo import CLASSES, FAMILIES, Linear

STEPS = 4
PRECISIONS = {"cpu": ("fp32", "bf16", "fp16"), "cuda": ("fp32", "tf32", "bf16", "fp16")}


class Case(NamedTuple):
    family: str
    precision: str
    device: str
    optimizer: str = "sgd"
    seed: int = 0
    error: float = 0.0  # In one layer's backward.


@dataclass
class Result:
    case: Case
    verdict: str
    at_layer: bool
    sensitivity: float
    same_objects: bool
    assert_close_objects: bool
    text: str


def audit(case: Case) -> Result:
    if case.family not in FAMILIES:
        report = ordinary.audit(case.seed, case.device)
        return Result(case, report.verdict, False, report.sensitivity, False, False, str(report))
    first_gradients: list[list[torch.Tensor]] = []
    layers = [name for name, m in FAMILIES[case.family]().named_modules() if isinstance(m, Linear)]
    layer = random.Random(case.seed).choice(layers)

    def train(run: gradaudit.Run) -> None:
        with run.device:
            model = FAMILIES[case.family]()
        if not run.is_reference:
            model.get_submodule(layer).error += case.error
        if case.optimizer == "sgd":
            optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        else:
            optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
        scaler = torch.amp.GradScaler(case.device, enabled=case.precision == "fp16")
        run.watch(model, optimizer)
        forward = run.capture(model)
        half = HALF_TYPES.get(case.precision)
        data = torch.Generator().manual_seed(case.seed)
        for index, tokens in enumerate(torch.randint(CLASSES, (STEPS, 8, 17), generator=data)):
            tokens = tokens.to(run.device)
            with run.step():
                optimizer.zero_grad()
                with torch.autocast(case.device, half, enabled=half is not None):
                    logits = forward(tokens[:, :-1])
                loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            if index == 0:
                first_gradients.append([p.grad.clone() for p in model.parameters()])

    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = (
        case.precision == "tf32"
    )
    try:
        report = gradaudit.audit(train, backend="compile", device=case.device, seed=case.seed)
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before
    eager, _, compiled = first_gradients[:3]  # The third run is the one without probes.
    try:
        torch.testing.assert_close(compiled, eager)
        close = True
    except AssertionError:
        close = False
    site = report.findings[0].site if report.findings else None
    return Result(
        case,
        report.verdict,
        at_layer=site == layer,
        sensitivity=report.sensitivity,
        same_objects=not same(eager, compiled, log_error=lambda *_: None),
        assert_close_objects=not close,
        text=str(report),
    )


def cases_of(family: str, precision: str, device: str, seeds: range) -> list[Case]:
    base = Case(family, precision, device)
    cases = [base._replace(optimizer=o, seed=s) for s in seeds for o in ("sgd", "adam")]
    errors = {"fp32": [1e-4], "bf16": [0.05] * (family == "transformer")}.get(precision, [])
    return [base._replace(seed=s, error=e) for e in errors for s in seeds[:4]] + cases


def ordinary_cases(device: str, seeds: range) -> list[list[Case]]:
    """In groups of one kind and precision."""
    groups = defaultdict(list)
    for seed in seeds:
        loop = ordinary.draw(seed)
        groups[loop.kind, loop.precision].append(Case(loop.kind, loop.precision, device, "", seed))
    return list(groups.values())


def run_group(cases: list[Case], results: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # In torch 2.11, AOTAutograd's cache serves bf16 code to fp16 autocast, which rightly fails.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for case in cases:
            line = json.dumps(asdict(audit(case))) + "\n"
            with results.open("ab", buffering=0) as file:  # One write, as all processes append.
                file.write(line.encode())


def read_results(path: Path) -> list[Result]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [Result(**row | {"case": Case(*row["case"])}) for row in map(json.loads, lines)]


def print_tables(results: list[Result]) -> None:
    rows = defaultdict(list)
    for result in sorted(results, key=lambda r: (r.case.error, r.case.precision, r.case.family)):
        case = result.case
        is_pooled = case.family in FAMILIES and not case.error
        rows[case.error, case.precision, "zoo" if is_pooled else case.family].append(result)
    print("| error | precision | models | audits | fail | at the layer | inconclusive ", end="")
    print("| same | assert_close | median sensitivity |")
    for (error, precision, family), some in rows.items():
        counts = [
            len(some),
            sum(r.verdict == "fail" for r in some),
            sum(r.at_layer for r in some) if error else "",
            sum(r.verdict == "inconclusive" for r in some),
            sum(r.same_objects for r in some) if family not in ordinary.KINDS else "",
            sum(r.assert_close_objects for r in some) if family not in ordinary.KINDS else "",
            f"{statistics.median(r.sensitivity for r in some):.1e}",
        ]
        print(f"| {error:.2%} | {precision} | {family} | {' | '.join(map(str, counts))} |")


def run_missing(groups: list[list[Case]], results: Path, jobs: int) -> None:
    """A process takes all cases that share a compiled graph."""
    known = {result.case for result in read_results(results)}
    missing = [[case for case in group if case not in known] for group in groups]
    if jobs > 1:  # Or each would start a compiler process for every core.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(run_group, group, results) for group in missing if group]
        for number, done in enumerate(as_completed(running), start=1):
            done.result()
            print(f"{number} of {len(running)} groups done", file=sys.stderr)


def main() -> None:
    possible = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=9)
    parser.add_argument("--loops", type=int, default=800, help="of ordinary.py, on each device")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--devices", nargs="+", choices=possible, default=possible)
    parser.add_argument("--results", type=Path, help="keep each audit there, and count all in it")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    groups = [
        cases_of(f, p, d, seeds) for f in FAMILIES for d in options.devices for p in PRECISIONS[d]
    ]
    for device in options.devices:
        groups += ordinary_cases(
            device, range(options.first_seed, options.first_seed + options.loops)
        )
    with tempfile.TemporaryDirectory() as folder:
        path = options.results or Path(folder) / "results.jsonl"
        run_missing(groups, path, options.jobs)
        results = read_results(path)
    for result in results:
        if not (result.at_layer if result.case.error else result.verdict == "pass"):
            print(result.case, result.text, sep="\n")
    gpu = torch.cuda.get_device_name() if "cuda" in options.devices else "no GPU"
    print(f"torch {torch.__version__}, {gpu}")
    print_tables(results)


if __name__ == "__main__":
    main()

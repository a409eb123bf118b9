"""What an audit sees in a compiled bf16 model: python benchmarks/half_percent.py

Each architecture is audited as it is, and then with faults planted in random layers: 0.5% too large
or too small, and one row or column lost or negated. With `--results`, a run that was stopped goes
on where it was.
"""

import argparse
import json
import multiprocessing
import os
import random
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, SIZES, RmsNorm, batch_for
from planting import Fault, matrix_of, plant

LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.BatchNorm2d, RmsNorm)


class Case(NamedTuple):
    architecture: str
    size: str
    device: str
    kind: str = "correct"  # Or "scale", or "line" for a row or a column.
    seed: int = 0


def loss_of(model: Callable[..., torch.Tensor], case: Case) -> torch.Tensor:
    inputs, labels = batch_for(case.architecture, SIZES[case.size])
    with torch.autocast(case.device, torch.bfloat16):
        logits = model(inputs.to(case.device))
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten().to(case.device))


def build(case: Case) -> nn.Module:
    with torch.device(case.device):
        return ARCHITECTURES[case.architecture](SIZES[case.size])


def draw_fault(case: Case) -> tuple[list[str], Fault]:
    """With the layers that it was drawn from. A row of zeros cannot be lost, so it takes none."""
    torch.manual_seed(case.seed)
    model = build(case)
    seen: dict[tuple[str, str], torch.Tensor] = {}

    def watch(name: str, layer: nn.Module) -> None:
        def before(_: nn.Module, args: tuple[torch.Tensor]) -> Any:
            x = args[0].view_as(args[0])
            if x.requires_grad:
                x.register_hook(lambda grad: seen.update({(name, "backward"): grad}))
            return x

        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(lambda _, __, y: seen.update({(name, "forward"): y.detach()}))

    for name, layer in model.named_modules():
        if isinstance(layer, LAYERS):
            watch(name, layer)
    torch.manual_seed(case.seed)
    loss_of(model, case).backward()
    layers = sorted({name for name, _ in seen})
    dice = random.Random(f"{case.kind} {case.seed}")
    name, phase = dice.choice(sorted(seen))
    if case.kind == "scale":
        return layers, Fault(name, phase, dice.choice([1.005, 0.995]))
    axis = dice.choice([0, 1])
    filled = matrix_of(seen[name, phase]).any(1 - axis).nonzero().flatten().tolist()
    place = {("row", "column")[axis]: dice.choice(filled)}
    return layers, Fault(name, phase, dice.choice([0.0, -1.0]), **place)


def is_found(report: gradaudit.Report, fault: Fault) -> bool:
    if not report.findings:
        return False
    finding = report.findings[0]
    kind = "value" if fault.phase == "forward" else "input_grad"
    pattern = ("scale", None)
    if max(fault.row, fault.column) >= 0:
        pattern = ("rows", [fault.row]) if fault.row >= 0 else ("columns", [fault.column])
    found = finding.evidence.get("pattern"), finding.evidence.get("indices")
    return (finding.site, finding.kind, found) == (fault.layer, kind, pattern)


def audit(case: Case) -> dict[str, Any]:
    layers, fault = ([], None) if case.kind == "correct" else draw_fault(case)

    def train(run: gradaudit.Run) -> None:
        model = build(case)
        if fault and not run.is_reference:
            plant(model, layers, fault)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        run.watch(model, optimizer)
        forward = run.capture(model)
        for _ in range(2):
            with run.step():
                loss_of(forward, case).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    start = time.perf_counter()
    report = gradaudit.audit(train, backend="compile", device=case.device, seed=case.seed)
    return {
        "case": case,
        "is_right": is_found(report, fault) if fault else report.verdict == "pass",
        "sensitivity": report.sensitivity,
        "bare_sensitivity": report.coverage.get("bare_sensitivity"),
        "seconds": time.perf_counter() - start,
        "text": f"{fault or ''}\n{report}",
    }


def run_group(cases: list[Case], results: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for case in cases:
        line = json.dumps(audit(case)) + "\n"
        with results.open("ab", buffering=0) as file:  # One write, as all processes append.
            file.write(line.encode())


def read_results(path: Path) -> dict[Case, dict[str, Any]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {Case(*row["case"]): row for row in map(json.loads, lines)}


def print_table(results: dict[Case, dict[str, Any]]) -> None:
    for case, row in results.items():
        if not row["is_right"]:
            print(case, row["text"])
    print("| model | sensitivity | without probes | 0.5% found | row or column found |")
    for name in ARCHITECTURES:
        cells = []
        for kind in ("correct", "scale", "line"):
            rows = [r for c, r in results.items() if (c.architecture, c.kind) == (name, kind)]
            if kind == "correct":
                keys = "sensitivity", "bare_sensitivity"
                cells += [f"{max((r[key] or 0 for r in rows), default=0):.4f}" for key in keys]
            else:
                cells.append(f"{sum(r['is_right'] for r in rows)} of {len(rows)}")
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="large" if device == "cuda" else "small")
    parser.add_argument("--faults", type=int, default=10, help="of each kind, in each model")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--results", type=Path, help="keep each audit there, and count all in it")
    options = parser.parse_args()
    groups = [[Case(name, options.size, device)] for name in ARCHITECTURES]
    groups += [
        [Case(name, options.size, device, kind, seed) for seed in range(options.faults)]
        for kind in ("scale", "line")
        for name in ARCHITECTURES
    ]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with TemporaryDirectory() as folder:
        path = options.results or Path(folder) / "results.jsonl"
        known = read_results(path)
        missing = [[case for case in group if case not in known] for group in groups]
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(run_group, missing, [path] * len(missing)))
        results = read_results(path)
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}"
    )
    print_table(results)


if __name__ == "__main__":
    main()

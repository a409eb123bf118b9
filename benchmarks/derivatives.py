"""False alarms and misses of check_derivative, beside gradcheck: python benchmarks/derivatives.py

PyTorch's operator samples need `pip install expecttest`, and Liger's kernels a GPU and `pip install
liger-kernel`. gradcheck has its defaults, and skips what has over 3,000 elements.
"""

import argparse
import multiprocessing
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import gradaudit
import opaque

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SOURCES = ("operators", "kernels", "liger")
_PARTS = 4  # Of the operators, for the jobs.
_MOST_FOR_GRADCHECK = 3000
_FEWEST_FOR_FAULTS = 256  # Elements. With fewer, 16 bits leave no room for 2%.


class Result(NamedTuple):
    source: str
    dtype: str
    name: str
    fault: str | None
    verdict: str
    seconds: float
    gradcheck_fails: bool | None
    gradcheck_seconds: float
    text: str


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _gradcheck_fails(function: Callable[..., Any], inputs: opaque.Tensors) -> bool | None:
    if sum(t.numel() for t in (*inputs, *function(*inputs))) > _MOST_FOR_GRADCHECK:
        return None
    return not torch.autograd.gradcheck(function, inputs, raise_exception=False)


def _subjects(source: str, dtype: str, device: str, part: int) -> Iterable[opaque.Subject]:
    if source == "operators":
        return opaque.operator_samples(DTYPES[dtype], device, slice(part, None, _PARTS))
    if source == "liger":
        return opaque.ligers(DTYPES[dtype], 129, 768)[part::_PARTS]
    rows, width = ((19, 24), (67, 96), (130, 200), (512, 768))[part]
    return opaque.kernels(DTYPES[dtype], device, rows, width)


def _is_fit(subject: opaque.Subject) -> bool:
    """Some samples have no result with a gradient, or lack a kernel on this device."""
    try:
        results = opaque.wrapped(subject)(*subject.inputs)
        torch.autograd.grad(results, subject.inputs, [torch.ones_like(r) for r in results])
    except Exception:
        return False
    return all(r.layout == torch.strided and r.numel() for r in results) and opaque.is_right(
        subject
    )


def run_part(job: tuple[str, str, str, int, bool]) -> list[Result]:
    source, dtype, device, part, with_gradcheck = job
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    results = []
    for subject in _subjects(source, dtype, device, part):
        torch.manual_seed(0)
        if source == "operators" and not _is_fit(subject):
            continue
        for fault in (None, *opaque.FAULTS):
            is_tiny = subject.inputs[0].numel() < _FEWEST_FOR_FAULTS
            if fault and (is_tiny or not opaque.has_effect(subject, fault)):
                continue
            # Liger's kernels are custom functions as they are.
            is_bare = source == "liger" and not fault
            call = subject.function if is_bare else opaque.wrapped(subject, fault)
            report, seconds = _timed(lambda: gradaudit.check_derivative(call, *subject.inputs))  # noqa: B023
            theirs = None, 0.0
            if with_gradcheck and source != "liger":
                theirs = _timed(lambda: _gradcheck_fails(call, subject.inputs))  # noqa: B023
            row = source, dtype, subject.name, fault, report.verdict, seconds
            results.append(Result(*row, *theirs, str(report)))
    return results


def print_table(results: list[Result]) -> None:
    rows = defaultdict(list)
    for result in results:
        rows[result.source, result.fault or f"correct, {result.dtype}"].append(result)
    print("| functions | backward | cases | fail | inconclusive | ms | gradcheck fails | ms |")
    for (source, label), some in sorted(rows.items(), key=lambda row: row[1][0].fault is not None):
        theirs = [r for r in some if r.gradcheck_fails is not None]
        cells = [
            len(some),
            sum(r.verdict == "fail" for r in some),
            sum(r.verdict == "inconclusive" for r in some),
            round(1000 * sum(r.seconds for r in some) / len(some)),
            f"{sum(bool(r.gradcheck_fails) for r in theirs)} of {len(theirs)}",
            round(1000 * sum(r.gradcheck_seconds for r in theirs) / max(len(theirs), 1)),
        ]
        print(f"| {source} | {label} | {' | '.join(map(str, cells))} |")


def print_calls(device: str) -> None:
    """Of functions of 2048 x 768 in bf16."""
    print("| function | forwards | backwards |")
    for subject in opaque.kernels(torch.bfloat16, device, 2048, 768):
        calls: list[str] = []

        def counted(*inputs: torch.Tensor) -> torch.Tensor:
            calls.append("forward")  # noqa: B023
            result: torch.Tensor = subject.function(*inputs)  # noqa: B023
            result.register_hook(lambda _: calls.append("backward"))  # noqa: B023
            return result

        gradaudit.check_derivative(counted, *subject.inputs).assert_ok()
        print(f"| {subject.name} | {calls.count('forward')} | {calls.count('backward')} |")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    usual = SOURCES if device == "cuda" else SOURCES[:2]
    parser.add_argument("--sources", nargs="*", choices=SOURCES, default=usual)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--no-gradcheck", action="store_true")
    parser.add_argument("--no-calls", action="store_true", help="do not count a check's calls")
    options = parser.parse_args()
    jobs = [
        (source, dtype, device, part, not options.no_gradcheck)
        for source in options.sources
        for dtype in options.dtypes
        for part in range(_PARTS)
    ]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = [result for part in pool.map(run_part, jobs) for result in part]
    for result in results:
        if result.verdict != ("fail" if result.fault else "pass"):
            print(*result[:5], result.text if result.verdict == "fail" else "")
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}"
    )
    print_table(results)
    if not options.no_calls:
        print_calls(device)


if __name__ == "__main__":
    main()

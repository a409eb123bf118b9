"""The time of a passing audit with a warm compiler cache: python benchmarks/warm_audits.py

The models are compiled, in bf16. With `--against DIR`, the release that `pip install --target DIR`
has put there is timed too. Each audit is the first of its process, after one that filled the cache.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, SIZES, batch_for

STEPS = 4


def audit(name: str, size: str) -> dict[str, Any]:
    starts = []

    def train(run: gradaudit.Run) -> None:
        starts.append(time.perf_counter())
        with run.device:
            model = ARCHITECTURES[name](SIZES[size])
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        run.watch(model, optimizer)
        forward = run.capture(model)
        for _ in range(STEPS):
            inputs, labels = (part.to(run.device) for part in batch_for(name, SIZES[size]))
            with run.step():
                with torch.autocast(run.device.type, torch.bfloat16):
                    logits = forward(inputs)
                F.cross_entropy(logits.float().flatten(0, -2), labels.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()

    start = time.perf_counter()
    report = gradaudit.audit(train, backend="compile")
    end = time.perf_counter()
    runs = [round(later - earlier, 1) for earlier, later in pairwise([*starts, end])]
    verdict = f"{report.verdict} at {report.sensitivity:.2g}"
    return {"seconds": end - start, "verdict": verdict, "runs": runs}


def in_new_process(name: str, size: str, release: str, cache: str) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [release, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, __file__, "--size", size, "--once", name],
        env={**os.environ, "PYTHONPATH": path, "TORCHINDUCTOR_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        check=True,
    )
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "large" if torch.cuda.is_available() else "small"
    parser.add_argument("--size", choices=SIZES, default=default)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--against", metavar="DIR")
    parser.add_argument("--cache", metavar="DIR", help="one that is warm already")
    parser.add_argument("--jobs", type=int, default=2, help="while the cache is filled")
    parser.add_argument("--once", choices=ARCHITECTURES, help="audit this model, in this process")
    options = parser.parse_args()
    if options.once:
        print(json.dumps(audit(options.once, options.size)))
        return
    releases = ["", *filter(None, [options.against])]
    with TemporaryDirectory() as empty:
        cache = options.cache or empty
        cases = [(m, options.size, release, cache) for m in options.models for release in releases]
        if not options.cache:
            with ThreadPoolExecutor(options.jobs) as pool:
                list(pool.map(lambda case: in_new_process(*case), cases))
        print("| model | release | verdict | seconds | of each run |")
        for case in cases:
            result = in_new_process(*case)
            cells = case[0], case[2] or "this", result["verdict"], f"{result['seconds']:.1f}"
            print(f"| {' | '.join(cells)} | {result['runs']} |", flush=True)


if __name__ == "__main__":
    main()

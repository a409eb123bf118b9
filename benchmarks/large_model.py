"""The memory of a large model's audit: python benchmarks/large_model.py

It is a compiled Llama of 1B parameters in bf16, at 8,192 tokens a step. That needs a GPU of 80 GB.
"""

import argparse
import resource
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, SIZES, Size, batch_for

HUGE = Size(layers=16, width=2048, vocabulary=32_000, batch=4, length=2048, pixels=0)
GB = 1e9


def train(run: gradaudit.Run, size: Size, counts: list[int]) -> None:
    with run.device:
        model = ARCHITECTURES["Llama"](size)
    counts.append(sum(parameter.numel() for parameter in model.parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    run.watch(model, optimizer)
    forward = run.capture(model)
    for _ in range(2):
        tokens, labels = (part.to(run.device) for part in batch_for("Llama", size))
        with run.step():
            with torch.autocast(run.device.type, torch.bfloat16):
                logits = forward(tokens)
            F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()


def sample_disk(used: list[int]) -> None:
    """Of the audit's own folder."""
    while True:
        with suppress(FileNotFoundError):
            files = Path(tempfile.gettempdir()).glob("gradaudit-*/**/*")
            used.append(sum(file.stat().st_size for file in files))
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="a smaller model")
    size = SIZES.get(parser.parse_args().size, HUGE)
    used: list[int] = []
    counts: list[int] = []
    threading.Thread(target=sample_disk, args=[used], daemon=True).start()
    start = time.perf_counter()
    print(gradaudit.audit(partial(train, size=size, counts=counts), backend="compile"))
    print(f"{counts[0]:,} parameters, {len(counts)} runs, {time.perf_counter() - start:.0f} s")
    print(f"disk: {max(used) / GB:.2f} GB")
    print(f"host: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GB:.2f} GB")
    if torch.cuda.is_available():
        print(f"GPU: {torch.cuda.max_memory_reserved() / GB:.2f} GB")


if __name__ == "__main__":
    main()

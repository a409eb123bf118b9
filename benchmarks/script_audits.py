"""The time of a script's audit, over one plain run of it: python benchmarks/script_audits.py

Each is a whole process, by the wall clock. The script is llama_script.py.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from architectures import SIZES

SCRIPT = str(Path(__file__).with_name("llama_script.py"))
AUDIT = ("-m", "gradaudit", "run")


def seconds(words: list[str], cache: str, status: int = 0) -> float:
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *words], check=False, env=environment, capture_output=True, text=True
    )
    if done.returncode != status:
        sys.exit(f"{words} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "large" if torch.cuda.is_available() else "small"
    parser.add_argument("--size", choices=SIZES, default=default)
    parser.add_argument("--no-compile", action="store_true", help="leave those rows out")
    given = parser.parse_args()
    size = given.size
    against = ["--reference", size]
    rows = {
        "passing bit for bit": (against, ["--log"], 0),
        "failing, with gradients that are never cleared": (against, ["--keep-gradients"], 1),
        "failing in a backward, which is judged locally": (against, ["--sum"], 1),
        "compiled, from an empty cache": ([], ["--compile"], 0),
        "compiled, from a warm one": ([], ["--compile"], 0),
    }
    print("| audit | plain | audited | ratio |")
    with TemporaryDirectory() as plain_cache, TemporaryDirectory() as audit_cache:
        seconds([SCRIPT, size], plain_cache)  # The first import reads torch from the disk.
        for name, (options, flags, status) in rows.items():
            if given.no_compile and "--compile" in flags:
                continue
            plain = seconds([SCRIPT, size, *flags], plain_cache)
            audited = seconds([*AUDIT, *options, SCRIPT, size, *flags], audit_cache, status)
            print(
                f"| {name} | {plain:.1f} s | {audited:.1f} s | {audited / plain:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()

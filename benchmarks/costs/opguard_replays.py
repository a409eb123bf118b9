"""Whether opguard sees anything during a replay: its records, with and without replays."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

WORKLOAD = """import sys, torch
def step(x, weight):
    return torch.matmul(x, weight).sum()
eager_calls, replays = map(int, sys.argv[1:])
x = torch.ones(64, 64, device="cuda")
for _ in range(eager_calls):
    step(x, x)
if replays:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(x, x)
    for _ in range(replays):
        graph.replay()
torch.cuda.synchronize()
"""


def call(folder: Path, action: str, counts: tuple[int, int], **request: Any) -> dict[str, Any]:
    name = f"{action}-{counts[0]}-{counts[1]}"
    request |= {
        "protocol_version": 1,
        "output": str(folder / name),
        "local_root": str(folder / f"{name}-local"),
        "timeout_seconds": 60,
        "workload": {
            "cwd": str(folder / "source"),
            "script": str(folder / "source/train.py"),
            "args": list(map(str, counts)),
            "launcher": [sys.executable],
            "env": {"OPGUARD_CALLSITE_CUPTI": "0", "OPGUARD_CALLSITE_CUDAAPI": "0"},
            "ranks": [0],
        },
    }
    path = folder / "request.json"
    path.write_text(json.dumps(request))
    command = [sys.executable, "-m", "opguard.tools", action, "--request", str(path)]
    answer: dict[str, Any] = json.loads(subprocess.run(command, capture_output=True).stdout)
    files = (folder / f"{name}-local").rglob("*.jsonl")
    answer["records"] = sum(len(file.read_text().splitlines()) for file in files)
    log = folder / name / "workload.log"
    errors = (
        [line for line in log.read_text().splitlines() if "Error" in line] if log.exists() else []
    )
    answer["why"] = errors[0] if errors else answer.get("error")
    return answer


def during_replays() -> None:
    if find_spec("opguard") is None:
        print("opguard: not measured, because it is not installed")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "source").mkdir()
        (folder / "source/train.py").write_text(WORKLOAD)
        discovery = call(folder, "discover", (3, 0))["result"]
        plan = call(folder, "prepare", (3, 0), discovery=discovery)["result"]
        for counts in ((3, 0), (3, 10)):
            answer = call(folder, "trace", counts, plan=plan)
            outcome = f"{answer['records']} records" if answer["ok"] else f"failed: {answer['why']}"
            print(f"opguard, on {counts[0]} eager calls and {counts[1]} replays: {outcome}")

"""Measures what probes and audits cost, as ratios within one run: python benchmarks/probes.py"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from costs import audits, cpu, fingerprints, guard, host_time, memory, opguard_replays, replays

# Memory comes first, so that it counts the kernels that a first probe loads.
ON_GPU = {
    "memory": memory.of_gpt2,
    "replays": replays.with_probes,
    "steps": audits.time_of_steps,
    "audit": audits.time_of_audit,
    "failure": audits.cost_of_failure,
    "guard": guard.of_checks,
    "profile": host_time.of_audit,
    "fingerprints": fingerprints.bandwidths,
    "torch-cudagraph-debug": replays.against_peer,
    "opguard": opguard_replays.during_replays,
    "billion": memory.of_a_billion_parameters,
}
ON_CPU = {"cpu": cpu.fingerprints, "checker": cpu.checker, "calls": guard.of_other_calls}


def main() -> None:
    possible = (ON_GPU if torch.cuda.is_available() else {}) | ON_CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default, all of: {', '.join(possible)}")
    parts = parser.parse_args().parts or list(possible)
    if unknown := set(parts) - set(possible):
        parser.error(f"cannot measure {', '.join(unknown)} here; choose from {', '.join(possible)}")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{gpu}; {cpu.describe()}; torch {torch.__version__}")
    for part in parts:
        possible[part]()


if __name__ == "__main__":
    main()

"""`gradaudit record`, `gradaudit diff`, and the files between them."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import gradaudit
from gradaudit import TraceError, load_trace
from gradaudit._cli import main
from loops import ROOT
from recordings import PLAIN, record

RECORD = [sys.executable, "-m", "gradaudit", "record", "-o"]
STORED = ROOT / "tests/traces"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return record(tmp_path_factory.mktemp("traces") / "plain")


@pytest.fixture
def copy(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "copy")


@pytest.fixture
def diff(tmp_path):
    def run(reference, candidate, config=""):
        (tmp_path / "diff.yaml").write_text(config)
        options = ["--config", tmp_path / "diff.yaml", "--report", tmp_path / "diff.json"]
        status = main(["diff", *map(str, [reference, candidate, *options])])
        report = json.loads((tmp_path / "diff.json").read_text())
        assert status == {"pass": 0, "fail": 1, "inconclusive": 3}[report["verdict"]]
        return report

    return run


def causes(report):
    return [(finding["cause"], finding["step"]) for finding in report["findings"]]


def test_the_command_records_and_never_overwrites(plain, tmp_path, diff, capfd):
    path = tmp_path / "new folder/é"
    command = ["record", "-o", str(path), "--steps", "3", str(PLAIN), "--seed", "0"]
    assert main(command) == 0
    trace = load_trace(path)
    assert trace.complete
    assert trace.steps == load_trace(plain).steps[:3]
    assert trace.provenance["command"] == ["plain.py", "--seed", "0"]
    assert trace.provenance["torch"] == torch.__version__
    assert (trace.provenance["seed"], trace.provenance["config"]["steps"]["to"]) == (0, 3)
    assert main(command) == 2
    assert "overwrites no trace" in capfd.readouterr().err
    assert load_trace(path) == trace
    report = diff(plain, path)
    assert (report["bitwise"], report["coverage"]["steps"]) == (True, 3)
    assert "steps from 3 on" in report["coverage"]["not_checked"][0]


def test_a_trace_holds_the_scripts_own_numbers_in_plain_safetensors(plain):
    torch.manual_seed(0)
    weight = torch.nn.Linear(8, 32).weight.detach()
    first = load_trace(plain).start[0]
    assert (first.name, first.kind, first.shape, first.dtype) == (
        "0.weight",
        "state",
        (32, 8),
        torch.float32,
    )
    assert (first.norm, first.largest) == pytest.approx(
        (weight.norm().item(), weight.abs().max().item())
    )
    with safe_open(plain / "rank0/run/start.safetensors", "np") as file:
        assert file.get_tensor("counts")[0, 0] == first.hash
        assert (file.get_tensor("sketches")[0] == first.sketch).all()
        tensors = [file.get_tensor(name).tobytes() for name in file.offset_keys()]
        text, checksum = file.metadata()["gradaudit"], file.metadata()["crc32"]
    assert zlib.crc32(b"".join([text.encode(), *tensors])) == int(checksum)


def test_other_inputs_are_said_first(plain, tmp_path, diff):
    report = diff(plain, record(tmp_path / "other", "--seed", 1))
    assert report["summary"] == "the runs were fed different inputs in step 0"
    assert causes(report) == [("different_inputs", 0), ("start_state", 0)]


def test_an_optimizers_setting_is_named(plain, tmp_path, diff):
    report = diff(plain, record(tmp_path / "other", "--decay", 0.1, steps={"from": 3}))
    assert causes(report) == [("wrong_update", 4)]
    assert report["findings"][0]["source"].startswith("plain.py:")
    assert "lr=0.01" in report["findings"][0]["message"]


def test_rounding_passes_only_with_noise_runs(plain, tmp_path, diff):
    noisy = record(tmp_path / "noisy", noise=True)
    parts = record(tmp_path / "parts", "--micro-batches", 4)
    exact = diff(plain, parts, "check: accumulation")
    assert exact["verdict"] == "inconclusive"
    assert "--noise" in exact["obstacles"][0]["fix"]
    allowing = diff(noisy, parts, "check: accumulation")
    assert allowing["verdict"] == "pass"
    assert 0 < allowing["sensitivity"] < 1e-4
    assert causes(diff(noisy, record(tmp_path / "wrong", "--decay", 0.501))) == [
        ("wrong_update", 4)
    ]
    close = diff(plain, parts, "{check: accumulation, tolerance: {rtol: 1e-4}}")
    assert "no elements" in close["obstacles"][0]["message"]
    assert diff(plain, parts, "{check: accumulation, tolerance: {atol: 1e-4}}")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("old", "new", "config", "cause"),
    [
        ("    optimizer.zero_grad()\n", "", "", ("grad_not_zeroed", 1)),
        (" / count)", ")", "check: accumulation", ("grad_scaled", 0)),
        ("(16, 8))", "(16, 8) + (index > 2))", "", ("different_inputs", 3)),
        ("nn.GELU()", "nn.Threshold(0, torch.nan)", "", ("nonfinite", 0)),
        (
            "graph = None",
            "graph = None; model[2].bias.requires_grad_(False)",
            "",
            ("grad_missing", 0),
        ),
    ],
)
def test_causes_across_commits(old, new, config, cause, plain, tmp_path, diff):
    (tmp_path / "later.py").write_text(PLAIN.read_text().replace(old, new))
    arguments = ["--micro-batches", 4] if config else []
    later = record(tmp_path / "later", *arguments, script=tmp_path / "later.py")
    assert causes(diff(plain, later, config)) == [cause]


def test_sites_that_one_recording_left_out_are_no_fault(plain, tmp_path, diff):
    fewer = record(tmp_path / "fewer", probes={"match": "2.*", "kinds": "final_grad"})
    for pair in ((plain, fewer), (fewer, plain)):
        report = diff(*pair)
        assert (report["verdict"], report["coverage"]["sites"]) == ("pass", 2)


def test_runs_that_end_differently_are_no_pass(plain, tmp_path, diff):
    (tmp_path / "raising.py").write_text(
        PLAIN.read_text().replace("index == 4", "1 / (index - 3) > 9")
    )
    raising = record(tmp_path / "raising", script=tmp_path / "raising.py")
    assert "ZeroDivisionError" in load_trace(raising).error
    for other in (
        raising,
        record(tmp_path / "short", "--steps", 2),
        record(tmp_path / "none", "--steps", 0),
    ):
        assert diff(plain, other)["verdict"] == diff(other, plain)["verdict"] == "inconclusive"


def children_of(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 30))]
)
def test_a_killed_recording_opens(seed, plain, tmp_path, diff):
    path, draw = tmp_path / "killed", random.Random(seed)
    awaited = path / "rank0/run/step000000.safetensors" if seed % 4 else path
    with subprocess.Popen([*RECORD, path, PLAIN, "--steps", "1000000"]) as process:
        while not awaited.exists():
            assert process.poll() is None
            time.sleep(0.001)
        end = time.monotonic() + draw.uniform(0, 1)
        while time.monotonic() < end:  # Each read finds what a kill at that moment leaves.
            assert not load_trace(path).complete
        children = children_of(process)
        process.kill()
    while any(map(is_running, children)):
        time.sleep(0.01)
    trace = load_trace(path)
    assert not trace.complete
    assert len(trace.steps) == len(list(path.glob("rank0/run/step*")))
    assert diff(plain, path, "steps: {to: 6}")["verdict"] == (
        "pass" if len(trace.steps) >= 6 else "inconclusive"
    )


def test_a_command_killed_while_its_server_starts_leaves_nothing_running(tmp_path):
    path = tmp_path / "killed"
    with subprocess.Popen([*RECORD, path, PLAIN]) as process:
        server = None
        while server is None:
            assert process.poll() is None
            for child in children_of(process):
                with suppress(OSError):
                    if b"scripts.child" in Path(f"/proc/{child}/cmdline").read_bytes():
                        server = int(child)
        os.kill(server, signal.SIGSTOP)
        while not path.exists():
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(1)  # The request for the run is on its way.
        process.kill()
    with suppress(ProcessLookupError):
        os.kill(server, signal.SIGCONT)
    while is_running(server):
        time.sleep(0.01)
    assert not list(path.glob("rank0/run/step*"))


def test_a_full_disk_leaves_the_finished_steps(tmp_path):
    limit = (
        "import resource; index == 3 and resource.setrlimit(resource.RLIMIT_FSIZE, (999, -1)); x.c"
    )
    (tmp_path / "filling.py").write_text(PLAIN.read_text().replace("x.copy_", f"{limit}opy_"))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(TraceError, match=r"step000003\.safetensors: cannot write it"):
            record(tmp_path / "full", script=tmp_path / "filling.py")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(load_trace(tmp_path / "full").steps) == 3
    assert not list(tmp_path.glob("full/rank0/run/.*"))


def flip(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank0/run/step000002.safetensors", lambda data: data[:-1], "truncated"),
        ("rank0/run/step000002.safetensors", lambda data: data[:100], "truncated"),
        ("rank0/run/start.safetensors", lambda data: b"", "truncated"),
        ("rank0/run/step000002.safetensors", flip(-9), "checksum"),
        ("rank0/run/step000002.safetensors", lambda d: d.replace(b"0.bias", b"1.bias"), "checksum"),
        ("rank0/run/step000002.safetensors", None, "No such file"),
        ("rank0/run/step000005.safetensors", None, "it had 6 steps, and has 5"),
        ("trace.json", lambda data: data[:-9], "truncated or corrupt"),
        ("trace.json", lambda data: data.replace(b'"seed": 0', b'"seed": 1'), "checksum"),
        ("trace.json", lambda data: b'{"format": 2}', "has format 2.*upgrade"),
        ("trace.json", lambda data: b"[" * 10**6, "nests more than"),
        ("trace.json", lambda data: data + b" " * 2**22, "limit of 4 MiB"),
        ("trace.json", None, "this is no trace"),
    ],
)
def test_damage_gets_a_clear_error(name, damage, message, copy, capsys):
    path = copy / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(TraceError, match=rf"^{copy}.*{message}"):
        load_trace(copy)
    assert main(["diff", str(copy), str(copy)]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_trace_of_format_1_opens_whole(diff):
    """These files are never written again: they stand for what users have stored."""
    trace = load_trace(STORED / "format1")
    assert (trace.format, trace.complete, trace.error, trace.noise_runs) == (1, True, None, 0)
    assert trace.provenance["command"] == ["tiny.py"]
    assert [step.index for step in trace.steps] == [0, 1]
    assert [(r.name, r.kind, r.norm) for r in trace.steps[0].records] == [
        ("model", "input", 5),
        ("model", "value", 11),
        ("model", "grad", 1),
        ("weight", "param_grad", 5),
        ("weight", "accumulated_grad", 5),
        ("weight", "final_grad", 5),
        ("weight", "final_grad", 5),
        ("weight", "state", 0.5),
    ]
    assert diff(STORED / "format1", STORED / "format1")["bitwise"]


def test_todays_fingerprints_are_those_of_format_1(tmp_path, diff):
    today = record(tmp_path / "today", script=STORED / "tiny.py")
    assert diff(STORED / "format1", today)["bitwise"]
    for old, new in zip(
        *(gradaudit.load_trace(path).steps[1].records for path in (STORED / "format1", today)),
        strict=True,
    ):
        assert old.sketch == pytest.approx(new.sketch)

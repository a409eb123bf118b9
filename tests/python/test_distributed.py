"""Audits on two ranks, with gloo over loopback."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradaudit
from gradaudit._cli import main
from gradaudit._errors import RemoteError
from gradaudit._runners.ranks import exchange
from loops import ROOT, assert_bitwise, batches, mlp, sgd

# Each case's cause, rank, step and site.
FAULTS = {
    "ddp frozen": ("frozen_scalar", 1, 3, "down"),
    "no_sync": ("ranks_disagree", 1, 0, "up.weight"),
    "no_sync against whole": ("ranks_disagree", 1, 0, "up.weight"),
    "ddp clipping each": ("grad_modified", 0, 0, "down.bias"),
    "mean of ranks' means": ("micro_batch_weights", 0, 0, "down.bias"),
    "by hand, forgetful": ("ranks_disagree", 1, 0, "down.bias"),
    "fsdp wrong": ("wrong_backward", 1, 2, "down"),
    "fsdp 2% off": ("wrong_backward", 0, 0, "up"),
    "fsdp frozen": ("frozen_scalar", 1, 3, "down"),
    "fsdp undivided": ("grad_scaled", 0, 0, "down.weight"),
    "fsdp zeroing": ("micro_batch_lost", 0, 0, "up.weight"),
    "tensor parallel, unlike data": ("ranks_disagree", 1, 0, "down.bias"),
}

SCRIPT = """
import sys, torch, torch.distributed as dist
from contextlib import nullcontext

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, x in enumerate(torch.randn(4, 2, 8, 4)):
    optimizer.zero_grad()
    with model.no_sync() if step == 2 and "skip" in sys.argv else nullcontext():
        model(x[dist.get_rank()]).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""


def torchrun(*arguments, cwd=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {"PYTHONPATH": str(ROOT / "examples"), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_ddp_fsdp_and_tensor_parallel(tmp_path):
    done = torchrun(ROOT / "tests/python/rank_cases.py", tmp_path)
    assert done.returncode == 0, done.stderr
    ours, theirs = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert "rank 1 stopped: KeyError: 'no such shard'" in ours.pop("raises")["verdict"]
    assert theirs.pop("raises")["verdict"] == "KeyError('no such shard')"
    assert ours == theirs
    assert FAULTS.keys() < ours.keys()
    for name, report in ours.items():
        found = [(f["cause"], f["rank"], f["step"], f["site"]) for f in report.get("findings", [])]
        expected = ("fail", [FAULTS[name]]) if name in FAULTS else ("pass", [])
        assert (report["verdict"], found) == expected, f"{name}: {report['text']}"
        assert report["coverage"]["ranks"] == 2
    assert ours["ddp"]["bitwise"]
    assert ours["fsdp"]["bitwise"]
    assert ours["fsdp"]["coverage"]["not_checked"] == ours["ddp"]["coverage"]["not_checked"]
    for name, weights in {
        "mean of ranks' means": [1.5, 1.5, 0.75, 0.75],
        "fsdp undivided": [3] * 3,
    }.items():
        assert ours[name]["findings"][0]["evidence"]["weights"] == pytest.approx(weights, rel=1e-3)


def test_a_guard_under_ddp_and_fsdp_finds_a_late_fault_and_changes_nothing():
    done = torchrun(ROOT / "tests/python/guarded_ranks.py")
    assert done.returncode == 0, done.stderr


def test_the_command_prints_and_writes_once_and_every_rank_has_the_verdict(tmp_path):
    target = f"{ROOT}/examples/ranks.py:misplaced_no_sync"
    done = torchrun("-m", "gradaudit", "run", target, "--report", tmp_path / "a.json")
    assert done.stdout.count("FAIL") == 1, done.stderr
    assert "first   rank 1, step 0" in done.stdout
    assert json.loads((tmp_path / "a.json").read_text())["verdict"] == "fail"
    assert "gradaudit: ending" not in done.stderr


def test_a_rank_that_dies_ends_the_other_with_a_message(tmp_path):
    (tmp_path / "dying.py").write_text(
        "import os, torch.distributed as dist\n"
        "def train(run):\n"
        "    os.kill(os.getpid(), 9) if dist.get_rank() == 1 else dist.barrier()\n"
    )
    done = torchrun("-m", "gradaudit", "run", "dying.py:train", cwd=tmp_path)
    assert done.returncode != 0
    assert "gradaudit: ending rank 0" in done.stderr


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(exchange, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "_GRACE_SECONDS", 0.05)


def test_without_a_launcher_a_silent_rank_is_given_up(quick):
    alone = exchange.Exchange(dist.HashStore(), 0, 2)
    with pytest.raises(RemoteError, match="rank 1 has died"), alone.open():
        alone.gather(b"")


def test_a_rank_that_waits_in_the_store_is_not_given_up(quick):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    client = dist.TCPStore("127.0.0.1", server.port)
    waiting = exchange.Exchange(client, 0, 1)
    heard = []

    def listen():
        first = server.add("beats/0", 0)
        deadline = time.monotonic() + 20
        while server.add("beats/0", 0) < first + 20 and time.monotonic() < deadline:
            time.sleep(0.01)
        heard.append(server.add("beats/0", 0) - first)
        server.set("ready", "")

    with waiting.open():
        listener = threading.Thread(target=listen)
        listener.start()
        client.wait(["ready"])
        listener.join()
    assert heard[0] >= 20


def test_a_rank_that_waits_in_a_collective_for_one_that_raised_is_ended(quick, monkeypatch, capsys):
    ended, store = threading.Event(), dist.HashStore()
    monkeypatch.setattr(exchange, "_SILENT_BEATS", 10**6)
    monkeypatch.setattr(os, "_exit", lambda status: status == 2 and ended.set())
    stuck = exchange.Exchange(store, 0, 2)
    exchange.Exchange(store, 1, 2).tell_trouble("KeyError")
    with stuck.open(), stuck.running_loop():
        assert ended.wait(60)
    assert "ending rank 0, since rank 1 stopped: KeyError" in capsys.readouterr().err


def test_scripts_are_recorded_on_each_rank(tmp_path, capsys):
    (tmp_path / "ddp.py").write_text(SCRIPT)
    for name in ("right", "skip"):
        done = torchrun("-m", "gradaudit", "record", "-o", name, "ddp.py", name, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    traces = [gradaudit.load_trace(tmp_path / "right", rank=rank) for rank in (0, 1)]
    assert traces[0].start == traces[1].start != []
    assert traces[0].steps[0] != traces[1].steps[0]
    assert main(["diff", str(tmp_path / "right"), str(tmp_path / "right")]) == 0
    assert main(["diff", str(tmp_path / "right"), str(tmp_path / "skip")]) == 1
    assert "the ranks disagree in step 2" in capsys.readouterr().out


@pytest.mark.slow
def test_scripts_are_audited_on_each_rank(tmp_path):
    (tmp_path / "ddp.py").write_text(SCRIPT)
    (tmp_path / "a.yaml").write_text(
        "{train: {script: [ddp.py, skip]}, reference: {script: ddp.py}, tolerance: exact}"
    )
    done = torchrun("-m", "gradaudit", "run", "a.yaml", cwd=tmp_path)
    assert "the ranks disagree in step 2" in done.stdout, done.stderr


@pytest.mark.cuda
def test_ddp_under_a_cuda_graph_with_nccl(tmp_path, monkeypatch):
    def train(run, decay=1.0):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):  # DDP keeps autograd nodes of the stream it is made on.
            model = DistributedDataParallel(mlp().cuda())
            optimizer = sgd(model.parameters())
            run.watch(model, optimizer)
            x, y = next(batches("cuda"))
            graph = None

            def step():
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

            for index, batch in enumerate(batches("cuda", 15)):
                x.copy_(batch[0]), y.copy_(batch[1])
                optimizer.param_groups[0]["lr"] *= decay if index == 13 else 1
                with run.step():
                    if index == 11 and not run.is_reference:  # DDP times its first ten steps.
                        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                            step()
                    graph.replay() if graph else step()

    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_bitwise(gradaudit.audit(train))
        [finding] = gradaudit.audit(lambda run: train(run, 0.5)).findings
        assert (finding.cause, finding.step) == ("frozen_scalar", 13)
    finally:
        dist.destroy_process_group()

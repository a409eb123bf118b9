"""Many ranks against one process, with gloo over loopback."""

import multiprocessing
from functools import partial

import pytest
import torch

import grad_scaled
import gradaudit
import parallel
import shard_cases
from gradaudit._cli import main
from gradaudit._errors import RemoteError
from loops import ROOT, assert_inconclusive
from test_distributed import torchrun

LAYOUTS = [
    parallel.ddp,
    parallel.fsdp,
    parallel.tensor_parallel,
    parallel.sequence_parallel,
    parallel.pipeline,
    parallel.megatron,
]
OF_TWO_DIMENSIONS = [parallel.hybrid_fsdp, parallel.fsdp_and_tensor_parallel]

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def train(rank, ranks, port):
    dist.init_process_group("gloo", port and f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad()
        loss = model(x.chunk(ranks)[rank]).square().mean()
        (loss * ranks if "sum" in sys.argv else loss).backward()
        optimizer.step()
    dist.destroy_process_group()

if __name__ == "__main__" and "spawn" in sys.argv:
    torch.multiprocessing.spawn(train, (2, 20000 + os.getpid() % 20000), nprocs=2)
elif __name__ == "__main__":
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None)
"""


def against_one(loop, ranks=2, device="cpu", **settings):
    return gradaudit.audit(loop, ranks=ranks, reference_ranks=1, device=device, **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("loop", "ranks"),
    [(loop, ranks) for loop in LAYOUTS for ranks in (2, 4)] + [(x, 4) for x in OF_TWO_DIMENSIONS],
)
def test_each_layout_passes(loop, ranks, dtype):
    report = against_one(partial(loop, dtype=dtype), ranks)
    report.assert_ok()
    assert report.coverage["ranks"] == ranks
    # Each parameter with its gradient and its momentum.
    assert report.coverage["sites"] == 3 * len(list(parallel.Model().parameters()))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loop", [parallel.ddp, parallel.megatron])
def test_two_processes_that_share_a_gpu_pass(loop, dtype):
    against_one(partial(loop, dtype=dtype), device="cuda").assert_ok()


@pytest.mark.parametrize(
    "loop",
    [
        shard_cases.fused_gate,
        shard_cases.reversed_ranks,
        shard_cases.uneven_by_hand,
        shard_cases.mixed_precision_and_empty_shards,
    ],
)
def test_other_correct_loops_pass(loop):
    against_one(loop).assert_ok()


def test_dropout_is_left_out():
    report = against_one(shard_cases.dropout)
    report.assert_ok()
    assert "dropout is off" in str(report)


@pytest.mark.parametrize(
    ("loop", "cause", "words"),
    [
        (shard_cases.other_weights, "start_state", "start from other weights"),
        (shard_cases.other_samples, "different_inputs", "do not make up the reference's batch"),
        (shard_cases.larger_batch, "different_inputs", "take 8 rows in a step"),
        (shard_cases.whole_batch_everywhere, "different_inputs", "read the same samples"),
        (shard_cases.whole_batch_under_fsdp, "different_inputs", "read the same samples"),
        (shard_cases.batch_norm, "batch_statistics", "SyncBatchNorm"),
        (shard_cases.rate_by_ranks, "wrong_update", "lr"),
        (shard_cases.crossed_parts, "wrong_shard", "holds [:, 6:12] of this tensor"),
        (shard_cases.misplaced_dtensor, "wrong_shard", "where its place is [0:4, :]"),
        (shard_cases.update_by_owners, "ranks_disagree", "differs between rank 1 and rank 0"),
        (shard_cases.untied, "wrong_backward", "only the ranks train 2.weight"),
        (shard_cases.a_little_off, "not_reduced", "rank 1, step 0, bias"),
    ],
)
def test_what_sets_the_sides_apart_is_named(loop, cause, words):
    report = against_one(loop)
    assert [finding.cause for finding in report.findings] == [cause], report
    assert words in str(report)


def test_in_bfloat16_the_factor_shows_that_a_pass_has_vouched_for():
    passed = against_one(partial(shard_cases.scaled_in_bfloat16, factor=1))
    assert "in a gradient's scale would have shown" in str(passed)
    report = against_one(partial(shard_cases.scaled_in_bfloat16, factor=1 + passed.sensitivity))
    assert [(f.cause, f.site) for f in report.findings] == [("grad_scaled", "head.weight")], report


def test_a_tensor_at_the_address_of_a_freed_copy_is_no_copy():
    finding = against_one(shard_cases.reduced_count).findings[0]
    assert finding.cause == "not_reduced"
    assert "nothing reads" not in finding.message


def test_a_sum_over_three_ranks_has_its_factor():
    (finding,) = against_one(grad_scaled.sum_over_ranks, ranks=3).findings
    assert finding.evidence["factor"] == pytest.approx(3, rel=1e-5)


def test_a_parameter_that_no_rank_has_is_no_pass():
    assert_inconclusive(against_one(shard_cases.lost_layer), "no rank has second.bias")


def test_an_error_on_one_rank_ends_all():
    with pytest.raises(RemoteError, match=r"(?s)on rank 1: .*no such shard"):
        against_one(shard_cases.raises)
    assert not multiprocessing.active_children()


def test_a_loop_that_cannot_be_sent_is_refused():
    with pytest.raises(gradaudit.ConfigError, match="Define it at the top of a module"):
        against_one(lambda run: None)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"reference_ranks": 1}, "needs ranks too"),
        ({"ranks": 0}, "at least 1"),
        ({"shards": {"match": "weight"}}, "needs match and dim"),
        ({"ranks": 2, "reference_ranks": 1, "check": "accumulation"}, "only check: parity"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, words):
    with pytest.raises(gradaudit.ConfigError, match=words):
        gradaudit.audit(parallel.ddp, **settings)


def test_ranks_are_started_for_an_audit_of_each_against_itself():
    report = gradaudit.audit("ranks:misplaced_no_sync", ranks=2, device="cpu")
    assert [finding.cause for finding in report.findings] == ["ranks_disagree"]


@pytest.mark.slow
def test_under_torchrun_only_the_reference_is_started():
    loop = ROOT / "examples/bugs/not_reduced.py:reduced_copy"
    done = torchrun("-m", "gradaudit", "run", loop, "--reference-ranks", 1)
    assert done.stdout.count("cause   not_reduced") == 1, done.stderr


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.usefixtures("script")
def test_a_script_is_held_against_one_rank(capsys):
    options = "--device", "cpu", "--ranks", "2", "--reference-ranks", "1"
    assert main(["run", *options, "train.py", "sum"]) == 1
    assert "the gradient is 2 times the reference's" in capsys.readouterr().out


@pytest.mark.usefixtures("script")
def test_traces_of_one_rank_and_of_those_that_a_script_starts(capsys):
    assert main(["record", "-o", "one", "--ranks", "1", "train.py"]) == 0
    assert main(["record", "-o", "two", "train.py", "spawn"]) == 0
    assert gradaudit.load_trace("two").ranks == 2
    assert main(["diff", "one", "two"]) == 0
    assert "joined from 2 ranks" in capsys.readouterr().out


def test_workers_that_are_no_ranks_run_as_they_are(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "import pathlib, torch\n"
        "def prepare(number): pathlib.Path(f'part{number}').write_text('1')\n"
        "torch.multiprocessing.start_processes(prepare, nprocs=2, start_method='fork')\n"
        "size = sum(int(pathlib.Path(f'part{n}').read_text()) for n in (0, 1))\n"
        "model = torch.nn.Linear(size, 1)\n"
        "model(torch.ones(size)).backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["record", "-o", "trace", "train.py"]) == 0
    assert gradaudit.load_trace("trace").ranks == 1

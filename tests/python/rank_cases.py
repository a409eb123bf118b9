"""The audits of test_distributed, which one torchrun makes all of: rank_cases.py FOLDER."""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import gradaudit
from gradaudit._runners.ranks.launch import process_group
from ranks import ROWS, Network, batch, ddp, fsdp, misplaced_no_sync

AOT = {"backend": "compile", "compile": {"backend": "aot_eager"}}
SUMS = {"check": "accumulation", "backend": "eager", "steps": {"to": 3}}


def loop(wrap=DistributedDataParallel, work=None, whole_step=True):
    def train(run):
        inner = Network().to(run.device)
        model = wrap(inner)
        optimizer = torch.optim.SGD(inner.parameters(), lr=0.1)
        run.watch(inner, optimizer)

        def step(x, y):
            optimizer.zero_grad()
            work(run, model, x, y) if work else cross_entropy(model(x), y).backward()
            optimizer.step()

        step, model = (run.capture(step), model) if whole_step else (step, run.capture(model))
        for model.index in range(5):
            with run.step():
                step(*batch(run))

    return train


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def compressing(model):
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return wrapper


def drifting(model):
    wrapper = DistributedDataParallel(model)
    state = post_localSGD_hook.PostLocalSGDState(
        None, dist.new_subgroups(1)[0], start_localSGD_iter=1
    )
    wrapper.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    return wrapper


def in_bf16(run, model, x, y, gain=1):
    if not run.is_reference and model.index == 0:
        model.down.register_full_backward_hook(lambda _, grads, __: (grads[0] * gain,))
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x).float()
    cross_entropy(logits if run.is_reference else logits.log_softmax(1), y).backward()


def converted(run, model, x, y):
    if model.index == 0:
        model.to(x.device)
    in_halves(run, model, x, y)


def frozen_on_rank_1(run, model, x, y):
    scale = 2.0 if dist.get_rank() == 1 and model.index >= 3 else 1.0
    (cross_entropy(model(x), y) * scale).backward()


def wrong_on_rank_1(run, model, x, y):
    wrong = dist.get_rank() == 1 and model.index >= 2 and not run.is_reference
    (cross_entropy(model(x), y) * (1.01 if wrong else 1)).backward()


def reduces_by_hand(run, model, x, y, forgets=False):
    cross_entropy(model(x), y).backward()
    for name, parameter in model.named_parameters():
        if run.is_reference or not forgets or name != "down.bias":
            dist.all_reduce(parameter.grad)


def ragged(run, model, x, y, local_mean):
    """Rank 0 has 6 rows and rank 1 has 12."""
    rows = ROWS // 2 * (1 + dist.get_rank())
    for part in torch.arange(rows).chunk(1 if run.is_reference else 2):
        total = rows if local_mean and not run.is_reference else 0.75 * ROWS
        (cross_entropy(model(x[part]), y[part], reduction="sum") / total).backward()


def in_halves(run, model, x, y, between=lambda model: None, quiet=False):
    for index, part in enumerate(torch.arange(ROWS).chunk(2)):
        if quiet:
            model.set_requires_gradient_sync(index == 1)
        (cross_entropy(model(x[part]), y[part]) / 2).backward()
        if index == 0:
            between(model)


def on_rank_0s_data(run, model, x, y):
    dist.broadcast(x, 0)
    dist.broadcast(y, 0)
    cross_entropy(model(x), y).backward()


def raises_on_rank_1(run):
    loop()(run)
    if dist.get_rank() == 1:
        raise KeyError("no such shard")


def clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def against_whole(work, wrap=DistributedDataParallel):
    return loop(wrap, work), {"reference": loop(wrap), **SUMS}


def ragged_case(local_mean):
    return loop(work=partial(ragged, local_mean=local_mean)), {
        "reference": loop(work=partial(ragged, local_mean=False)),
        **SUMS,
    }


def cases():
    whole = partial(ddp, parts=1, syncs=lambda _: True)
    whole_shards = partial(fsdp, parts=1, divisor=1)
    return {
        "ddp": (ddp, {}),
        "ddp compiled": (loop(whole_step=False), AOT),
        "ddp frozen": (loop(work=frozen_on_rank_1), {}),
        "no_sync": (misplaced_no_sync, {}),
        "no_sync against whole": (misplaced_no_sync, {"reference": whole, **SUMS}),
        "ddp against whole": (ddp, {"reference": whole, **SUMS}),
        "ddp reducing each": against_whole(in_halves),
        "ddp clipping each": against_whole(partial(in_halves, between=clip)),
        "global mean": ragged_case(local_mean=False),
        "mean of ranks' means": ragged_case(local_mean=True),
        "compressing hook": (loop(compressing, in_halves), SUMS),
        "local SGD": (loop(drifting, in_halves), SUMS),
        "fsdp converted": against_whole(converted, sharded),
        "by hand": (loop(lambda m: m, reduces_by_hand), {}),
        "by hand, forgetful": (loop(lambda m: m, partial(reduces_by_hand, forgets=True)), {}),
        "independent": (loop(lambda m: m), {}),
        "fsdp": (fsdp, {}),
        "fsdp compiled": (loop(sharded, whole_step=False), AOT),
        "fsdp wrong": (loop(sharded, wrong_on_rank_1), {"backend": "eager"}),
        "fsdp in bf16": (loop(sharded, in_bf16), {"backend": "eager"}),
        "fsdp 2% off": (loop(sharded, partial(in_bf16, gain=1.02)), {"backend": "eager"}),
        "fsdp frozen": (loop(sharded, frozen_on_rank_1), {}),
        "fsdp against whole": (fsdp, {"reference": whole_shards, **SUMS}),
        "fsdp undivided": (partial(fsdp, divisor=1), {"reference": whole_shards, **SUMS}),
        "fsdp quiet": against_whole(partial(in_halves, quiet=True), sharded),
        "fsdp zeroing": against_whole(partial(in_halves, between=lambda m: m.zero_grad()), sharded),
        "tensor parallel": (loop(tensor_parallel, on_rank_0s_data), {"backend": "eager"}),
        "tensor parallel, unlike data": (loop(tensor_parallel), {"backend": "eager"}),
        "raises": (raises_on_rank_1, {}),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {}
    with process_group():
        for name, (train, settings) in cases().items():
            try:
                report = gradaudit.audit(train, device="cpu", **settings)
                results[name] = {**report.to_dict(), "text": str(report)}
            except Exception as error:
                results[name] = {"verdict": repr(error), "text": traceback.format_exc()}
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))

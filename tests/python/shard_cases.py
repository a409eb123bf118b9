"""Loops that are held against one process. Ranks import them from here."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import parallel
from gallery import batches, own_part, summed, update, watched_sgd


def fit(run, model, optimizer=None, data=own_part, forward=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    run.watch(model, optimizer)
    for x, y in batches(run, 3):
        with run.step():
            logits = (forward or model)(data(run, x))
            update(optimizer, cross_entropy(logits.float(), data(run, y)))


def with_middle(run, middle=nn.Tanh, **options):
    model = nn.Sequential(nn.Linear(8, 16), middle(), nn.Linear(16, 4))
    fit(run, DistributedDataParallel(model), **options)


def dropout(run):
    with_middle(run, lambda: nn.Dropout(0.2))


def batch_norm(run):
    with_middle(run, lambda: nn.BatchNorm1d(16))


def other_samples(run):
    with_middle(
        run, data=lambda run, x: own_part(run, x if run.world_size == 1 else x[[0, 0, 1, 2, 3, 4]])
    )


def larger_batch(run):
    with_middle(run, data=lambda run, x: x[2 * run.rank :][:4])


def whole_batch_everywhere(run):
    with_middle(run, data=lambda _, x: x)


def whole_batch_under_fsdp(run):
    model = parallel.Model()
    parallel.shard_fully(model, parallel.mesh_of(run))
    parallel.train(run, model)


def other_weights(run):
    up, down = nn.Linear(8, 16 // run.world_size), nn.Linear(16 // run.world_size, 4, bias=False)
    model = nn.Sequential(up, nn.Tanh(), down)
    fit(run, model, data=lambda _, x: x, forward=lambda x: summed(model(x)))


def rate_by_ranks(run):
    model = DistributedDataParallel(nn.Linear(8, 4))
    fit(run, model, torch.optim.SGD(model.parameters(), lr=0.1 * run.world_size))


def fused_gate(run, parts=lambda run: (run.rank, run.rank)):
    """Blocks in a weight, a bias of zeros, and Adam's state."""
    model = nn.ModuleDict({"up": nn.Linear(8, 24), "down": nn.Linear(12, 4, bias=False)})
    nn.init.zeros_(model.up.bias)
    of_up, of_down = parts(run)

    def own(whole, dim, blocks, part):
        pieces = [block.chunk(run.world_size, dim)[part] for block in whole.chunk(blocks, dim)]
        return nn.Parameter(torch.cat(pieces, dim).detach())

    model.up.weight, model.up.bias = (own(p, 0, 2, of_up) for p in model.up.parameters())
    model.down.weight = own(model.down.weight, 1, 1, of_down)

    def forward(x):
        gate, value = model.up(x).chunk(2, -1)
        return summed(model.down(gate.sigmoid() * value))

    fit(run, model, torch.optim.AdamW(model.parameters()), lambda _, x: x, forward)


def reversed_ranks(run):
    fused_gate(run, lambda run: (run.world_size - 1 - run.rank,) * 2)


def crossed_parts(run):
    fused_gate(run, lambda run: (run.rank, run.world_size - 1 - run.rank))


def uneven_by_hand(run):
    model = nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 4, bias=False))
    for layer, dim in ((model[0], 0), (model[2], 1)):
        for name, whole in list(layer.named_parameters()):
            part = whole.detach().tensor_split(run.world_size, dim)[run.rank]
            setattr(layer, name, nn.Parameter(part.clone()))
    fit(run, model, data=lambda _, x: x, forward=lambda x: summed(model(x)))


def mixed_precision_and_empty_shards(run):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1), nn.Linear(1, 4))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=parallel.mesh_of(run), mp_policy=policy)
    fit(run, model, torch.optim.AdamW(model.parameters()))


def misplaced_dtensor(run):
    mesh = init_device_mesh("cpu", (run.world_size,))
    part = torch.randn(8, 4).chunk(run.world_size)[run.world_size - 1 - run.rank]
    model = nn.ParameterDict({"weight": DTensor.from_local(part, mesh, [Shard(0)])})
    optimizer = watched_sgd(run, model)
    with run.step():
        update(optimizer, model.weight.square().sum())


def a_little_off(run):
    """On the last rank alone."""
    model = DistributedDataParallel(nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def spoil(*_):
        model.module.bias.grad[0] *= 1.01

    if run.rank > 0:
        optimizer.register_step_pre_hook(spoil)
    fit(run, model, optimizer)


def scaled_in_bfloat16(run, factor):
    model, mesh = parallel.Model().bfloat16(), parallel.mesh_of(run)
    parallel.shard_fully(model, mesh)

    def backward(tokens, labels):
        parallel.loss_of(model(tokens), labels).backward()
        model.head.weight.grad *= factor if run.world_size > 1 else 1

    parallel.train(run, model, mesh, backward)


def update_by_owners(run):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(list(model.parameters())[run.rank :: run.world_size], lr=0.1)
    fit(run, DistributedDataParallel(model), optimizer)


def reduced_count(run):
    """It reduces no gradient, and nothing reads the counts that it does reduce."""
    model = nn.Linear(8, 4)
    optimizer = watched_sgd(run, model)
    for x, y in batches(run, 2):
        with run.step():
            optimizer.zero_grad()
            cross_entropy(model(own_part(run, x)), own_part(run, y)).backward()
            copies = [x.clone() for _ in range(64)]
            del copies  # The next tensor gets the address of one.
            dist.all_reduce(torch.ones(1))
            optimizer.step()


def untied(run):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))
    tied = model[0].weight
    model[2].weight = tied if run.world_size == 1 else nn.Parameter(tied.detach().clone())
    fit(run, DistributedDataParallel(model))


def lost_layer(run):
    model = nn.ModuleDict({"first": nn.Linear(8, 4), "second": nn.Linear(4, 4)})
    if run.world_size > 1:
        del model["second"]
    fit(run, model, data=lambda _, x: x, forward=nn.Sequential(*model.values()))


def raises(run):
    if run.rank == 1:
        raise KeyError("no such shard")
    dist.barrier()

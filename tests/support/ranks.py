"""Tensor parallelism and FSDP2, as each rank checks them.

Run as `python -m support.ranks DEVICE COUNT FOLDER`.
"""

import copy
import datetime
import functools
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DTensor imports it on first use; here all ranks share that time
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import octile
from support.calls import assert_same_results
from support.tensors import assert_same_bits, relative_error

FORMATS = ("block", "per_row", "per_tensor", "mxfp8", "mxfp4")
# Shards on blocks' edges have the whole's casts. Only sums differ, whose terms the GPU truncates.
SUM_ERROR = 1e-3
FP8_ERROR = 0.045
BFLOAT16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def model_of(mesh, kind, sizes=(256, 512, 128), dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).to(mesh.device_type, dtype)
    for layer in model:  # so that no block's scale passes for its neighbour's
        rows, columns = (
            torch.arange(n, device=mesh.device_type) // 128 for n in layer.weight.shape
        )
        layer.weight.data *= 1 + 0.3 * rows[:, None] + 0.2 * columns
    settings = {"trainable": True} if kind == "trainable" else {"format": kind}
    return octile.nn.convert(model, **settings)


def random(mesh, *shape, dtype=torch.float32):
    torch.manual_seed(shape[-1])
    return torch.randn(shape).to(mesh.device_type, dtype)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def step(model, x, run=None):
    """The result, and the gradients of the input and of each parameter that learns."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = (run or model)(x)
    torch.manual_seed(1)
    y.backward(torch.randn(y.shape).to(y.device, y.dtype))
    learned = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return [whole(tensor) for tensor in (y, x.grad, *learned)]


def assert_near(actual, expected, limit=SUM_ERROR):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < limit for error in errors), errors


def parallelized(model, mesh, plan):
    frozen = isinstance(
        next(m for m in model.modules() if isinstance(m, nn.Linear)), octile.nn.Linear
    )
    source = None if frozen and mesh.device_type == "cpu" else 0  # gloo cannot scatter FP8
    return parallelize_module(copy.deepcopy(model), mesh, plan, src_data_rank=source)


def by_columns_then_rows(model, mesh):
    return parallelized(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def assert_the_gathered_state_loads(sharded, model, x):
    emptied = copy.deepcopy(model)
    for parameter in emptied.parameters():
        parameter.data = torch.zeros_like(parameter)
    emptied.load_state_dict({name: _as_one(t) for name, t in sharded.state_dict().items()})
    assert_near([whole(emptied(x))], [whole(model(x))])


def _as_one(tensor):
    """Through bytes, since gloo cannot gather FP8."""
    if tensor.element_size() > 1:
        return tensor.full_tensor()
    local, layout = tensor.to_local().view(torch.uint8), (tensor.device_mesh, tensor.placements)
    as_bytes = DTensor.from_local(local, *layout, shape=tensor.shape, stride=tensor.stride())
    return as_bytes.full_tensor().view(tensor.dtype)


def tensor_parallel(mesh, kind):
    model, x = model_of(mesh, kind), random(mesh, 2, 10, 256)
    sharded = by_columns_then_rows(model, mesh)
    assert len(sharded[0].weight.to_local()) == 512 // mesh.size()
    # The second layer casts sums that may differ, which moves a few values by an FP8 step.
    assert_near(step(sharded, x), step(model, x), 5 * SUM_ERROR)
    assert_the_gathered_state_loads(sharded, model, x)


def sequence_parallel(mesh, kind):
    model, x = model_of(mesh, kind), random(mesh, 2, 10, 256)
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "1": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    y = parallelized(model, mesh, plan)(x.chunk(mesh.size(), 1)[mesh.get_local_rank()])
    assert y.placements == (Shard(1),)
    assert_near([whole(y)], [whole(model(x))], 5 * SUM_ERROR)


def compiled_tensor_parallel(mesh, kind):
    sharded, x = by_columns_then_rows(model_of(mesh, kind), mesh), random(mesh, 20, 256)
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    assert_same_results(step(sharded, x, compiled), step(sharded, x))


def a_shard_starts_inside_a_block(mesh, kind):
    layer, x = model_of(mesh, kind, (256, 401))[0], random(mesh, 20, 256)
    sharded = parallelized(layer, mesh, ColwiseParallel(use_local_output=False))
    actual, expected = (
        step(each, x, lambda x, f=each: _gathered(f(x))) for each in (sharded, layer)
    )
    assert_near(actual[:1], expected[:1], FP8_ERROR if kind == "trainable" else SUM_ERROR)
    assert_near(actual, expected, 2**0.5 * FP8_ERROR)  # each side has casts of its own


def _gathered(y):
    return y.full_tensor() if isinstance(y, DTensor) else y


def a_replicated_weight_sums_the_ranks_gradients(mesh):
    layer, x = model_of(mesh, "trainable")[0], random(mesh, 256, 256)
    copies = torch.distributed.tensor.distribute_module(copy.deepcopy(layer), mesh)

    def run(x):
        return copies(DTensor.from_local(x, mesh).redistribute(mesh, [Shard(0)])).full_tensor()

    assert_near(step(copies, x, run), step(layer, x))


def refusals(mesh):
    x = random(mesh, 20, 384)
    everywhere = distribute_tensor(x, mesh, [Replicate()])
    with pytest.raises(octile.ArgumentTypeError, match=r"x is a DTensor.*to_local"):
        octile.quantize(everywhere)
    with pytest.raises(octile.ArgumentTypeError, match="x is a plain tensor"):
        octile.linear(x, everywhere)
    layer = model_of(mesh, "block", (384, 128))[0]
    with pytest.raises(octile.ArgumentTypeError, match="weight is a plain tensor"):
        layer(everywhere)
    sharded = parallelized(layer, mesh, RowwiseParallel(input_layouts=Replicate()))
    with pytest.raises(RuntimeError, match="load the checkpoint before sharding"):
        sharded.load_state_dict({"weight": torch.ones(128, 384)}, strict=False)
    if mesh.size() == 2:
        with pytest.raises(octile.ArgumentError, match="shards of 192, which cuts"):
            sharded(x)


def a_collectives_result_is_waited_for(mesh):
    layer, x = model_of(mesh, "block")[0], random(mesh, 20, 256)
    for call in (layer, octile.quantize):
        pending = collectives.all_reduce(x, "sum", mesh)
        assert isinstance(pending, collectives.AsyncCollectiveTensor)
        assert_same_results(call(pending), call(x * mesh.size()))


def fully_sharded(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=BFLOAT16)
    return model


def fsdp_takes_bytes(mesh):
    """It does in PyTorch 2.13, but not in 2.11."""
    holder = nn.Module()
    holder.data = nn.Parameter(torch.zeros(2, dtype=torch.uint8), requires_grad=False)
    try:
        fully_shard(holder, mesh=mesh)
    except RuntimeError:
        return False
    return True


def fsdp(mesh, kind):
    sizes = 256, 384, 33  # the shards of most scales, and of the last weight, are uneven
    model, x = model_of(mesh, kind, sizes), random(mesh, 20, 256, dtype=torch.bfloat16)
    if kind == "mxfp4" and not fsdp_takes_bytes(mesh):
        with pytest.raises(RuntimeError, match="floating point"):
            fully_sharded(model, mesh)
        return
    sharded = fully_sharded(copy.deepcopy(model), mesh)
    assert len(sharded[0].weight.to_local()) == 384 // mesh.size()
    expected = step(model.bfloat16(), x)
    for _ in range(2):  # FSDP2 makes the gathered parameters once, and then fills them again
        actual = step(sharded, x)
        assert_same_results([tensor.bfloat16() for tensor in actual], expected)
    if kind == "mxfp4":  # FSDP2 shards the packed tensors, which are no checkpoint
        with pytest.raises(RuntimeError, match="load the checkpoint that it came from"):
            assert_the_gathered_state_loads(sharded, model, x)
    else:
        assert_the_gathered_state_loads(sharded, model, x)


def fsdp_from_the_meta_device(mesh, assign):
    model, x = model_of(mesh, "block", (256, 384)), random(mesh, 20, 256, dtype=torch.bfloat16)
    state = fully_sharded(copy.deepcopy(model), mesh).state_dict()
    assert all(type(tensor.to_local()) is torch.Tensor for tensor in state.values())
    empty = fully_sharded(copy.deepcopy(model).to("meta"), mesh)
    if not assign:
        empty.to_empty(device=mesh.device_type)
    empty.load_state_dict(state, assign=assign)
    assert_same_bits(empty(x), model.bfloat16()(x))


def fsdp_over_tensor_parallel(mesh, kind):
    grid = init_device_mesh(mesh.device_type, (1, mesh.size()), mesh_dim_names=("dp", "tp"))
    model, x = model_of(mesh, kind), random(mesh, 20, 256, dtype=torch.bfloat16)
    expected = step(by_columns_then_rows(copy.deepcopy(model).bfloat16(), grid["tp"]), x)
    actual = step(fully_sharded(by_columns_then_rows(model, grid["tp"]), grid["dp"]), x)
    assert_same_results([tensor.bfloat16() for tensor in actual], expected)


def _for_each(check, values):
    return {f"{check.__name__}-{value}": functools.partial(_call, check, value) for value in values}


def _call(check, value, mesh):
    check(mesh, value)


_BOTH = ("trainable", "block")
CHECKS = {
    **_for_each(tensor_parallel, ("trainable", *FORMATS)),
    **_for_each(sequence_parallel, _BOTH),
    **_for_each(compiled_tensor_parallel, _BOTH),
    **_for_each(a_shard_starts_inside_a_block, ("trainable", "block", "mxfp4")),
    **_for_each(fsdp, ("trainable", *FORMATS)),
    **_for_each(fsdp_from_the_meta_device, (False, True)),
    **_for_each(fsdp_over_tensor_parallel, _BOTH),
    **{
        check.__name__: check
        for check in (
            a_replicated_weight_sums_the_ranks_gradients,
            a_collectives_result_is_waited_for,
            refusals,
        )
    },
}


def run_rank(device, rank, count, folder):
    """Writes each check's traceback, or None, as it goes."""
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(str(folder / "store"), count),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=60),
    )
    mesh, faults = init_device_mesh(device, (count,)), {}
    for name, check in CHECKS.items():
        try:
            check(mesh)
            faults[name] = None
        except (Exception, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()


def main(device, count, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if count == 1:
        return run_rank(device, 0, 1, folder)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(device, i, count, folder)) for i in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))

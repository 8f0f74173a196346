"""Tensor parallelism and FSDP2, as each rank checks them.

Run as `python -m support.ranks DEVICE COUNT FOLDER`.
"""

import copy
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DTensor imports it on first use; here all ranks share that time
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import octile
from octile.nn.weight import sharding
from support.calls import assert_same_results
from support.processes import fork_ranks, join_group, run_checks
from support.tensors import assert_same_bits, relative_error

FORMATS = ("block", "per_row", "per_tensor", "mxfp8", "mxfp4", "int4", "nvfp4")
# Shards on blocks' edges have the whole's casts. Only sums differ, whose terms the GPU truncates.
SUM_ERROR = 1e-3
FP8_ERROR = 0.045
BFLOAT16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def model_of(mesh, kind, sizes=(256, 512, 128), dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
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
    return parallelize_module(copy.deepcopy(model), mesh, plan)


def by_columns_then_rows(model, mesh):
    return parallelized(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def gathered_state(sharded):
    return {name: _as_one(tensor) for name, tensor in sharded.state_dict().items()}


def assert_the_gathered_state_loads(sharded, model, x):
    """It is the unsharded model's own."""
    state, emptied = gathered_state(sharded), copy.deepcopy(model).to("meta")
    assert list(state) == list(model.state_dict())
    assert_same_results(state, dict(model.state_dict()))
    emptied.to_empty(device=x.device).load_state_dict(state)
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
    sharded = parallelized(layer, mesh, ColwiseParallel())
    with pytest.raises(RuntimeError, match="load the checkpoint before sharding"):
        sharded.load_state_dict({"weight": torch.ones(128, 384)}, strict=False)
    with pytest.raises(octile.UnsupportedError, match="sharded, so no values can be written"):
        sharded.weight.mul_(2)
    if mesh.size() == 2:
        with pytest.raises(octile.ArgumentError, match="shards of 192, which cuts"):
            parallelized(layer, mesh, RowwiseParallel())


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


def fsdp(mesh, kind):
    sizes = 256, 384, 33  # the shards of most scales, and of the last weight, are uneven
    model, x = model_of(mesh, kind, sizes), random(mesh, 20, 256, dtype=torch.bfloat16)
    sharded = fully_sharded(copy.deepcopy(model), mesh)
    assert len(sharded[0].weight.to_local()) == 384 // mesh.size()
    expected = step(copy.deepcopy(model).bfloat16(), x)
    for _ in range(2):  # FSDP2 makes the gathered parameters once, and then fills them again
        actual = [tensor.bfloat16() for tensor in step(sharded, x)]
        if kind == "mxfp8" and x.is_cuda:  # gathered unpacked, it runs on other kernels
            assert_near(actual, expected, 10 * SUM_ERROR)
        else:
            assert_same_results(actual, expected)
    assert_the_gathered_state_loads(sharded, model, x)
    assert_same_bits(whole(sharded[1].weight).bfloat16(), model[1].weight.detach().bfloat16() * 1)


def fsdp_of_experts(mesh, kind):
    torch.manual_seed(0)
    weights = (torch.randn(5, *size, device=mesh.device_type) for size in ((256, 128), (128, 128)))
    layer = octile.nn.Experts.from_weights(*weights, format=kind)
    x, (shares, ids) = random(mesh, 20, 128), random(mesh, 20, 5).softmax(-1).topk(2)
    sharded = fully_shard(copy.deepcopy(layer), mesh=mesh, reshard_after_forward=True)
    assert sharded.down_proj.to_local().nbytes < 3.2 * 128 * 128 * 2 / mesh.size()
    actual, expected = (
        step(each, x, lambda x, f=each: f(x, ids, shares)) for each in (sharded, layer)
    )
    assert_near(actual, expected)
    assert_same_results(gathered_state(sharded), dict(layer.state_dict()))


def a_distributed_checkpoint_loads(mesh, case):
    """From any sharding into any other, in place, and as a full state."""
    kind, style = case.split("-")
    shard = {"fsdp": fully_sharded, "tp": by_columns_then_rows}[style]
    model, x = model_of(mesh, kind).bfloat16(), random(mesh, 20, 256, dtype=torch.bfloat16)
    expected, folder = shard(copy.deepcopy(model), mesh)(x), Path(sys.argv[3]) / case
    dcp.save(fully_sharded(copy.deepcopy(model), mesh).state_dict(), checkpoint_id=folder)
    other = shard(model_of(mesh, kind, seed=1).bfloat16(), mesh)
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same_bits(whole(other(x)), whole(expected))
    if kind == "block":
        plain = shard(nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 128)).to(x.device), mesh)
        with pytest.raises(dcp.CheckpointException, match="holds a quantized weight"):
            dcp.load(plain.state_dict(), checkpoint_id=folder)
    other = shard(model_of(mesh, kind, seed=1).bfloat16(), mesh)
    saved = shard(copy.deepcopy(model), mesh).state_dict()
    for name, tensor in other.state_dict().items():
        tensor.copy_(saved[name])
    assert_same_bits(whole(other(x)), whole(expected))
    other = shard(model_of(mesh, kind, seed=1).bfloat16(), mesh)
    if kind in ("mxfp4", "int4") or x.is_cuda:
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(other, model.state_dict(), options=options)
    else:  # that would scatter FP8, which gloo can't
        state = {name: t for name, t in model.state_dict().items() if "bias" not in name}
        other.load_state_dict(dict(saved) | state)
    assert_same_bits(whole(other(x)), whole(expected))
    assert_same_results(gathered_state(other), dict(model.state_dict()))


def a_weight_is_cut_and_gathered(mesh, kind):
    """As transformers shards joined projections: each rank has rows of both."""
    weight = model_of(mesh, kind, (256, 192))[0].weight
    for placement in (_StridedShard(0, split_factor=2), Shard(-1), Replicate()):
        shard = sharding.distribute(weight, mesh, [placement])
        plain = distribute_tensor(weight.dequantize(), mesh, [placement], src_data_rank=None)
        assert shard.to_local().quantized() and torch.equal(shard.to_local(), plain.to_local())
        assert_same_results([*sharding.gather(shard).quantized()], [*weight.quantized()])


def a_merged_layer_is_sharded_and_loaded(mesh):
    model, x = model_of(mesh, "block"), random(mesh, 20, 256, dtype=torch.bfloat16)
    other = copy.deepcopy(model)
    model[0].weight.mul_(2)
    other[0].weight.mul_(3)
    for shard in (fully_sharded, by_columns_then_rows):
        saved, loaded = (shard(copy.deepcopy(each), mesh) for each in (model, other))
        loaded.load_state_dict(saved.state_dict())
        assert_near([whole(loaded(x))], [whole(model(x))], 10 * SUM_ERROR)


def data_parallel_keeps_the_weights_quantized(mesh):
    model = nn.Sequential(nn.LayerNorm(256), *model_of(mesh, "mxfp4")).to(mesh.device_type)
    x, before = random(mesh, 20, 256), copy.deepcopy(model)
    assert_near(step(nn.parallel.DistributedDataParallel(model), x), step(before, x))
    dist.broadcast(model[1].weight, 0)
    assert_same_results(model.state_dict(), before.state_dict())


def fsdp_from_the_meta_device(mesh, assign):
    model, x = model_of(mesh, "block", (256, 384)), random(mesh, 20, 256, dtype=torch.bfloat16)
    state = fully_sharded(copy.deepcopy(model), mesh).state_dict()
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
_RESHARDED = ("block-fsdp", "mxfp4-fsdp", "mxfp8-tp", "mxfp4-tp", "int4-fsdp", "nvfp4-tp")
CHECKS = {
    **_for_each(tensor_parallel, ("trainable", *FORMATS)),
    **_for_each(sequence_parallel, _BOTH),
    **_for_each(compiled_tensor_parallel, _BOTH),
    **_for_each(a_shard_starts_inside_a_block, ("trainable", "block", "mxfp4", "int4")),
    **_for_each(fsdp, ("trainable", *FORMATS)),
    **_for_each(fsdp_of_experts, ("block", "per_tensor", "mxfp4", "int4", "nvfp4")),
    **_for_each(a_weight_is_cut_and_gathered, FORMATS),
    **_for_each(a_distributed_checkpoint_loads, _RESHARDED),
    **_for_each(fsdp_from_the_meta_device, (False, True)),
    **_for_each(fsdp_over_tensor_parallel, _BOTH),
    **{
        check.__name__: check
        for check in (
            a_replicated_weight_sums_the_ranks_gradients,
            a_collectives_result_is_waited_for,
            data_parallel_keeps_the_weights_quantized,
            a_merged_layer_is_sharded_and_loaded,
            refusals,
        )
    },
}


def run_rank(rank, device, count, folder):
    if device == "cuda":
        torch.cuda.set_device(rank)
    join_group("nccl" if device == "cuda" else "gloo", rank, count, folder)
    mesh = init_device_mesh(device, (count,))
    run_checks(CHECKS, lambda _: mesh, folder)


def main(device, count, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if count == 1:
        return run_rank(0, device, 1, folder)
    fork_ranks(run_rank, count, device, count, folder)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))

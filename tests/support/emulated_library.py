"""Sends CPU tensors down the CUDA path, to a library that plans for real but launches nothing.

Its functions know only their struct: they follow the addresses and strides, as a kernel would.
"""

import ctypes

import torch

from octile import Activation, Offsets, Options, dispatch, reference
from octile._native import abi, cache, launch
from octile._native.abi import Layout
from octile.formats import read
from octile.ops import pack
from octile.ops.cast.activation_reference import activate, activation_slopes
from octile.ops.cast.spec import Op, maxima_by_block
from octile.ops.gemm.call import Call, GemmSpec
from octile.ops.gemm.reference import compute
from octile.ops.gemm.uncast import is_uncast
from octile.ops.route import reference as routing
from octile.ops.route.reference import RouteSpec
from octile.ops.router import reference as router
from octile.scaled import ceil_div, round_up, scale_shape
from octile_gen.catalog.codes import SCORINGS
from support.abi_tensors import DTYPES, operand_at, tensor_at
from support.tensors import bits

SCALINGS = {code: name for name, code in abi.SCALING_CODES.items()}
KINDS = {code: name for name, code in abi.ACTIVATION_CODES.items()}
SWITCHES = {code: value for value, code in abi.SWITCH_CODES.items()}
STREAM = 0x5EED


def emulate(monkeypatch):
    """Returns the list to which each launch's struct is added."""
    launches, planned = [], {}

    def stand_in(struct, run):
        def function(packed, *more):
            launches.append(struct.from_buffer_copy(packed))
            run(launches[-1], *more)
            return 0

        return function

    for name, struct, run in (
        ("gemm", abi.GemmArgs, _multiply),
        ("linear", abi.GemmArgs, _linear),
        ("activated_linear", abi.GemmArgs, _activated_linear),
        ("gather_quantize", abi.GatherArgs, _gather),
        ("activation_gradient", abi.ActivationGradientArgs, _derive),
        ("gate_up", abi.GateUpArgs, _gate_up),
        ("add_group_bias", abi.GroupBiasArgs, _add_bias),
        ("dequantize_packed", abi.DequantizePackedArgs, _widen),
        ("transpose", abi.TransposeArgs, _transpose),
        ("cast", abi.CastArgs, _cast),
        ("rms_norm_quantize", abi.RmsNormArgs, _norm),
        ("moe", abi.MoeArgs, _layer),
        ("select_with_shared_experts", abi.SelectExpertsArgs, _select),
        ("route", abi.RouteArgs, _route),
        ("combine", abi.CombineArgs, _combine),
    ):
        monkeypatch.setattr(abi.library(), f"octile_{name}", stand_in(struct, run))
    monkeypatch.setattr(pack, "convert_on_gpu", lambda weight, out: weight.convert_into(out))
    for module in (cache, dispatch, launch):
        monkeypatch.setattr(module, "planned_calls", planned)
    torch.overrides.get_testing_overrides()  # Dynamo keeps this table, which needs the real is_cuda
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(launch, "current_stream", lambda device: STREAM)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(launch, "current_device", lambda: -1)
    return launches


def _options(args):
    return Options(cast_input=SWITCHES[args.options.cast_input])


def _multiply(args):
    layout, batch = Layout(args.layout), (args.batch,)
    a_batch = batch if layout in (Layout.DENSE, Layout.MASKED) else ()
    assert layout == Layout.DENSE or args.a.block_rows == 1
    assert layout != Layout.K_GROUPED or args.b.block_rows == 1
    a = operand_at(args.a, a_batch, args.m, args.k, args.a_format)
    b = operand_at(
        args.b, () if layout == Layout.K_GROUPED else batch, args.n, args.k, args.b_format
    )
    shape = (*(() if layout in (Layout.OFFSETS, Layout.INDICES) else batch), args.m, args.n)
    strides = (args.out.batch_stride, args.out.row_stride, 1)[-len(shape) :]
    out = tensor_at(args.out.data, DTYPES[args.out.dtype], shape, strides)
    bias = args.bias and tensor_at(args.bias, DTYPES[args.bias_dtype], (args.n,), (1,))
    count = args.m if layout == Layout.INDICES else args.batch
    groups = None if layout == Layout.DENSE else tensor_at(args.groups, torch.int32, (count,), (1,))
    call = Call(layout, a, b, bias, groups, args.alignment, None, out, None, args.out.accumulate)
    compute(call, GemmSpec(read("a", a), read("b", b), shape, out.dtype))


def _linear(args):
    x = _rows_at(args.a.data, args.a.dtype, args.m, args.k, args.a.row_stride)
    b = read("b", operand_at(args.b, (), args.n, args.k, args.b_format))
    if b.is_packed and is_uncast(x.dtype, [b], _options(args)):
        assert x.element_size() == 2 and x.data_ptr() % 16 == args.a.row_stride % 8 == 0
        y = x.double() @ b.values(torch.float64).T
        if args.bias:
            y += tensor_at(args.bias, DTYPES[args.bias_dtype], (args.n,), (1,))
        _rows_at(args.out.data, args.out.dtype, args.m, args.n, args.out.row_stride).copy_(y)
        return
    data, scale = reference.quantize(x)
    args.a = abi.Operand(data.data_ptr(), scale.data_ptr(), args.k, 0, *scale.stride(), 0)
    args.a.dtype, args.a.block_rows = abi.dtype_code(data.dtype), 1
    _multiply(args)


def _activated_linear(args, pointer):
    activation, out = _activation(pointer._obj), abi.Output.from_buffer_copy(args.out)
    product = torch.empty(args.m, args.n, dtype=torch.float32)
    args.out = abi.Output(product.data_ptr(), args.n, 0, abi.dtype_code(product.dtype))
    _linear(args)
    values = activate(activation, *product.chunk(activation.parts, 1))
    _rows_at(out.data, out.dtype, *values.shape, out.row_stride).copy_(values)


def _write_cast(data, scale, values):
    if data:
        lines, length = values.shape
        data = tensor_at(data, torch.float8_e4m3fn, values.shape, (length, 1))
        layout = (lines, ceil_div(length, 128)), (1, round_up(lines, 4))
        reference.quantize(values, out=(data, tensor_at(scale, torch.float32, *layout)))


def _write_casts(out, matrix, plain=None):
    _write_cast(out.data, out.scale, matrix if plain is None else plain)
    _write_cast(out.transposed_data, out.transposed_scale, matrix.T)


def _write_sums(address, matrix):
    if address:
        sums = matrix.float().unflatten(0, (-1, 128)).sum(1)
        _rows_at(address, 2, *sums.shape).copy_(sums)


def _row_weights(args, choices, count):
    weights = _rows_at(args.weights, args.weights_dtype, count, 1).float()[choices]
    return weights.masked_fill(choices[:, None] < 0, 0)


def _gather(args):
    x = _rows_at(args.x, args.x_dtype, args.tokens, args.cols, args.x_row_stride)
    choices = tensor_at(args.row_choices, torch.int64, (args.rows,), (1,))
    rows = x[choices // args.top_k].masked_fill(choices[:, None] < 0, 0)
    _write_casts(args.out, rows, x.repeat_interleave(args.top_k, 0) if args.by_choice else None)
    factors = _row_weights(args, choices, args.tokens * args.top_k) if args.weights else 1
    _write_sums(args.column_sums, rows * factors)


def _gate_up(args):
    x = operand_at(args.x, (), args.tokens, args.hidden)
    width = _activation(args.activation).parts * args.inner
    weight = operand_at(args.gate_up, (args.experts,), width, args.hidden)
    ends, tokens = torch.tensor([args.rows], dtype=torch.int32), torch.arange(args.rows)
    if args.ends:
        ends = tensor_at(args.ends, torch.int32, (args.experts,), (1,))
        tokens = tensor_at(args.row_tokens, torch.int32, (args.rows,), (1,))
    assert (tokens >= 0).all()
    a = bits(x[0])[tokens].view(x[0].dtype), x[1][tokens]
    product = reference.grouped_gemm(a, weight, Offsets(ends))
    if args.bias:
        groups = (torch.arange(args.rows)[:, None] >= ends[:-1]).sum(1)
        product = product + _rows_at(args.bias, 2, args.experts, 2 * args.inner)[groups]
    if args.product:
        _rows_at(args.product, 0, *product.shape).copy_(product)
    if not args.activation.ungated:
        activated = activate(_activation(args.activation), *product.float().chunk(2, 1))
        _write_cast(args.data, args.scale, activated)


def _add_bias(args):
    y = _rows_at(args.y, args.y_dtype, args.rows, args.cols)
    groups = tensor_at(args.row_groups, torch.int32, (args.rows,), (1,))
    known = (groups >= 0) & (groups < args.groups)
    if args.bias:
        y.copy_(y + _rows_at(args.bias, 2, args.groups, args.cols)[groups * known])
    y[~known] = 0


def _widen(args):
    values = operand_at(args.weight, (args.batch,), args.rows, args.k, args.format).values()
    _rows_at(args.out, args.out_dtype, args.batch * args.rows, args.k).copy_(values.flatten(0, 1))


def _transpose(args):
    shape, pitch = (args.batch, args.rows, args.cols), round_up(args.rows, 16)
    data = tensor_at(args.data, torch.uint8, shape, (args.batch_stride, args.row_stride, 1))
    out = tensor_at(args.out, torch.uint8, (args.batch * args.cols * pitch,), (1,))
    out.copy_(torch.nn.functional.pad(data.mT, (0, pitch - args.rows)).flatten())


def _derive(args):
    choices = tensor_at(args.row_choices, torch.int64, (args.rows,), (1,))
    activation = _activation(args.activation)
    width = activation.parts * args.inner
    gate_up, gradient = (
        _rows_at(address, 0, args.rows, columns).float().masked_fill(choices[:, None] < 0, 0)
        for address, columns in ((args.gate_up, width), (args.gradient, args.inner))
    )
    weights = _row_weights(args, choices, args.choices)
    value, *slopes = activation_slopes(activation, *gate_up.split(args.inner, 1))
    derived = torch.cat([gradient * weights * slope for slope in slopes], 1).bfloat16()
    _write_casts(args.gate_up_gradient, derived)
    _write_sums(args.column_sums, derived)
    _write_casts(args.weighted, (value * weights).bfloat16())
    parts = _rows_at(args.weight_gradients, 2, ceil_div(args.inner, 128), args.choices)
    sums = torch.stack([each.sum(1) for each in (value * gradient).split(128, 1)])
    parts[:, choices[choices >= 0]] = sums[:, choices >= 0]


def _matrices(tensor, shape):
    strides = (tensor.outer_stride, tensor.batch_stride, tensor.row_stride, tensor.col_stride)
    return tensor_at(tensor.data, DTYPES[tensor.dtype], shape, strides)


def _cast(args):
    shape, block = (
        (args.outer, args.batch, args.rows, args.cols),
        (args.block_rows, args.block_cols),
    )
    gated = args.op == Op.SILU_MUL_QUANTIZE
    x = _matrices(
        args.x, (*shape[:-1], args.cols * (2 if gated and not args.activation.ungated else 1))
    )
    stored = list(shape)
    if DTYPES[args.data.dtype] == torch.float4_e2m1fn_x2:
        stored[block.index(32) - 2] //= 2
    q = _matrices(args.data, stored), _matrices(args.scale, scale_shape(shape, block))
    recipe = {"dtype": q[0].dtype, "scaling": SCALINGS[args.scaling]}
    if args.op == Op.QUANTIZE:
        reference.quantize(x, block, out=q, **recipe)
    elif args.op == Op.QUANTIZE_BOTH:
        second_scale = _matrices(args.second_scale, scale_shape(shape, block[::-1]))
        second = _matrices(args.second_data, shape), second_scale
        reference.quantize_both(x, block, out=(q, second), **recipe)
    elif gated:
        counts = args.counts and tensor_at(args.counts, torch.int32, (args.batch,), (1,))
        for each, *out in zip(x, *q, strict=True):
            reference.silu_mul_quantize(
                each,
                activation=_activation(args.activation),
                scaling=recipe["scaling"],
                counts=counts,
                out=out,
            )
    elif args.op == Op.DEQUANTIZE:
        x.copy_(reference.dequantize(q, x.dtype))
    else:
        scale_dim = reference.scale_dim0 if block[0] == 1 else reference.scale_dim1
        data, maxima = scale_dim(x, max(block))
        q[0].copy_(data)
        q[1].copy_(maxima_by_block(maxima, shape, block))


def _norm(args):
    shape = (args.outer, args.batch, args.rows, args.cols)
    reference.rms_norm_quantize(
        _matrices(args.x, shape),
        _matrices(args.weight, (1, 1, 1, args.cols))[0, 0, 0],
        args.eps,
        residual=args.residual.data and _matrices(args.residual, shape),
        scaling=SCALINGS[args.scaling],
        out=(_matrices(args.data, shape), _matrices(args.scale, scale_shape(shape, (1, 128)))),
    )


def _activation(packed):
    soft_limits = (packed.gate_soft_limit, packed.up_soft_limit or None)
    settings = packed.alpha or 1, packed.limit or None, packed.up_offset
    soft_limits = soft_limits if soft_limits[0] else None
    return Activation(KINDS[packed.kind], *settings, soft_limits, not packed.ungated)


def _rows_at(address, code, rows, columns, row_stride=None):
    strides = (columns if row_stride is None else row_stride, 1)
    return tensor_at(address, DTYPES[code], (rows, columns), strides)


def _layer(args):
    tokens, experts, hidden, inner = args.tokens, args.experts, args.hidden, args.inner
    x = _rows_at(args.x.data, args.x.dtype, tokens, hidden, args.x.row_stride)
    rows = _activation(args.activation).parts * inner
    assert x.data_ptr() % 16 == 0 and args.x.row_stride * x.element_size() % 16 == 0
    reference.fused_moe(
        operand_at(args.x, (), tokens, hidden) if x.element_size() == 1 else x,
        operand_at(args.gate_up, (experts,), rows, hidden, args.gate_up_format),
        operand_at(args.down, (experts,), hidden, inner, args.down_format),
        _rows_at(args.expert_ids, args.ids_dtype, tokens, args.top_k),
        _rows_at(args.weights, args.weights_dtype, tokens, args.top_k),
        activation=_activation(args.activation),
        gate_up_bias=args.gate_up_bias
        and _rows_at(args.gate_up_bias, args.gate_up_bias_dtype, experts, rows),
        down_bias=args.down_bias
        and _rows_at(args.down_bias, args.down_bias_dtype, experts, hidden),
        expert_map=args.expert_map
        and tensor_at(args.expert_map, torch.int32, (args.all_experts,), (1,)),
        weights_on_input=bool(args.weights_on_input),
        options=_options(args),
        out=_rows_at(args.out.data, args.out.dtype, tokens, hidden, args.out.row_stride),
        accumulate=bool(args.out.accumulate),
    )


def _select(args, shared_experts):
    def rows(name, count, dtype):
        address, stride = getattr(args, name), getattr(args, f"{name}_row_stride")
        return address and _rows_at(address, dtype, count, args.hidden, stride)

    def vector(name, length):
        address = getattr(args, name)
        return address and _rows_at(address, getattr(args, f"{name}_dtype"), 1, length)[0]

    abi.ask("octile_select_experts_plan", args, abi.Plan)  # checks the addresses and strides
    tokens, top_k = args.tokens, args.top_k
    inputs = router.Inputs(
        *(rows(name, tokens, args.x_dtype) for name in ("residual", "x")),
        rows("router", args.experts, args.router_dtype) if top_k else torch.empty(0, args.hidden),
        vector("norm_weight", args.hidden),
        *(vector(name, args.experts) for name in ("bias", "selection_bias")),
        args.is_padding and tensor_at(args.is_padding, torch.bool, (tokens,), (1,)),
    )
    choice = top_k, SCORINGS[args.scoring], args.groups or None, args.top_groups or None
    settings = router.Settings(
        *choice, args.renormalize, args.scale, args.eps, False, None, shared_experts
    )
    *normed, ids, weights = router.run(inputs, settings)
    for address, values in ((args.expert_ids, ids), (args.weights, weights)) if top_k else ():
        tensor_at(address, values.dtype, values.shape, values.stride()).copy_(values)
    if normed:
        rows("normed", tokens, args.x_dtype).copy_(*normed)


def _route(args):
    ids = _rows_at(args.expert_ids, args.ids_dtype, args.tokens, args.top_k)
    layout = Layout(args.layout).name.lower()
    routed = routing.route(
        ids, RouteSpec(args.experts, layout, args.alignment, args.capacity or None)
    )
    rows = ctypes.c_int64()
    abi.check(abi.library().octile_route_rows(ctypes.byref(args), ctypes.byref(rows)))
    assert rows.value == routed[1].numel()
    for address, values in zip((args.groups, args.row_tokens, args.rows), routed, strict=True):
        tensor_at(address, values.dtype, (values.numel(),), (1,)).copy_(values.flatten())


def _combine(args):
    y = _rows_at(args.y, args.y_dtype, args.y_rows, args.cols, args.y_row_stride)
    rows = _rows_at(args.rows, abi.DTYPE_CODES["int64"], args.tokens, args.top_k)
    weights = _rows_at(args.weights, args.weights_dtype, args.tokens, args.top_k)
    out = _rows_at(args.out.data, args.out.dtype, args.tokens, args.cols, args.out.row_stride)
    out.copy_(routing.combine(y, rows, weights))

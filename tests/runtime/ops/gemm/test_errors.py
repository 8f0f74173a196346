"""Bad GEMM arguments get an error that names the argument and the cause."""

import dataclasses

import pytest
import torch
from support.operands import ones

import octile
from octile import Indices, Masked, Offsets, Options

E4M3 = torch.float8_e4m3fn
A, B = ones(8, 256, device="cpu"), ones(16, 256, block_rows=128, device="cpu")
EXPERTS = ones(2, 16, 256, block_rows=128, device="cpu")
ENDS = torch.tensor([3, 8], dtype=torch.int32)
ROW_GROUPS = torch.zeros(8, dtype=torch.int32)


def fp8(*shape):
    return torch.zeros(shape, dtype=E4M3)


def mxfp4(rows, k, block=32):
    data = torch.zeros(rows, k // 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    return data, torch.ones(rows, -(-k // block)).to(torch.float8_e8m0fnu)


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.fixture(params=[octile, octile.reference], ids=["public", "reference"])
def api(request):
    return request.param


def expect(error, message, function, arguments):
    with pytest.raises(error, match=message) as raised:
        function(**arguments)
    assert isinstance(raised.value, octile.OctileError)


DENSE_FAULTS = [
    (TypeError, "a must be a pair", {"a": A.data}),
    (TypeError, "b must be a pair", {"b": (*B, None)}),
    (TypeError, "a's scale must be a torch.Tensor, not float", {"a": (A.data, 1.0)}),
    (TypeError, "a's data is torch.bfloat16", {"a": (bf16(8, 256), A.scale)}),
    (TypeError, "a's data is torch.float32", {"a": A[::-1]}),
    (TypeError, "b's data is torch.float8_e5m2", {"b": (B.data.view(torch.float8_e5m2), B.scale)}),
    (TypeError, "b's scale is torch.float64", {"b": (B.data, B.scale.double())}),
    (ValueError, r"\(8, 8\) for 1x32 blocks in E8M0", {"a": (A.data, torch.ones(8, 8))}),
    (ValueError, r"\(16, 1\) for one scale a row or a single", {"b": (B.data, torch.ones(16))}),
    (TypeError, "a is MXFP4, which only a weight", {"a": mxfp4(8, 256)}),
    (ValueError, "MXFP4 holds K / 2 bytes", {"b": mxfp4(16, 512)}),
    (ValueError, "multiple of 32", {"a": ones(8, 48, device="cpu"), "b": mxfp4(16, 48)}),
    (ValueError, r"MXFP4 data .* \(16, 8\) for 1x32", {"b": mxfp4(16, 256, block=128)}),
    (TypeError, "MXFP4 data needs", {"b": (mxfp4(16, 256)[0], torch.ones(16, 8))}),
    (TypeError, "a's scale has layout", {"a": (A.data, A.scale.to_sparse())}),
    (ValueError, "two dimensions", {"a": (A.data[0], A.scale[0])}),
    (ValueError, r"a's scale has shape \(2, 8\).*\(8, 2\) for 1x128", {"a": (A.data, A.scale.T)}),
    (ValueError, r"b's scale has shape \(1, 256\)", {"b": (B.data, torch.ones(1, 256))}),
    (ValueError, "same K", {"a": ones(8, 128, device="cpu")}),
    (ValueError, "K = 24", {"a": ones(8, 24, device="cpu"), "b": ones(8, 24, device="cpu")}),
    (ValueError, r"\[L, M, K\] and \[L, N, K\]", {"b": EXPERTS}),
    (ValueError, r"\[L, M, K\]", {"a": ones(3, 8, 256, device="cpu"), "b": EXPERTS}),
    (ValueError, "a's data .* contiguous along K", {"a": (fp8(256, 8).T, A.scale)}),
    (ValueError, "b's data .* multiples of 16", {"b": (fp8(16, 264)[:, :256], B.scale)}),
    (ValueError, "a's data starts 8 bytes past", {"a": (fp8(8, 272)[:, 8:264], A.scale)}),
    (ValueError, "a's scale|scale is on meta", {"a": (A.data, A.scale.to("meta"))}),
    (ValueError, "b's data is on meta but a is on cpu", {"b": [t.to("meta") for t in B]}),
    (ValueError, "a is on meta", {"a": [t.to("meta") for t in A], "b": [t.to("meta") for t in B]}),
    (TypeError, "bias is torch.float64", {"bias": torch.zeros(16).double()}),
    (ValueError, r"bias has shape \(1, 16\)", {"bias": bf16(1, 16)}),
    (ValueError, "bias has stride 2", {"bias": bf16(32)[::2]}),
    (ValueError, "bias has stride 0", {"bias": bf16(1).expand(16)}),
    (TypeError, "out is torch.int32", {"out": bf16(8, 16).int()}),
    (TypeError, "out_dtype is 'float32'", {"out_dtype": "float32"}),
    (TypeError, "but out_dtype is", {"out": bf16(8, 16), "out_dtype": torch.float32}),
    (ValueError, r"out has shape \(16, 8\)", {"out": bf16(16, 8)}),
    (ValueError, "contiguous along N", {"out": bf16(16, 8).T}),
    (ValueError, "rows overlap", {"out": bf16(1, 16).expand(8, 16)}),
    (ValueError, "rows overlap", {"out": bf16(128).as_strided((8, 16), (15, 1))}),
    (ValueError, "out overlaps b's data", {"out": B.data.view(torch.bfloat16)[:8, :16]}),
    (ValueError, "out requires grad", {"out": bf16(8, 16).requires_grad_()}),
    (ValueError, "out is on meta", {"out": bf16(8, 16).to("meta")}),
    (ValueError, "pass out", {"accumulate": True}),
    (TypeError, "accumulate must be True or False", {"out": bf16(8, 16), "accumulate": "no"}),
    (TypeError, "options must be octile.Options", {"options": {"splits": 2}}),
]


@pytest.mark.parametrize(("error", "message", "changes"), DENSE_FAULTS)
def test_dense(api, error, message, changes):
    expect(error, message, api.gemm, {"a": A, "b": B, **changes})


GROUPED_FAULTS = [
    (TypeError, "groups must be octile.Offsets", {"groups": ENDS}),
    (TypeError, "ends must be a torch.Tensor, not list", {"groups": Offsets([3, 8])}),
    (TypeError, "ends must be a torch.Tensor, not NoneType", {"groups": Offsets(None)}),
    (TypeError, "ends is torch.int16", {"groups": Offsets(ENDS.short())}),
    (ValueError, r"ends has shape \(1,\).*per group", {"groups": Offsets(ENDS[:1])}),
    (ValueError, "ends has stride 4", {"groups": Offsets(ROW_GROUPS[::4])}),
    (ValueError, "ends is on meta", {"groups": Offsets(ENDS.to("meta"))}),
    (ValueError, "alignment is 0", {"groups": Offsets(ENDS, 0)}),
    (TypeError, "alignment must be an int", {"groups": Offsets(ENDS, 1.5)}),
    (ValueError, "m_indices has shape .* per row of a", {"groups": Indices(ENDS)}),
    (ValueError, "one of 16, 32, 64, 128", {"groups": Indices(ROW_GROUPS, 8)}),
    (ValueError, r"\[G, M, K\] and \[G, N, K\]", {"groups": Masked(ENDS)}),
    (ValueError, r"\[M, K\] and \[G, N, K\]", {"b": B}),
    (ValueError, "b's scale .* 128x128", {"b": (EXPERTS.data, torch.ones(2, 2, 2))}),
    (ValueError, "down_kernel or down_splits", {"options": octile.Options(down_splits=2)}),
    (ValueError, "a's scale .* 1x128", {"a": ones(8, 256, block_rows=128, device="cpu")}),
    (ValueError, "expected_m is -1", {"expected_m": -1}),
    (TypeError, "expected_m must be an int", {"expected_m": ENDS[0]}),
]


@pytest.mark.parametrize(("error", "message", "changes"), GROUPED_FAULTS)
def test_grouped(api, error, message, changes):
    expect(
        error, message, api.grouped_gemm, {"a": A, "b": EXPERTS, "groups": Offsets(ENDS)} | changes
    )


K_GROUPED_FAULTS = [
    (ValueError, "b's scale .* 1x128", {"b": B}),
    (ValueError, r"\[M, K\] and \[N, K\]", {"b": ones(2, 16, 256, device="cpu")}),
    (TypeError, "ends must be a torch.Tensor", {"ends": Offsets(ENDS)}),
    (ValueError, r"ends has shape \(1, 2\)", {"ends": ENDS[None]}),
    (ValueError, r"the result has \(2, 8, 8\)", {"out": bf16(8, 8)}),
]


@pytest.mark.parametrize(("error", "message", "changes"), K_GROUPED_FAULTS)
def test_k_grouped(api, error, message, changes):
    expect(error, message, api.k_grouped_gemm, {"a": A, "b": A, "ends": ENDS, **changes})


@pytest.mark.parametrize(
    ("error", "field", "value"),
    [
        (TypeError, "kernel", 3),
        (TypeError, "kernel", "tuned\0"),
        (ValueError, "schedule", "streamk"),
        (ValueError, "raster", "m"),
        (ValueError, "splits", 0),
        (ValueError, "splits", 2**32 + 2),
        (TypeError, "swizzle", 2.0),
        (TypeError, "sm_limit", True),
        (TypeError, "pdl", "off"),
        (TypeError, "constant_b", None),
    ],
)
def test_options(error, field, value):
    expect(error, f"^{field} ", Options, {field: value})


def test_options_are_frozen_and_hashable():
    assert len({Options(splits=2), Options(splits=2), Options()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Options().splits = 2


def test_columns_of_one_buffer_overlap_only_if_they_share_a_byte():
    buffer = torch.ones(8, 24)
    result = octile.gemm((A.data, buffer[:, 16:18]), B, out=buffer[:, :16])
    assert result.eq(256).all() and buffer[:, 16:].eq(1).all()
    with pytest.raises(octile.ArgumentError, match="out overlaps a's scale"):
        octile.gemm((A.data, buffer[:, 15:17]), B, out=buffer[:, :16])
    with pytest.raises(octile.ArgumentError, match="out overlaps bias"):
        octile.gemm(A, B, bias=buffer[7, 8:], out=buffer[:, :16])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(kernel="nope"), "no GEMM instance"),
        (Options(schedule="data_parallel", splits=4), "doesn't split K"),
        (Options(schedule="stream_k"), "only under data_parallel"),
    ],
)
def test_cpu_tensors_get_the_checks_of_forced_choices(options, message):
    with pytest.raises(octile.OctileError, match=message):
        octile.grouped_gemm(A, EXPERTS, Offsets(ENDS), options=options)


def test_a_routing_that_no_gemm_takes_is_refused():
    with pytest.raises(octile.ArgumentError, match="alignment is 48"):
        octile.route(ROW_GROUPS[:, None], 3, "indices", alignment=48)

"""Questions to the library's dispatcher. They need neither a GPU nor PyTorch."""

import json
import os
import sys
from ctypes import byref, c_int64
from dataclasses import dataclass, field
from typing import Any

from octile._checks import check_bool, check_choice, check_int
from octile._native import abi
from octile._native.cache import planned_calls
from octile.errors import ArgumentError, ArgumentTypeError
from octile.options import Options, check_options, pack_options
from octile_gen.catalog import formats
from octile_gen.catalog.codes import FLOAT_DTYPES, GRANULARITIES

# "block" stands for FP8 in blocks of 128. The other two FP8 formats differ only in their strides.
FORMATS = ("block", "per_row", "per_tensor", *formats.DECODED_FORMATS)
INPUT_FORMATS = tuple(
    name for name in FORMATS if formats.FORMATS.get(name, formats.FP8).dtype == formats.FP8.dtype
)
INPUT_DTYPES = (*FLOAT_DTYPES, "float8_e4m3fn", "float8_e5m2")
_LAYOUTS = {layout.name.lower(): layout for layout in abi.Layout}
_SCHEDULES = {code: name for name, code in abi.SCHEDULE_CODES.items() if name}
_RASTERS = {code: name for name, code in abi.RASTER_CODES.items() if name}


@dataclass(frozen=True)
class KernelInfo:
    """An instance in the library, with its whole `manifest` entry (tile, schedules and so on)."""

    name: str
    family: str
    manifest: dict[str, Any] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Plan:
    """What a GEMM would run. `rule` made the choice, for `reason`."""

    kernel: str
    rule: str
    reason: str
    schedule: str
    splits: int
    raster: str
    swizzle: int
    workspace_bytes: int
    estimated_us: float

    def __str__(self) -> str:
        return show_plan(vars(self))


def show_plan(fields: dict[str, Any]) -> str:
    shown = {**fields, "estimated_us": f"{fields['estimated_us']:.1f}"}
    return "\n".join(f"{name:<16} {value}" for name, value in shown.items())


def kernels() -> list[KernelInfo]:
    """Every instance in the loaded library."""
    library = abi.library()
    entries = [
        json.loads(library.octile_kernel_manifest(c_int64(index)))
        for index in range(library.octile_kernel_count())
    ]
    return [KernelInfo(entry["name"], entry["family"], entry) for entry in entries]


def explain(
    m: int,
    n: int,
    k: int,
    *,
    granularity: tuple[int, int] = (1, 128),
    options: Options | None = None,
    batch: int = 1,
    a_dtype: object = None,
    out_dtype: object = "bfloat16",
    layout: str = "dense",
    alignment: int | None = None,
    expected_m: int | None = None,
    a_format: str = "block",
    b_format: str = "block",
    group: int | None = None,
) -> Plan:
    """The plan for operands laid out as `quantize` gives them, and a contiguous output.

    Without a GPU it is the plan for an H100 SXM.

    Args:
        granularity: Rows per scale of `a` and of `b`. Under `k_grouped` it is always (1, 1).
        batch: The number of matrices, or of groups.
        a_dtype, out_dtype: A torch dtype or its name. An `a` in high precision asks for the plan
            of `quantized_linear`. It is e4m3 by default, or bfloat16 for INT4 and NVFP4.
        layout: "dense", "offsets", "indices", "masked" or "k_grouped".
        alignment: As in `Offsets` and `Indices`, with the same defaults.
        a_format, b_format: "block" for the blocks of `granularity`, "per_row", "per_tensor",
            "mxfp8", or for `b` any weight format. A 4-bit weight counts as packed.
        group: The columns that share a scale of an INT4 weight, or -1 for whole rows. By default
            it is the first of 128, 64, 32 and -1 that suits `k`.
    """
    for name, size in (("m", m), ("n", n), ("k", k), ("batch", batch)):
        check_int(name, size, 0)
    granularity = tuple(granularity) if isinstance(granularity, list) else granularity
    check_choice("granularity", granularity, GRANULARITIES)
    granularity = (1, 1) if layout == "k_grouped" else (int(granularity[0]), int(granularity[1]))
    check_choice("layout", layout, _LAYOUTS)
    check_choice("out_dtype", abi.dtype_name(out_dtype), FLOAT_DTYPES)
    check_choice("a_format", a_format, INPUT_FORMATS)
    check_choice("b_format", b_format, FORMATS)
    if a_dtype is None:
        a_dtype = "bfloat16" if _record(b_format).needs_packing else "float8_e4m3fn"
    check_choice("a_dtype", abi.dtype_name(a_dtype), INPUT_DTYPES)
    if abi.dtype_name(a_dtype) in FLOAT_DTYPES and (layout != "dense" or batch != 1):
        raise ArgumentError(
            f"layout is {layout!r} and batch is {batch}, but an uncast input, which INT4 and NVFP4 "
            "need, plans one dense linear; for experts, use explain_moe"
        )
    check_options(options)
    if alignment is None:
        alignment = {"offsets": 1, "indices": 128}.get(layout, 0)
    check_int("alignment", alignment, 0)
    check_int("expected_m", 0 if expected_m is None else expected_m, 0)
    args = contiguous_args(int(m), int(n), int(k), int(batch), granularity)
    args.a_format = set_format(args.a, a_format, args.m, args.k, by_row=layout != "dense")
    args.b_format = set_format(args.b, b_format, args.n, args.k, layout == "k_grouped", group)
    args.a.dtype = abi.dtype_code(a_dtype)
    args.out.dtype = abi.dtype_code(out_dtype)
    args.layout = _LAYOUTS[layout]
    args.alignment = alignment
    args.expected_m = expected_m or 0
    args.options = pack_options(options)
    args.stream = stream_in_use()
    return ask_plan(args, is_linear=abi.dtype_name(a_dtype) in FLOAT_DTYPES)


def stream_in_use() -> int:
    """PyTorch's current stream, once CUDA has started. A green context's has fewer SMs."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_stream().cuda_stream if torch and torch.cuda.is_initialized() else 0


def recommended_alignment(
    num_groups: int, expected_m: int, n: int, k: int, *, psum: bool = False
) -> int:
    """The group alignment that runs fastest: for `Offsets` if `psum`, else for `Indices`."""
    sizes = {"num_groups": num_groups, "expected_m": expected_m, "n": n, "k": k}
    for name, size in sizes.items():
        check_int(name, size, 0)
    check_bool("psum", psum)
    alignment = c_int64()
    ask = abi.library().octile_recommended_alignment
    abi.check(ask(*map(c_int64, sizes.values()), int(psum), byref(alignment)))
    return alignment.value


def load_rules(path: str | os.PathLike[str] | None) -> None:
    """Puts a file from `python -m octile.tune` before the built-in rules; `None` drops it.

    It replaces the file loaded before, or named by `OCTILE_RULES`. Rules for another card or an
    unknown instance are ignored with a warning. A file that cannot be read changes nothing.
    """
    if path is not None and not (
        isinstance(path, (str, os.PathLike)) and b"\0" not in os.fsencode(path)
    ):
        raise ArgumentTypeError(f"path must be a file's path or None, not {path!r}")
    library = abi.library()
    abi.check(library.octile_load_rules(None if path is None else os.fsencode(path)))
    planned_calls.clear()  # they hold workspace sizes, which new rules may change
    abi.warn_of_ignored_rules(library)


def contiguous_args(
    m: int, n: int, k: int, batch: int, granularity: tuple[int, int]
) -> abi.GemmArgs:
    """A dense e4m3 problem in the fastest layout, with null pointers."""
    a, b = contiguous_operand(m, k, granularity[0]), contiguous_operand(n, k, granularity[1])
    out = abi.Output(row_stride=n, batch_stride=m * n)
    return abi.GemmArgs(m=m, n=n, k=k, batch=batch, a=a, b=b, out=out)


def contiguous_operand(rows: int, k: int, block_rows: int) -> abi.Operand:
    k_blocks = -(-k // 128)
    scale_rows = -(-rows // 4) * 4 if block_rows == 1 else -(-rows // 128)
    return abi.Operand(
        row_stride=k,
        batch_stride=rows * k,
        scale_row_stride=1 if block_rows == 1 else k_blocks,
        scale_k_stride=scale_rows if block_rows == 1 else 1,
        scale_batch_stride=scale_rows * k_blocks,
        dtype=abi.DTYPE_CODES["float8_e4m3fn"],
        block_rows=block_rows,
    )


def set_format(
    operand: abi.Operand,
    name: str,
    rows: int,
    k: int,
    by_row: bool = False,
    group: int | None = None,
) -> abi.Format:
    """Changes a `contiguous_operand` to one of `FORMATS`."""
    record = _record(name)
    if group is not None:
        check_choice(f"group, for {name},", group, record.groups)
    if name == "block":
        return abi.Format()
    if record.runs_uncast:
        return _set_packed(operand, record, rows, k, group or record.usual_group(k))
    row_scales = {"per_row": 1, "per_tensor": 0}.get(name, -(-k // record.block_cols))
    operand.block_rows = 128 if name == "per_tensor" and not by_row else 1
    operand.scale_row_stride, operand.scale_batch_stride = row_scales, max(rows * row_scales, 1)
    operand.scale_k_stride = int(record.decodes)
    operand.dtype = abi.DTYPE_CODES[record.dtype]
    operand.row_stride, operand.batch_stride = record.data_bytes(k), record.data_bytes(rows * k)
    return abi.Format(abi.SCALE_TYPE_CODES[record.scale_types[0]], record.block_cols)


def _record(name: str) -> formats.Format:
    return formats.FORMATS.get(name, formats.FP8)


def _set_packed(
    operand: abi.Operand, record: formats.Format, rows: int, k: int, group: int
) -> abi.Format:
    """The strides that `octile.pack` gives a 4-bit weight."""
    per_chunk = 1 if group == formats.WHOLE_ROW else 128 // group
    chunk_stride = max(-(-rows // 16), 1) * 16 * per_chunk
    operand.dtype, operand.block_rows = abi.DTYPE_CODES[record.dtype], 1
    operand.row_stride = -(-k // 32) * 16
    operand.batch_stride = rows * operand.row_stride
    operand.scale_row_stride, operand.scale_k_stride = per_chunk, 1
    operand.scale_batch_stride = (k // 128 + 2) * chunk_stride
    return abi.Format(abi.SCALE_TYPE_CODES[record.scale_types[0]], group, chunk_stride)


def ask_plan(args: abi.GemmArgs, is_linear: bool = False) -> Plan:
    """The library's plan for `args` on the current device."""
    plan = abi.ask("octile_linear_plan" if is_linear else "octile_gemm_plan", args, abi.Plan)
    plan["schedule"], plan["raster"] = _SCHEDULES[plan["schedule"]], _RASTERS[plan["raster"]]
    return Plan(**plan)

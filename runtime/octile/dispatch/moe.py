"""Asks the dispatcher about an expert layer. That needs neither a GPU nor PyTorch."""

from dataclasses import dataclass

from octile._checks import check_bool, check_choice, check_int
from octile._native import abi
from octile.activation import Activation, check_activation, pack_activation
from octile.dispatch import (
    FORMATS,
    INPUT_DTYPES,
    contiguous_operand,
    set_format,
    show_plan,
    stream_in_use,
)
from octile.options import Options, check_options, pack_options
from octile_gen.catalog.codes import FLOAT_DTYPES, GRANULARITIES

_SOME_ADDRESS = 16  # a plan reads only whether a pointer is null, and its alignment


@dataclass(frozen=True)
class MoePlan:
    """What `octile.fused_moe` would run. `rule` made the choice, for `reason`.

    Attributes:
        kernel, splits: The first GEMM's instance, or "" if there is nothing to multiply, and its
            parts of K.
        down_kernel, down_splits: The second GEMM's.
        fuses_activation: The activation and its cast take no launch of their own.
        gathers: The first GEMM reads tokens where they lie, with no sorted copy.
        chunk_tokens: The layer runs on this many tokens at a time.
        launches: Of all chunks.
    """

    kernel: str
    down_kernel: str
    rule: str
    reason: str
    splits: int
    down_splits: int
    fuses_activation: bool
    gathers: bool
    chunk_tokens: int
    launches: int
    workspace_bytes: int
    estimated_us: float

    def __str__(self) -> str:
        return show_plan(vars(self))


def explain_moe(
    tokens: int,
    experts: int,
    hidden: int,
    inner: int,
    top_k: int,
    *,
    activation: Activation | None = None,
    options: Options | None = None,
    x_dtype: object = "bfloat16",
    out_dtype: object = None,
    block_rows: tuple[int, int] = (128, 128),
    gate_up_bias: bool = False,
    down_bias: bool = False,
    all_experts: int | None = None,
    weights_on_input: bool = False,
    weight_format: str | tuple[str, str] = "block",
    group: int | None = None,
) -> MoePlan:
    """The plan of `octile.fused_moe` for contiguous tensors; without a GPU, on an H100 SXM.

    Args:
        experts: Those in `gate_up` and `down`.
        x_dtype: A torch dtype or its name. An FP8 type stands for a pre-cast input.
        out_dtype: That of `out`, if one is given.
        block_rows: Rows per scale of `gate_up` and of `down`: 128 or 1.
        gate_up_bias, down_bias: Whether the layer has them.
        all_experts: The length of `expert_map`, if there is one.
        weight_format: "block" for the blocks of `block_rows`, or any other weight format;
            or a pair of those, for `gate_up` and `down`. 4-bit weights count as packed.
        group: As in `explain`.
    """
    sizes = {"tokens": tokens, "experts": experts, "hidden": hidden, "inner": inner, "top_k": top_k}
    for name, size in sizes.items():
        check_int(name, size, 0)
    x_name = abi.dtype_name(x_dtype)
    check_choice("x_dtype", x_name, INPUT_DTYPES)
    if out_dtype is None:
        out_dtype = x_name if x_name in FLOAT_DTYPES else "bfloat16"
    check_choice("out_dtype", abi.dtype_name(out_dtype), FLOAT_DTYPES)
    block_rows = tuple(block_rows) if isinstance(block_rows, list) else block_rows
    check_choice("block_rows", block_rows, GRANULARITIES)
    is_pair = isinstance(weight_format, (tuple, list)) and len(weight_format) == 2
    formats = tuple(weight_format) if is_pair else (weight_format, weight_format)
    for each in formats:
        check_choice("weight_format", each, FORMATS)
    check_bool("gate_up_bias", gate_up_bias)
    check_bool("down_bias", down_bias)
    check_bool("weights_on_input", weights_on_input)
    check_options(options, of_layer=True)
    activation = check_activation(activation)
    args = contiguous_moe_args(
        int(tokens), int(experts), int(hidden), int(inner), int(top_k), block_rows, activation.parts
    )
    args.gate_up_format = set_format(
        args.gate_up, str(formats[0]), activation.parts * args.inner, args.hidden, group=group
    )
    args.down_format = set_format(args.down, str(formats[1]), args.hidden, args.inner, group=group)
    args.x.dtype, args.out.dtype = abi.dtype_code(x_dtype), abi.dtype_code(out_dtype)
    args.gate_up_bias = _SOME_ADDRESS if gate_up_bias else None
    args.down_bias = _SOME_ADDRESS if down_bias else None
    if all_experts is not None:
        check_int("all_experts", all_experts, 1)
        args.expert_map, args.all_experts = _SOME_ADDRESS, all_experts
    pack_settings(args, activation, weights_on_input, options)
    args.stream = stream_in_use()
    return ask_moe_plan(args)


def contiguous_moe_args(
    tokens: int,
    experts: int,
    hidden: int,
    inner: int,
    top_k: int,
    block_rows: tuple[int, int],
    parts: int,
) -> abi.MoeArgs:
    """A layer on contiguous tensors, with a pre-cast input and null pointers."""
    return abi.MoeArgs(
        tokens=tokens,
        top_k=top_k,
        experts=experts,
        hidden=hidden,
        inner=inner,
        x=contiguous_operand(tokens, hidden, 1),
        gate_up=contiguous_operand(parts * inner, hidden, int(block_rows[0])),
        down=contiguous_operand(hidden, inner, int(block_rows[1])),
        ids_dtype=abi.DTYPE_CODES["int64"],
        weights_dtype=abi.DTYPE_CODES["float32"],
        out=abi.Output(row_stride=hidden),
    )


def pack_settings(
    args: abi.MoeArgs, activation: Activation, weights_on_input: bool, options: Options | None
) -> None:
    args.activation = pack_activation(activation)
    args.weights_on_input = weights_on_input
    args.options = pack_options(options)
    if options is not None:
        args.down_kernel = abi.encode_name(options.down_kernel)
        args.down_splits = options.down_splits or 0


def ask_moe_plan(args: abi.MoeArgs) -> MoePlan:
    """The library's plan for `args` on the current device."""
    plan = abi.ask("octile_moe_plan", args, abi.LayerPlan)
    plan.update(fuses_activation=bool(plan["fuses_activation"]), gathers=bool(plan["gathers"]))
    return MoePlan(**plan)

"""The ctypes structs and codes against octile.h, as a C99 compiler reads it."""

import ctypes
import subprocess
from pathlib import Path

import pytest

import octile_templates
from octile._native import abi

INCLUDE = Path(octile_templates.__file__).parent / "include"
STRUCTS = {
    "octile_operand": abi.Operand,
    "octile_format": abi.Format,
    "octile_pack_args": abi.PackArgs,
    "octile_output": abi.Output,
    "octile_options": abi.Options,
    "octile_gemm_args": abi.GemmArgs,
    "octile_plan": abi.Plan,
    "octile_card": abi.Card,
    "octile_tensor": abi.CastTensor,
    "octile_cast_args": abi.CastArgs,
    "octile_rms_norm_args": abi.RmsNormArgs,
    "octile_activation": abi.Activation,
    "octile_moe_args": abi.MoeArgs,
    "octile_layer_plan": abi.LayerPlan,
    "octile_select_experts_args": abi.SelectExpertsArgs,
    "octile_route_args": abi.RouteArgs,
    "octile_combine_args": abi.CombineArgs,
    "octile_both_casts": abi.BothCasts,
    "octile_gather_args": abi.GatherArgs,
    "octile_gate_up_args": abi.GateUpArgs,
    "octile_group_bias_args": abi.GroupBiasArgs,
    "octile_dequantize_packed_args": abi.DequantizePackedArgs,
    "octile_transpose_args": abi.TransposeArgs,
    "octile_activation_gradient_args": abi.ActivationGradientArgs,
}


def evaluate(expressions, folder):
    lines = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expressions)
    headers = "".join(f"#include <{name}.h>\n" for name in ("octile", "stddef", "stdio"))
    source, probe = f"{headers}int main(void) {{ {lines} return 0; }}\n", folder / "probe"
    command = ["cc", "-std=c99", "-pedantic-errors", f"-I{INCLUDE}", "-xc", "-", "-o", probe]
    subprocess.run(command, input=source, text=True, check=True)
    return dict(zip(expressions, map(int, subprocess.check_output([probe]).split()), strict=True))


@pytest.mark.parametrize("name", STRUCTS)
def test_structs(name, tmp_path):
    expected = {f"sizeof({name})": ctypes.sizeof(STRUCTS[name])}
    for field, _ in STRUCTS[name]._fields_:
        expected[f"offsetof({name}, {field})"] = getattr(STRUCTS[name], field).offset
        expected[f"sizeof((({name}*)0)->{field})"] = getattr(STRUCTS[name], field).size
    assert evaluate(expected, tmp_path) == expected


def test_codes(tmp_path):
    def short(name):
        return name.split("_")[1][:4] if "_" in name else name

    codes = {short(name): code for name, code in abi.DTYPE_CODES.items()}
    codes |= {f"scales_{short(name)}": code for name, code in abi.SCALE_TYPE_CODES.items()}
    codes |= {layout.name: layout.value for layout in abi.Layout}
    codes |= {name or "schedule_auto": code for name, code in abi.SCHEDULE_CODES.items()}
    codes |= {name: abi.RASTER_CODES[name] for name in ("along_m", "along_n")}
    codes |= {"raster_heuristic": abi.RASTER_CODES["heuristic"]}
    codes |= {"on": abi.SWITCH_CODES[True], "off": abi.SWITCH_CODES[False]}
    codes |= abi.ACTIVATION_CODES | abi.SCORING_CODES
    codes |= {"most_experts": abi.MOST_EXPERTS, "moe_chunk_tokens": abi.MOE_CHUNK_TOKENS}
    expected = {f"OCTILE_{name.upper()}": code for name, code in codes.items()}
    assert evaluate(expected, tmp_path) == expected


def test_a_template_changes_only_its_pointers():
    args = abi.GemmArgs(m=5, bias=16, workspace_bytes=7)
    template = abi.Template(args, ["out.data", "stream", "a.scale"])
    filled = template.fill([2, 3, 2**63 + 1])
    args.a.scale, args.out.data, args.stream = 2**63 + 1, 2, 3
    assert filled == bytes(args)

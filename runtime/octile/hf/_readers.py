"""Which quantized weights vLLM and transformers would misread, refuse or fail to run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from octile.formats import Quantized
from octile.scaled import ceil_div

# vLLM joins these sibling layers into one weight, in this order.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("key_proj", "value_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("wkv", "wgate"),
    ("gate_proj", "up_proj"),
    ("gate_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("c_fc_0", "c_fc_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# It never splits the rows of these over ranks.
_WHOLE_ROWS = (
    *("o_proj", "out_proj", "dense", "wo", "kv_a_proj_with_mqa", "wkv"),
    *("down_proj", "w2", "fc2", "c_proj", "dense_4h_to_h", "output_linear"),
)
# These have a row or two for each head, so a rank's share is far smaller than a block.
_PER_HEAD = ("in_proj_a", "in_proj_b", "in_proj_ba")
# A file holds these joined, and vLLM splits them into their parts before it shards them.
_QKV = ("qkv_proj", "query_key_value", "Wqkv", "qkv")
_HALVES = ("gate_up_proj", "input_linear")


def joined_groups(modules: Iterable[str]) -> Iterator[list[str]]:
    """The modules that vLLM joins. It takes each group wholly quantized, or not at all."""
    modules = set(modules)
    for parent in {name.rpartition(".")[0] for name in modules}:
        for names in _JOINED:
            group = [path for name in names if (path := f"{parent}.{name}") in modules]
            if len(group) > 1:
                yield group


def misreads(weights: Mapping[str, Quantized]) -> bool:
    """Whether vLLM would give some rows of these modules the scales of others, with no error.

    It counts a joined weight's blocks from its first row, and rounds each part's place up. It
    refuses the checkpoint only if the last part's scales then run past the end.
    """
    for group in joined_groups(weights):
        height = max(weights[group[0]].block[0], 1)
        *firsts, last = (weights[name].shape[0] for name in group)
        end = ceil_div(sum(firsts), height) + ceil_div(last, height)
        if any(rows % height for rows in firsts) and end <= ceil_div(sum(firsts) + last, height):
            return True
    return False


def takes_no_quantization(model: Any) -> bool:
    """vLLM names Zamba2's layers in a way of its own, so no config could exempt any of them."""
    return bool(model.config.model_type == "zamba2")


def wants_turned(model: Any, key: str, shape: tuple[int, ...]) -> bool:
    """Whether vLLM reads these stacked experts transposed, unlike what transformers saves.

    transformers tells the two ways apart by their shapes, which it can't for a square.
    """
    is_stack = len(shape) == 3 and ".experts." in key and shape[1] != shape[2]
    return is_stack and model.config.get_text_config().model_type == "qwen3_vl_moe_text"


def unsupported_reason(
    model: Any, key: str, shape: tuple[int, ...], kind: type[Quantized]
) -> str | None:
    """Why the model's weight of this key and shape can't be served in this format."""
    module = key.rpartition(".")[0]
    parent, _, name = module.rpartition(".")
    if takes_no_quantization(model):
        return "vLLM can't tell this model's quantized layers from the others"
    if model.get_submodule(module) is model.get_output_embeddings():
        return "vLLM takes no quantized output head"
    if hasattr(model.get_submodule(parent), "dt_proj"):
        return "vLLM has no quantized layers for the first Mamba"
    height, width = kind.blocks[0]
    if len(shape) == 3 and kind.for_inputs and height == 1 and width > 1:
        return f"transformers has no experts in {kind.name}"
    if height <= 1:
        return None
    if shape[-1] % width:
        return f"vLLM needs inputs of whole blocks of {width}"
    rows = shape[-2]
    if rows > height and rows % height and rows % ceil_div(rows, height) == 0:
        return "without a GPU, transformers would take their rows for blocks of equal height"
    if len(shape) == 2 and name not in _WHOLE_ROWS:
        parts = _row_parts(name, rows, model.config.get_text_config())
        if name in _PER_HEAD or any(part % height for part in parts):
            return f"vLLM joins or shards rows only in whole blocks of {height}"
    return None


def _row_parts(name: str, rows: int, config: Any) -> list[int]:
    if name in _HALVES:
        return [rows // 2]
    if name in _QKV:
        heads = getattr(config, "num_attention_heads", 1)
        shared = getattr(config, "num_key_value_heads", None) or heads
        return [rows, rows * shared // (heads + 2 * shared)]
    if name == "in_proj_qkv" and hasattr(config, "linear_num_key_heads"):
        return [rows, config.linear_num_key_heads * config.linear_key_head_dim]
    return [rows]

"""Random tiny models go through random steps, and each step is compared with a dequantized twin."""

import copy
import io
import random

import accelerate
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import CAST_ERROR, load_plain, logits, tiny_model, write_checkpoints
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import octile
from octile.formats import FORMATS
from octile.nn import QuantizedWeight

SEEDS = range(3 * len(FORMATS))
STEPS = 6
WEIGHT_ERROR = 0.01  # each merge rounds to bfloat16, once in the model and once in its twin
FAMILIES = ("llama", "qwen2", "qwen3_moe", "mixtral", "gpt_oss")
MOST_ROUNDING = 0.14  # that of four bits
LAYOUTS = {
    "int4": ["int4", "int4_zero_points", "gptq", "gptq_v2", "awq"],
    "nvfp4": ["nvfp4", "modelopt_nvfp4"],
}


def quantized_weights(model):
    return {name: p for name, p in model.named_parameters() if isinstance(p, QuantizedWeight)}


class Walk:
    """Each step changes `model` as a user would, and `twin` to match."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.log = random.Random(seed), folder, []
        self.format = [*FORMATS][seed % len(FORMATS)]
        family, pick = self.random.choice(FAMILIES), self.random.choice
        sizes = {"num_hidden_layers": 1, "hidden_size": pick([128, 256])}
        inner = "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"
        plain = tiny_model(family, **sizes, **{inner: pick([96, 128, 160])})
        if family != "gpt_oss" and pick([False, True]):
            layouts = LAYOUTS.get(self.format)
            quantized, wide = write_checkpoints(
                plain, pick(layouts) if layouts else self.format, folder
            )
            self.model, self.twin = octile.hf.from_pretrained(quantized), load_plain(wide)
        else:
            self.model, self.twin = plain, copy.deepcopy(plain)
            self.convert()
        self.log.append(f"{family} in {self.format}")

    def check(self, model=None):
        for name, weight in quantized_weights(self.model).items():
            error = relative_error(weight.dequantize(), self.twin.get_parameter(name).detach())
            assert error < WEIGHT_ERROR, (name, self.log)
        assert relative_error(logits(model or self.model), logits(self.twin)) < CAST_ERROR, self.log

    def convert(self):
        """Also quantizes again what a merge or a checkpoint has left unquantized."""
        self.model = octile.nn.convert(self.model, ["lm_head"], format=self.format)
        for name, weight in quantized_weights(self.model).items():
            plain = self.twin.get_parameter(name).detach()
            assert relative_error(weight.dequantize(), plain) < MOST_ROUNDING, (name, self.log)
            plain.copy_(weight)

    def adapt(self):
        """It serves with the adapter, and then merges it or takes it off again."""
        experts = [n for n, p in self.twin.named_parameters() if p.dim() == 3]
        modules = self.random.sample(["q_proj", "k_proj", "v_proj", "o_proj"], 2)
        parameters = self.random.sample(experts, self.random.randint(0, len(experts)))
        config = LoraConfig(
            r=4, init_lora_weights=False, target_modules=modules, target_parameters=parameters
        )
        before, both = logits(self.model), (self.model, self.twin)
        model, twin = (get_peft_model(each, copy.deepcopy(config)) for each in both)
        set_peft_model_state_dict(model, get_peft_model_state_dict(twin))
        assert relative_error(logits(model), logits(twin)) < CAST_ERROR, self.log
        if self.random.random() < 0.7:
            safe = self.random.choice([False, True])
            self.model, self.twin = (
                each.merge_and_unload(safe_merge=safe) for each in (model, twin)
            )
        else:
            self.model, self.twin = model.unload(), twin.unload()
            assert_same_bits(logits(self.model), before, self.log)

    def shard(self):
        """On one rank; `test_distributed` has two. The gathered state replaces the model's."""
        store = dist.FileStore(str(self.folder / f"store{len(self.log)}"), 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            sharded = copy.deepcopy(self.model)
            for module in (*sharded.model.layers, sharded):
                fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
            self.check(sharded)
            state = sharded.state_dict()
            state = {n: t.to_local() if hasattr(t, "to_local") else t for n, t in state.items()}
        finally:
            dist.destroy_process_group()
        self._expect_no_change(lambda model: model.load_state_dict(state) and model)

    def move(self):
        def through_meta(model):
            empty = copy.deepcopy(model)
            for name in quantized_weights(empty):
                empty.get_submodule(name.rpartition(".")[0]).to("meta").to_empty(device="cpu")
            empty.load_state_dict(model.state_dict())
            return empty

        def through_float32(model):
            for name in quantized_weights(model):
                model.get_submodule(name.rpartition(".")[0]).float().bfloat16()
            return model

        self._expect_no_change(self.random.choice([through_meta, through_float32, copy.deepcopy]))

    def offload(self):
        model = accelerate.cpu_offload(copy.deepcopy(self.model), torch.device("cpu"))
        with torch.no_grad():
            actual = model(torch.arange(3, 43).view(2, 20)).logits.float()
        assert relative_error(actual, logits(self.twin)) < CAST_ERROR, self.log

    def pickle(self):
        def through_a_file(model):
            torch.save(model, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

        self._expect_no_change(through_a_file)

    def save_and_load(self):
        """Each save goes over the last, in the same folder."""
        held = {name: each.dequantize() for name, each in quantized_weights(self.model).items()}
        self.model.save_pretrained(folder := self.folder / "saved")
        is_quantized = "quantization_config" in (folder / "config.json").read_text()
        self.model = (octile.hf.from_pretrained if is_quantized else load_plain)(folder)
        for name, values in held.items():
            assert torch.equal(self.model.get_parameter(name), values), (name, self.log)

    def _expect_no_change(self, change):
        before = logits(self.model)
        self.model = change(self.model)
        assert_same_bits(logits(self.model), before, self.log)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_step_agrees_with_the_dequantized_twin(seed, tmp_path):
    walk = Walk(seed, tmp_path)
    walk.check()
    steps = ["convert", "move", "offload", "pickle", *2 * ["adapt", "save_and_load"]]
    steps += ["shard"] * (torch.__version__ >= "2.11")
    for step in walk.random.sample(steps, STEPS):
        walk.log.append(step)
        getattr(walk, step)()
        walk.check()

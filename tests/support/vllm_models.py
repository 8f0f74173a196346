"""Builds whole vLLM models without an engine, as one of several ranks that exchange nothing."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import torch


@contextlib.contextmanager
def engine_config(folder, rank=0, ranks=1, **settings):
    """Makes the config for the model in `folder` vLLM's current one."""
    from vllm import ModelRegistry
    from vllm import config as configs
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.torch_utils import set_default_torch_dtype

    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    # Given the class itself, vLLM starts no second interpreter to inspect it.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    settings |= {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"}
    parallel = configs.ParallelConfig(tensor_parallel_size=ranks, distributed_executor_backend="mp")
    config = configs.VllmConfig(
        model_config=EngineArgs(str(folder), **settings).create_model_config(),
        parallel_config=parallel,
        kernel_config=configs.KernelConfig(enable_jit_warmup=False),
    )
    with contextlib.ExitStack() as stack:
        for name in ("_WORLD", "_TP", "_ETP", "_EP", "_PP", "_DP", "_PCP", "_DCP"):
            own, size = (rank, ranks) if name in ("_WORLD", "_TP", "_ETP", "_EP") else (0, 1)
            group = mock.MagicMock(world_size=size, rank=own, rank_in_group=own, local_rank=0)
            group.device = config.device_config.device
            group.device_group.size.return_value = size
            group.device_group.rank.return_value = own
            stack.enter_context(mock.patch.object(parallel_state, name, group))
        stack.enter_context(configs.set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(torch.bfloat16))
        yield config

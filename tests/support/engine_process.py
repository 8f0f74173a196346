"""What a test asks of a vLLM engine, in that engine's process."""

import torch

from benchmarks.contenders import vllm_engine


def log_probabilities(folder, mode, environment):
    """Its kernels, 32 sequences, their log-probabilities, and whether one alone gets the same."""
    settings = {"max_model_len": 256, "max_num_batched_tokens": 2048}
    vllm_engine.start(folder, mode, environment, settings | {"kv_cache_memory_bytes": 2**27})
    prompts = torch.randint(3, 256, (32, 64), generator=torch.Generator().manual_seed(0)).tolist()

    def run(prompts):
        sequences, values = [], []
        for result in vllm_engine.generate(prompts, 32, logprobs=0, prompt_logprobs=0):
            sequences.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
            steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            values.append(
                [s[token].logprob for s, token in zip(steps, sequences[-1][1:], strict=True)]
            )
        return torch.tensor(sequences), torch.tensor(values)

    tokens, values = run(prompts)
    return vllm_engine.kernels(), tokens, values, torch.equal(run(prompts[:1])[1], values[:1])

"""Runs TRL's AsyncGRPOTrainer on a CPU: `python -m tests.support.async_grpo URL MODEL OUTPUT`.

Torch's attention stands in for FlashAttention 3. All that talks to the server is TRL's own, unchanged.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.functional import scaled_dot_product_attention
from trl.trainer import async_grpo_trainer
from trl.trainer.async_grpo_config import AsyncGRPOConfig

STEPS = 4


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def main(url, model, output):
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # it asks CUDA, for one logged figure
    config = AsyncGRPOConfig(
        output,
        vllm_server_base_url=url,
        vllm_server_timeout=120,
        max_steps=STEPS,
        max_staleness=1,
        weight_sync_steps=1,
        num_generations=4,
        max_completion_length=8,
        max_concurrent_rollouts=8,
        temperature=0.7,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = async_grpo_trainer.AsyncGRPOTrainer(
        model,
        reward_funcs=even_tokens,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Say {n}."}] for n in range(64)]}),
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"]),
    )
    trainer.train()
    Path(output, "log.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main(*sys.argv[1:])

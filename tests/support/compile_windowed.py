"""Compiles and launches what Gemma 4 and gpt-oss add to the kernels, at their sizes, for an absent GPU.

`python -m tests.support.compile_windowed CAPABILITY` prints their machine code's description, as JSON.
"""

import json
import sys

import torch

from gpu_executor.core.runner.hardware import Hardware
from loradock_kernels import tuning
from loradock_kernels.activation import Gating
from loradock_kernels.backends import TritonOps
from loradock_kernels.contexts import Contexts
from loradock_kernels.norm import Norm, Update
from loradock_kernels.rope import HeadForm, LayerCache
from tests.support.absent import TOKENS, adapted, floats, ints, tensor
from tests.support.launcher import absent_gpu
from tests.support.machine_code import describe


def launch_all(ops, async_mma):
    def attend(heads, kv_heads, dim, window, form, norm=None, sinks=None):
        cache = LayerCache(tensor(64, kv_heads, dim), tensor(64, kv_heads, dim))
        qkv = adapted((heads + form.kv_parts * kv_heads) * dim)
        q = ops.rope(qkv, ints(TOKENS), ints(TOKENS), form, norm, norm, cache, torch.bfloat16)
        settings = tuning.attention(False, heads, kv_heads, 2 * dim, async_mma)
        ops.attention(q, cache, Contexts(ints(8, 4), ints(64, 2), ints(TOKENS, 2), ints(4), settings, window), 1, sinks)

    global_form = HeadForm(floats(64, 128), spread=True, kv_parts=1, value_eps=1e-6)
    attend(32, 4, 512, 0, global_form, Norm(tensor(512), 1e-6))
    attend(64, 8, 64, 128, HeadForm(floats(64, 64), query_scales=floats(64)), sinks=floats(64))
    norm = Norm(tensor(5376), 1e-6)
    ops.add_norm(tensor(TOKENS, 5376), Update(adapted(5376), norm=norm, scale=floats(1)), norm)
    ops.activate(adapted(2 * 21504), Gating("gelu"), torch.bfloat16)
    by_expert = adapted(2 * 2880)._replace(bias=tensor(32, 2 * 2880), experts=ints(TOKENS))
    ops.activate(by_expert, Gating(limit=7.0, slope=1.702), torch.bfloat16)
    ops.cap_logits(tensor(TOKENS, 262400), 30.0)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    with absent_gpu(capability) as gpu:
        launch_all(TritonOps(), Hardware.card(torch.device("meta"), "absent", divmod(capability, 10)).chip.async_mma)
    print(json.dumps(describe([kernel for kernel, _ in gpu.launches])))

"""Computes what the decoder does differently for image tokens: RoPE on three axes, and attention in both ways.

Both are plain torch. Only steps that prefill an image come here, and the tower has taken far longer just before.
"""

import torch
from torch import Tensor
from torch.nn import functional

from gpu_executor.core.model.batch import AttentionInputs, ImageRun
from loradock_kernels.attention import read_cache_torch
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import PAGE_TOKENS


def angles_on_three_axes(table: Tensor, positions: Tensor, sections: tuple[int, ...]) -> Tensor:
    """Returns a table like RoPE's with a row for each token, whose frequencies each follow one axis of `positions`."""
    frequency = torch.arange(table.shape[1], device=table.device) % (table.shape[1] // 2)
    axis = frequency % 3
    axis *= frequency < 3 * torch.where(axis == 1, sections[1], sections[2])
    return table.gather(0, positions[axis].T.long()).contiguous()


def attend_both_ways(
    q: Tensor, cache: LayerCache, inputs: AttentionInputs, run: ImageRun, scale: float, is_bounded: bool
) -> Tensor:
    """Returns attention's output for a run whose tokens see all of the run too: [tokens, heads * head_dim].

    With `is_bounded`, a token sees none of the run that lies further back than the window.
    """
    window = inputs.contexts.window
    end = run.position + run.tokens
    oldest = max(run.position + 1 - window, 0) if window else 0
    at = torch.arange(oldest, end, device=q.device)
    table_start = run.window_table_start if inputs.slides else run.table_start
    kv_indices = inputs.contexts.pages[table_start + at // PAGE_TOKENS].long() * PAGE_TOKENS + at % PAGE_TOKENS
    keys = read_cache_torch(cache.k, cache.k_scales, kv_indices).to(q.dtype).transpose(0, 1)
    values = read_cache_torch(cache.v, cache.v_scales, kv_indices).to(q.dtype).transpose(0, 1)

    # The heads that share a KV head become more queries of that head, which every kernel of torch's can take.
    _, heads, dim = q.shape
    queries = q[run.first : run.first + run.tokens].transpose(0, 1).reshape(len(keys), -1, dim)
    visible = None
    if window:
        visible = at > at[-run.tokens :, None] - window
        visible = (visible if is_bounded else visible | (at >= run.position)).repeat(heads // len(keys), 1)
    out = functional.scaled_dot_product_attention(queries[None], keys[None], values[None], visible, scale=scale)
    return out.reshape(heads, run.tokens, dim).transpose(0, 1).flatten(1)

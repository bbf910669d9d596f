"""A piece of a prompt, as the device takes it. After a preemption, the answer so far is part of the prompt."""

from gpu_executor.core.runner.step import Chunk, History
from gpu_executor.core.scheduler.request import Request
from loradock_kernels.table import NO_SLOT


def next_chunk(request: Request, limit: int) -> Chunk:
    """From its first token that is not scheduled, up to `limit` at most. It has one slot, and may be empty."""
    tokens = request.tokens
    position = request.num_scheduled_tokens
    is_adapted = position >= request.adapter_from
    end = min(limit, len(tokens) if is_adapted else request.adapter_from)
    sampling = request.sampling if end == len(tokens) else None
    history = None
    if sampling and sampling.penalizes:
        history = History(tokens[: request.prompt_length], tokens[request.prompt_length :])
    return Chunk(
        slot=request.slot.index if request.slot and is_adapted else NO_SLOT,
        row=request.row,
        position=position,
        ids=tokens[position:end],
        pages=request.pages,
        sampling=sampling,
        history=history,
        targets=() if request.prompt_logprobs is None else tokens[position + 1 : end + 1],
        target_candidates=request.sampling.prompt_top_logprobs,
        window_pages=request.window_pages,
        rope_offset=request.rope_offset,
    )

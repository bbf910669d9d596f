"""Cuts the KV cache's memory into pages: those of layers that see everything, and those of layers with a window."""

from typing import NamedTuple

from gpu_executor.core.runner.step import pages_for, window_pages_for
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.description import Attention, Model
from loradock.settings import format_bytes
from loradock_kernels.tuning import PAGE_TOKENS

# A KV cache of default size holds at most this many full batches of full contexts. The spare is for cached prefixes.
_KV_BATCHES = 2
_SCALE_BYTES = 4  # of each head in an FP8 KV cache


class KvPlan(NamedTuple):
    """The fields are those of `EngineLimits`."""

    max_model_len: int
    kv_pages: int
    window: int = 0
    window_pages: int = 0
    all_layers_slide: bool = False


def plan_kv(settings: RuntimeSettings, model: Model, itemsize: int, size: int, length: int, step_tokens: int) -> KvPlan:
    """`length` is the longest context wanted. Unless the settings ask for it, it is cut to what fits in `size`."""
    owners = [attention for attention in model.attentions if attention.kv_layer is None]
    window = max(attention.window for attention in owners)
    page_bytes = sum(_page_bytes(settings, attention, itemsize) for attention in owners)
    window_bytes = sum(_page_bytes(settings, attention, itemsize) for attention in owners if attention.window == window)
    full_bytes = page_bytes - window_bytes
    one_window = window_pages_for(window)
    full_batches = _KV_BATCHES * settings.max_batch * pages_for(length)
    pages = size // page_bytes

    needed = pages_for(settings.max_model_len or 1)
    needed_bytes = needed * full_bytes + (min(needed, one_window) if window else needed) * window_bytes
    if size < needed_bytes:
        raise FailedPrecondition(
            f"One request of {settings.max_model_len or PAGE_TOKENS} tokens needs {format_bytes(needed_bytes)} "
            f"of KV cache, and there is {format_bytes(size)}. Lower --max-model-len, or raise --kv-cache-size."
        )
    if not window or min(pages, pages_for(length)) < one_window:  # no page would ever fall behind it
        if settings.kv_cache_size is None:
            pages = min(pages, full_batches)
        return KvPlan(min(length, pages * PAGE_TOKENS), pages)

    full_windows = _KV_BATCHES * (settings.max_batch * one_window + pages_for(step_tokens))
    if not full_bytes:
        window_pages = min(pages, full_windows) if settings.kv_cache_size is None else pages
        return KvPlan(length, full_batches, window, window_pages, all_layers_slide=True)

    # Short requests need as many pages of each kind. The window's make room for one long request, but for a length
    # that nobody has asked for, only a quarter of them do.
    window_pages = min(pages, full_windows)
    fewest = one_window if settings.max_model_len else max(window_pages * 3 // 4, one_window)
    beside_longest = (size - pages_for(length) * full_bytes) // window_bytes
    window_pages = max(min(window_pages, beside_longest), fewest)
    pages = (size - window_pages * window_bytes) // full_bytes
    if settings.kv_cache_size is None:
        pages = min(pages, full_batches)
    return KvPlan(min(length, pages * PAGE_TOKENS), pages, window, window_pages)


def _page_bytes(settings: RuntimeSettings, attention: Attention, itemsize: int) -> int:
    """Of one layer's keys and values."""
    fp8 = settings.kv_cache_dtype == "fp8"
    head_bytes = attention.head_dim + _SCALE_BYTES if fp8 else attention.head_dim * itemsize
    return 2 * PAGE_TOKENS * attention.kv_heads * head_bytes

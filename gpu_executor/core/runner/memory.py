"""Divides the device's memory among weights, activations, adapters, states and KV pages, before any is taken."""

import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

from gpu_executor.core.runner.caches import state_bytes
from gpu_executor.core.runner.step import SPARE_STATES, EngineLimits, pages_for, window_pages_for
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.description import Attention, DeltaNet, Dense, Experts, Layer, Model
from loradock.settings import GIB, format_bytes
from loradock_kernels import table
from loradock_kernels.tuning import PAGE_TOKENS, WIDENED_VALUES

_CPU_CACHE_BYTES = 2 * GIB  # for the pool and for the KV cache; pages that are never touched cost nothing
_LARGEST_POOL = (2**31 - 1) * table.UNIT
_FP32_BYTES = 4
_LOGIT_COPIES = 10  # about so many of the vocabulary, in fp32, for each request's logits and penalties
_SPARE_LOGIT_COPIES = 2  # for the rows beyond those, which take neither penalties nor the likeliest tokens
_MOST_SPARE_SAMPLES = 192  # beyond about 256 tokens, a step's time on an H100 grows with each
_FEWEST_SPARE_SAMPLES = 32
_TOKENS_FOR_EACH_SPARE = 32  # of a step's budget
_CPU_STEP_TOKENS = 512
# The last is still bound by arithmetic and not by reading weights, so a short step costs a prefill little speed.
_GPU_STEP_TOKENS = (8192, 4096, 2048, 1024)
_STEP_FRACTION = 0.2  # of what the weights leave; the rest does more good as context and adapters
# A KV cache of default size holds at most this many full batches of full contexts. The spare is for cached prefixes.
_KV_BATCHES = 2
_SAVED_BATCHES = 3  # by default at most so many saved states for each request of a full batch
_LIVE_FOR_EACH_SAVED = 5  # at most, when states are scarce
_SCALE_BYTES = 4  # of each head in an FP8 KV cache


@dataclass(frozen=True)
class ModelNeeds:
    model: Model  # the largest shard
    max_positions: int
    itemsize: int
    weight_bytes: int


def plan_memory(
    settings: RuntimeSettings, needs: ModelNeeds, gpu: bool, free: int, overhead: int = 0
) -> tuple[EngineLimits, int]:
    """Returns the engine's limits and the pool's size, or refuses with the figures and the flag to change.

    `overhead` is what graphs, loaded kernels and the libraries' workspaces take, once that has been measured.
    """
    if (settings.max_model_len or 0) > needs.max_positions:
        raise FailedPrecondition(
            f"--max-model-len {settings.max_model_len} is beyond the model's limit of {needs.max_positions} tokens."
        )
    usable = int(free * settings.gpu_memory_fraction) if gpu else free
    step_tokens = settings.max_step_tokens or _CPU_STEP_TOKENS
    if gpu and settings.max_step_tokens is None:
        step_tokens = _gpu_step_tokens(settings, needs, usable - needs.weight_bytes)
    scratch = WIDENED_VALUES * needs.itemsize if gpu else 0  # for a widened matrix, or the keys that cuDNN reads
    working = _activation_bytes(settings, needs, step_tokens) + scratch + overhead
    left = usable - needs.weight_bytes - working
    pool = settings.pool_size or (left // 4 if gpu else min(left // 4, _CPU_CACHE_BYTES))
    state_size = state_bytes(needs.model.delta_nets)
    states = _count_states(settings, state_size, left - pool, gpu) if state_size else 0
    left -= states * state_size
    kv = settings.kv_cache_size or (left - pool if gpu else min(left - pool, _CPU_CACHE_BYTES))
    if min(pool, kv) <= 0 or pool + kv > left:
        asked = (settings.pool_size or 0) + (settings.kv_cache_size or 0)
        of_states = f" {states} recurrent states take {format_bytes(states * state_size)} more (--state-cache-size)."
        weights = "its weights" if needs.model.ranks == 1 else f"the weights of each of {needs.model.ranks} ranks"
        narrower = "--quantization fp8 or nf4-experts" if needs.model.expert_layers else "--quantization fp8 or nf4"
        others = f"{narrower}, a higher --gpu-memory-fraction, or more GPUs with --tensor-parallel"
        raise FailedPrecondition(
            f"The model does not fit: {weights} take {format_bytes(needs.weight_bytes)}, a step "
            f"{format_bytes(working)}, and --pool-size and --kv-cache-size ask for {format_bytes(asked)}, but the "
            f"{'GPU' if gpu else 'machine'} has {format_bytes(usable)} to use. Lower those two or --max-step-tokens, "
            f"or use {others if gpu else narrower.replace('fp8', 'int8')}."
            f"{of_states if states else ''}"
        )

    length = settings.max_model_len or needs.max_positions
    pages = plan_kv(settings, needs.model, needs.itemsize, kv, length, step_tokens)
    switch = needs.model.attentions[0].rotary.switch
    limits = EngineLimits(
        min(settings.max_batch, _most_live(states)) if states else settings.max_batch,
        settings.max_slots,
        step_tokens,
        rope_switch=switch if switch < pages.max_model_len else 0,
        states=states,
        spare_samples=_spare_samples(settings, needs, step_tokens),
        **pages._asdict(),
    )
    pool_units = max(min(pool, _LARGEST_POOL) // table.UNIT, 1)
    return limits, pool_units * table.UNIT


def _count_states(settings: RuntimeSettings, size: int, left: int, gpu: bool) -> int:
    """Returns how many states to keep. `left` is the memory that they share with the KV cache."""
    fewest = 1 + SPARE_STATES
    if settings.state_cache_size is not None:
        if settings.state_cache_size < fewest * size:
            needed = f"{format_bytes(fewest * size)}, for {fewest} recurrent states"
            raise FailedPrecondition(f"--state-cache-size must be at least {needed}.")
        return settings.state_cache_size // size
    saved = _SAVED_BATCHES * settings.max_batch if settings.prefix_cache else 0
    saved = saved if gpu else min(saved, _CPU_CACHE_BYTES // size)
    wanted = settings.max_batch + max(saved, math.ceil(settings.max_batch / _LIVE_FOR_EACH_SAVED), SPARE_STATES)
    room = left - settings.kv_cache_size if settings.kv_cache_size else left // 2
    return max(min(wanted, room // size), fewest)


def _most_live(states: int) -> int:
    """Returns how many requests may run at once, so that even a full batch leaves some states for saving."""
    return states - max(states // (_LIVE_FOR_EACH_SAVED + 1), SPARE_STATES)


def _gpu_step_tokens(settings: RuntimeSettings, needs: ModelNeeds, left: int) -> int:
    for tokens in _GPU_STEP_TOKENS:
        if _activation_bytes(settings, needs, tokens) <= _STEP_FRACTION * left:
            break
    return tokens


def _activation_bytes(settings: RuntimeSettings, needs: ModelNeeds, step_tokens: int) -> int:
    """Returns a generous estimate. The largest step runs once at start, so a wrong one shows then, not under load."""
    token = max(_token_bytes(settings, layer, needs) for layer in needs.model.layers)
    spare_samples = _spare_samples(settings, needs, step_tokens)
    logit_rows = _LOGIT_COPIES * settings.max_batch + _SPARE_LOGIT_COPIES * spare_samples
    return step_tokens * token + logit_rows * settings.max_vocab_size(needs.model.vocab_size) * _FP32_BYTES


def _spare_samples(settings: RuntimeSettings, needs: ModelNeeds, step_tokens: int) -> int:
    """Returns how many drafted tokens a full batch may have. A card with no room for long steps gets few."""
    if not settings.speculation or settings.max_vocab_size(needs.model.vocab_size) > sys.maxunicode:
        return 0  # the drafter holds each token as a character
    return min(max(step_tokens // _TOKENS_FOR_EACH_SPARE, _FEWEST_SPARE_SAMPLES), _MOST_SPARE_SAMPLES)


def _token_bytes(settings: RuntimeSettings, layer: Layer, needs: ModelNeeds) -> int:
    """Returns the bytes that one token takes on its way through one layer."""
    fanout = 1
    mlp = 0
    for block in layer.feed_forwards:
        match block:
            case Dense():
                mlp += block.down.shape[-1]
            case Experts():
                fanout = max(block.per_token, 1)
                mlp += fanout * block.down.shape[-1]
                mlp += block.shared.dense.down.shape[-1] if block.shared else 0
    mixer = sum(layer.mixer.qkv.widths)
    if isinstance(layer.mixer, DeltaNet):
        mixer += sum(layer.mixer.gate.widths)
    values = 7 * mlp + 4 * mixer + (4 + 3 * fanout) * needs.model.hidden_size
    if needs.model.layer_embedding:
        values += 5 * needs.model.layer_embedding.table.shape[1]
    adapter_sums = 3 * fanout * settings.max_rank
    return values * needs.itemsize + adapter_sums * _FP32_BYTES


class KvPlan(NamedTuple):
    """The sizes of the KV cache. The fields are those of `EngineLimits`."""

    max_model_len: int
    kv_pages: int
    window: int = 0
    window_pages: int = 0
    all_layers_slide: bool = False


def plan_kv(settings: RuntimeSettings, model: Model, itemsize: int, size: int, length: int, step_tokens: int) -> KvPlan:
    """Divides `size` bytes into the pages of layers that see everything, and those of layers with a window.

    `length` is the longest context wanted. Unless the settings ask for it, it is cut to what fits.
    """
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
    """Returns the size of one page of a layer's keys and values."""
    fp8 = settings.kv_cache_dtype == "fp8"
    head_bytes = attention.head_dim + _SCALE_BYTES if fp8 else attention.head_dim * itemsize
    return 2 * PAGE_TOKENS * attention.kv_heads * head_bytes

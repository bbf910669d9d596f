"""Shares the device's memory out between weights, activations, adapters, states and KV pages, before any is taken."""

from dataclasses import dataclass

from gpu_executor.core.runner.kv_plan import plan_kv
from gpu_executor.core.runner.states import state_bytes
from gpu_executor.core.runner.step import EngineLimits
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.description import DeltaNet, Dense, Experts, Layer, Model
from loradock.settings import GIB, format_bytes
from loradock_kernels import table
from loradock_kernels.tuning import WIDENED_VALUES

_CPU_SHARE = 2 * GIB  # for the pool and for the KV cache; pages that are never touched cost nothing
_LARGEST_POOL = (2**31 - 1) * table.UNIT
_FP32_BYTES = 4
_LOGIT_COPIES = 10  # about so many of the vocabulary, in fp32, for each request's logits and penalties
_CPU_STEP_TOKENS = 512
# The last is still bound by arithmetic and not by reading weights, so a short step costs prompts little speed.
_GPU_STEP_TOKENS = (8192, 4096, 2048, 1024)
_STEP_SHARE = 0.2  # of what the weights leave; the rest does more good as context and adapters


@dataclass(frozen=True)
class ModelNeeds:
    shape: Model
    max_positions: int
    itemsize: int
    weight_bytes: int


def plan_memory(
    settings: RuntimeSettings, model: ModelNeeds, gpu: bool, free: int, overhead: int = 0
) -> tuple[EngineLimits, int]:
    """Returns the engine's limits and the pool's size, or refuses with the figures and the flag to change.

    `overhead` is what graphs, loaded kernels and the libraries' workspaces take, once that has been measured.
    """
    if (settings.max_model_len or 0) > model.max_positions:
        raise FailedPrecondition(
            f"--max-model-len {settings.max_model_len} is beyond the model's limit of {model.max_positions} tokens."
        )
    usable = int(free * settings.gpu_memory_fraction) if gpu else free
    states = settings.max_batch * state_bytes(model.shape.delta_nets)
    step_tokens = settings.max_step_tokens or _CPU_STEP_TOKENS
    if gpu and settings.max_step_tokens is None:
        step_tokens = _gpu_step_tokens(settings, model, usable - model.weight_bytes - states)
    scratch = WIDENED_VALUES * model.itemsize if gpu else 0  # for a widened matrix, or the keys that cuDNN reads
    working = _activation_bytes(settings, model, step_tokens) + scratch + overhead
    left = usable - model.weight_bytes - states - working
    pool = settings.pool_size or (left // 4 if gpu else min(left // 4, _CPU_SHARE))
    kv = settings.kv_cache_size or (left - pool if gpu else min(left - pool, _CPU_SHARE))
    if min(pool, kv) <= 0 or pool + kv > left:
        asked = (settings.pool_size or 0) + (settings.kv_cache_size or 0)
        of_states = f" The requests' recurrent states take {format_bytes(states)} more: lower --max-batch."
        weights = "its weights" if model.shape.ranks == 1 else f"the weights of each of {model.shape.ranks} ranks"
        narrower = "--quantization fp8 or nf4-experts" if model.shape.expert_layers else "--quantization fp8 or nf4"
        others = f"{narrower}, a higher --gpu-memory-fraction, or more GPUs with --tensor-parallel"
        raise FailedPrecondition(
            f"The model does not fit: {weights} take {format_bytes(model.weight_bytes)}, a step "
            f"{format_bytes(working)}, and --pool-size and --kv-cache-size ask for {format_bytes(asked)}, but the "
            f"{'GPU' if gpu else 'machine'} has {format_bytes(usable)} to use. Lower those two or --max-step-tokens, "
            f"or use {others if gpu else '--dtype bfloat16'}."
            f"{of_states if states else ''}"
        )

    length = settings.max_model_len or model.max_positions
    pages = plan_kv(settings, model.shape, model.itemsize, kv, length, step_tokens)
    switch = model.shape.attentions[0].rotary.switch
    limits = EngineLimits(
        settings.max_batch,
        settings.max_slots,
        step_tokens,
        rope_switch=switch if switch < pages.max_model_len else 0,
        **pages._asdict(),
    )
    pool_units = max(min(pool, _LARGEST_POOL) // table.UNIT, 1)
    return limits, pool_units * table.UNIT


def _gpu_step_tokens(settings: RuntimeSettings, model: ModelNeeds, left: int) -> int:
    for tokens in _GPU_STEP_TOKENS:
        if _activation_bytes(settings, model, tokens) <= _STEP_SHARE * left:
            break
    return tokens


def _activation_bytes(settings: RuntimeSettings, model: ModelNeeds, step_tokens: int) -> int:
    """A generous estimate. The largest step runs once at start, so a wrong one shows then and not under load."""
    token = max(_token_bytes(settings, layer, model) for layer in model.shape.layers)
    request = _LOGIT_COPIES * settings.max_vocab_size(model.shape.vocab_size) * _FP32_BYTES
    return step_tokens * token + settings.max_batch * request


def _token_bytes(settings: RuntimeSettings, layer: Layer, model: ModelNeeds) -> int:
    """What one token takes on its way through one layer."""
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
    values = 7 * mlp + 4 * mixer + (4 + 3 * fanout) * model.shape.hidden_size
    if model.shape.layer_embedding:
        values += 5 * model.shape.layer_embedding.table.shape[1]
    adapter_sums = 3 * fanout * settings.max_rank
    return values * model.itemsize + adapter_sums * _FP32_BYTES

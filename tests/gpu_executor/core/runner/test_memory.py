import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_executor.core.model.config import read_config
from gpu_executor.core.model.linear import Precision
from gpu_executor.core.model.loading.checkpoint import Checkpoint
from gpu_executor.core.model.loading.weights import load_weights, weight_bytes
from gpu_executor.core.runner import memory
from gpu_executor.core.runner.memory import ModelNeeds
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model.tying import vocabulary_tensors
from loradock.model_files import ModelFiles
from loradock.settings import GIB, MIB
from testkit.shapes import GEMMA3_27B, LLAMA_8B, LLAMA_70B, QWEN3_5_9B, QWEN3_32B, write_config

MODEL = ModelNeeds(describe(LLAMA_8B), 131072, 2, 15 * GIB)
PAGE_BYTES = 16 * 2 * 32 * 1024 * 2

# With the scratch memory that the plan adds, graphs and kernels are taken to need 1 GiB.
plan_memory = partial(memory.plan_memory, overhead=896 * MIB)


def plan(free, **settings):
    return plan_memory(RuntimeSettings(model="8B", **settings), MODEL, gpu=True, free=free)


def test_defaults_on_an_80_gb_card_hold_64_adapters_and_a_full_context():
    limits, pool = plan(79 * GIB)
    assert pool > 64 * 85e6 and limits.max_model_len == 131072
    assert MODEL.weight_bytes + pool + limits.kv_pages * PAGE_BYTES < 0.92 * 79 * GIB


# What CUDA reports as free once torch has started: an L4 or A10G, an RTX 4090, an L40S, an H100.
@pytest.mark.parametrize(
    ("free", "context", "adapters", "step_tokens"),
    [(21.7, 16384, 8, 2048), (23.2, 24576, 12, 2048), (44, 131072, 64, 8192), (78.6, 131072, 64, 8192)],
)
def test_with_no_flags_an_8b_model_gets_a_useful_context_and_pool(free, context, adapters, step_tokens):
    limits, pool = plan(int(free * GIB))
    assert limits.max_model_len >= context
    assert limits.kv_pages * 16 >= limits.max_model_len
    assert pool >= adapters * 84e6
    assert limits.max_step_tokens >= step_tokens
    assert MODEL.weight_bytes + pool + limits.kv_pages * PAGE_BYTES < 0.92 * free * GIB - GIB


def test_on_a_small_card_the_length_limit_is_what_the_cache_holds_and_fp8_nearly_doubles_it():
    limits, _ = plan(23 * GIB)
    assert 8192 < limits.max_model_len == limits.kv_pages * 16 < 131072
    assert 1.9 < plan(23 * GIB, kv_cache_dtype="fp8")[0].max_model_len / limits.max_model_len < 2


def test_with_a_window_a_full_context_takes_pages_only_in_the_layers_that_see_it_all():
    gemma = ModelNeeds(describe(GEMMA3_27B), 131072, 2, 51 * GIB)
    limits, pool = plan_memory(RuntimeSettings(model="27B", max_model_len=131072), gemma, gpu=True, free=79 * GIB)
    layer_page = 16 * 2 * 16 * 128 * 2
    taken = (10 * limits.kv_pages + 52 * limits.window_pages) * layer_page
    assert limits.window == 1024 and limits.kv_pages * 16 >= 131072
    assert gemma.weight_bytes + pool + taken < 0.92 * 79 * GIB < gemma.weight_bytes + 62 * 8192 * layer_page


@pytest.mark.parametrize("size", [8 * MIB, 500 * MIB, 600 * MIB, 2 * GIB, 20 * GIB])
@pytest.mark.parametrize("config", [GEMMA3_27B, LLAMA_8B | {"model_type": "mistral", "sliding_window": 4096}])
def test_both_kinds_of_page_stay_within_the_cache_and_hold_the_longest_request(config, size):
    shape = describe(config)
    settings = RuntimeSettings(model="any", kv_cache_size=size)
    limits, _ = plan_memory(settings, ModelNeeds(shape, 131072, 2, 0), gpu=True, free=79 * GIB)
    taken = 0
    for layer in shape.attentions:
        slides = limits.slides(layer.window)
        pages = limits.window_pages if slides else limits.kv_pages
        assert pages * 16 >= (layer.window + 32 if slides else limits.max_model_len)
        taken += pages * 16 * 2 * layer.kv_heads * layer.head_dim * 2
    assert 0.9 * size < taken <= size


STATE_BYTES = 24 * (32 * 128 * 128 + 3 * 8192) * 4


@pytest.fixture
def plan_hybrid(tmp_path):
    config = read_config(ModelFiles(write_config(tmp_path, QWEN3_5_9B)))
    needs = ModelNeeds(config.model, 262144, 2, weight_bytes(config, Precision(torch.bfloat16, False, False), False))

    def plan_hybrid(free, **settings):
        limits, pool = plan_memory(RuntimeSettings(model="9B", **settings), needs, gpu=True, free=int(free * GIB))
        taken = needs.weight_bytes + pool + limits.kv_pages * 16 * 2 * 8 * 4 * 256 * 2 + limits.states * STATE_BYTES
        assert taken < 0.92 * free * GIB - GIB
        return limits

    return plan_hybrid


@pytest.mark.parametrize(("free", "requests", "context"), [(21.7, 8, 16000), (23.2, 16, 24576), (78.6, 64, 262144)])
def test_with_no_flags_qwen3_5_9b_runs_several_requests_and_saves_states(free, requests, context, plan_hybrid):
    limits = plan_hybrid(free)
    assert requests <= limits.max_batch <= limits.states - 2 and limits.max_model_len >= context


def test_states_have_a_budget_of_their_own(plan_hybrid):
    assert plan_hybrid(79).states == 256 and plan_hybrid(79, prefix_cache=False).states == 77
    small = plan_hybrid(79, state_cache_size=12 * STATE_BYTES)
    assert (small.states, small.max_batch) == (12, 10)
    with pytest.raises(FailedPrecondition, match=r"--state-cache-size must be at least 15.*MiB"):
        plan_hybrid(79, state_cache_size=100 * MIB)
    with pytest.raises(FailedPrecondition, match=r"recurrent states take 5 ?GiB more \(--state-cache-size\)"):
        plan_hybrid(21.7, state_cache_size=5 * GIB)


class PeakMemory(TorchDispatchMode):
    """Adds up the tensors on the meta device, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            storage = result.untyped_storage()
            if not hasattr(storage, "counted"):
                storage.counted = weakref.finalize(storage, self._add, -storage.nbytes())
                self._add(storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


class MappedCheckpoint(Checkpoint):
    """Its tensors lie in host memory, as those of a mapped file do, and take none."""

    def tensor(self, name, *shape):
        return torch.zeros((), dtype=torch.bfloat16).expand(shape)


def test_a_70b_model_in_fp8_is_planned_on_80_gb_and_loads_in_little_more_than_its_size(tmp_path):
    precision = Precision(torch.bfloat16, keep_fp8=True, quantize=True)
    config = read_config(ModelFiles(write_config(tmp_path, LLAMA_70B)))
    needs = ModelNeeds(config.model, 131072, 2, weight_bytes(config, precision, tied=False))
    limits, pool = plan_memory(RuntimeSettings(model="70B", quantization="fp8"), needs, gpu=True, free=int(78.6 * GIB))
    assert limits.max_model_len >= 4096
    assert pool >= 415e6  # a rank-16 adapter in bf16

    config = read_config(ModelFiles(write_config(tmp_path, LLAMA_70B | {"num_hidden_layers": 1})))
    checkpoint = MappedCheckpoint((), None)
    vocabulary = vocabulary_tensors(config.model, checkpoint)
    with PeakMemory() as taken:
        weights = load_weights(checkpoint, config.model, vocabulary, precision, torch.device("meta"))
    assert weights.linears["layers.0.gate_proj"].fp8
    assert taken.now == pytest.approx(weight_bytes(config, precision, tied=False), rel=1e-3)
    assert taken.peak - taken.now < 200 * MIB


@pytest.mark.parametrize("stored", [None, {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}], ids=str)
@pytest.mark.parametrize(("free", "settings"), [(23.2, {}), (21.7, {"gpu_memory_fraction": 0.98})], ids=["4090", "L4"])
def test_a_32b_model_in_four_bits_is_planned_on_24_gb(stored, free, settings, tmp_path):
    precision = Precision(torch.bfloat16, keep_fp8=True, quantize=False, keep_four_bit=True, nf4=stored is None)
    config = read_config(ModelFiles(write_config(tmp_path, QWEN3_32B | {"quantization_config": stored})))
    needs = ModelNeeds(config.model, 40960, 2, weight_bytes(config, precision, tied=False))
    limits, pool = plan_memory(RuntimeSettings(model="32B", **settings), needs, gpu=True, free=int(free * GIB))
    assert limits.max_model_len >= 3072
    assert pool >= 269e6  # a rank-16 adapter in bf16


def test_quantising_to_nf4_takes_little_more_than_the_result(tmp_path):
    precision = Precision(torch.bfloat16, keep_fp8=True, quantize=False, keep_four_bit=True, nf4=True)
    config = read_config(ModelFiles(write_config(tmp_path, QWEN3_32B | {"num_hidden_layers": 1})))
    checkpoint = MappedCheckpoint((), None)
    vocabulary = vocabulary_tensors(config.model, checkpoint)
    with PeakMemory() as taken:
        weights = load_weights(checkpoint, config.model, vocabulary, precision, torch.device("meta"))
    assert weights.linears["layers.0.gate_proj"].matrices.span == 64
    assert taken.now == pytest.approx(weight_bytes(config, precision, tied=False), rel=1e-3)
    assert taken.peak - taken.now < 200 * MIB


@pytest.mark.parametrize(
    ("free", "settings", "message"),
    [
        (16, {}, r"weights take 15.*GiB.*--quantization fp8"),
        (40, {"pool_size": 30 * GIB}, r"--pool-size .* ask for 30.*GiB"),
        (23, {"max_model_len": 100_000}, r"100000 tokens needs 12.*GiB.*--max-model-len"),
        (79, {"max_model_len": 200_000}, r"--max-model-len 200000 .* 131072"),
    ],
)
def test_what_does_not_fit_is_refused_with_figures_and_flag(free, settings, message):
    with pytest.raises(FailedPrecondition, match=message):
        plan(free * GIB, **settings)

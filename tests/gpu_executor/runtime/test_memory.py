import pytest

from gpu_executor.runtime.memory import ModelNeeds, plan_memory
from gpu_executor.runtime.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.settings import GIB
from loradock.shapes import ModelShape
from tests.support.shapes import LLAMA_8B

MODEL = ModelNeeds(ModelShape.from_config(LLAMA_8B), 131072, 0, 2, 15 * GIB)
PAGE_BYTES = 16 * 2 * 32 * 1024 * 2


def plan(free, **settings):
    return plan_memory(RuntimeSettings(model="8B", **settings), MODEL, gpu=True, free=free)


def test_defaults_on_an_80_gb_card_hold_64_adapters_and_a_full_context():
    limits, pool = plan(79 * GIB)
    assert pool > 64 * 85e6 and limits.max_model_len == 131072
    assert MODEL.weight_bytes + pool + limits.kv_pages * PAGE_BYTES < 0.92 * 79 * GIB


def test_on_a_small_card_the_length_limit_is_what_the_cache_holds():
    limits, _ = plan(23 * GIB)
    assert 8192 < limits.max_model_len == limits.kv_pages * 16 < 131072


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

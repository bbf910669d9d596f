"""The store's word on what an executor can serve, against the executor's own loader."""

from dataclasses import replace

import pytest

from adapter_store.reading.base_model import BaseModel
from adapter_store.servable import find_obstacle
from adapter_store.validation import PackOptions, pack
from loradock.errors import FailedPrecondition
from loradock.executor_limits import ExecutorLimits
from loradock.formats.device_adapter import DeviceAdapterMaker, DeviceTarget
from loradock.formats.packed import map_packed
from testkit.odd_adapters import adapter_files
from tests.support.resized import make_resized_adapter


class Trial:
    def __init__(self, base, source, folder, **options):
        self.model = BaseModel.open(str(base)).model
        self.path = folder / "packed"
        pack(adapter_files(source), str(base), self.path, PackOptions(**options))
        self.target = DeviceTarget(self.model, "bfloat16", True, 256, 320)

    def device_adapter(self, ranks=1, **changes):
        return DeviceAdapterMaker(replace(self.target, **changes), ranks)(map_packed(self.path))

    def executors_reason(self, **changes):
        try:
            device_adapter = self.device_adapter(**changes)
            device_adapter.write(memoryview(bytearray(device_adapter.size)))
        except FailedPrecondition as error:
            return error.reason

    def stores_reason(self, pool_bytes=1 << 30, host_cache_bytes=1 << 30, ranks=1, **changes):
        target = replace(self.target, **changes)
        limits = ExecutorLimits(
            *(target.max_rank, target.max_vocab_size, pool_bytes, host_cache_bytes, target.dtype, target.fp8),
            *("", (), ranks),
        )
        roomy = replace(limits, max_rank=256, pool_bytes=1 << 30)
        obstacle = find_obstacle(self.path, "a", "", self.model, {"roomy": roomy, "other": limits})
        return obstacle and obstacle.reason


@pytest.mark.parametrize("engine", [{}, {"dtype": "float32", "fp8": False}, {"ranks": 2}], ids=["gpu", "cpu", "two"])
@pytest.mark.parametrize("case", ["lora-bias", "tied-changed-embedding-copy", "qwen3_moe-experts", "norms"])
def test_the_store_knows_an_adapters_size_in_an_executor_to_the_byte(case, engine, built_case, tmp_path):
    trial = Trial(*built_case(case)[:2], tmp_path, fp8=True)
    size = trial.device_adapter(**engine).size
    assert trial.stores_reason(size, size, **engine) is None
    assert trial.stores_reason(size - 1, size, **engine) == "ADAPTER_TOO_LARGE"
    assert trial.stores_reason(size, size - 1, **engine) == "ADAPTER_TOO_LARGE"


def test_it_refuses_the_ranks_and_vocabularies_that_an_executor_does(tiny_llama, tmp_path):
    make_resized_adapter(tmp_path / "grown", tiny_llama, 280, r=4, modules_to_save=["embed_tokens", "lm_head"])
    trial = Trial(tiny_llama, tmp_path / "grown", tmp_path)
    for limits, reason in (
        ({"max_rank": 4, "max_vocab_size": 280}, None),
        ({"max_rank": 3}, "RANK_LIMIT"),
        ({"max_vocab_size": 279}, "VOCABULARY_LIMIT"),
    ):
        assert trial.stores_reason(**limits) == trial.executors_reason(**limits) == reason


@pytest.mark.parametrize(("value", "reason"), [(-65280, None), (-65536, "OVERFLOW")])
def test_it_refuses_the_values_that_a_float16_executor_does(value, reason, plain, tmp_path):
    next(iter(plain.tensors.values()))[0, 0] = value
    trial = Trial(plain.base, plain.save()["adapter_config.json"].parent, tmp_path)
    assert trial.stores_reason(dtype="float16") == trial.executors_reason(dtype="float16") == reason
    assert trial.stores_reason() is None

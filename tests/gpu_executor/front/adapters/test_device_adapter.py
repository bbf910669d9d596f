"""The kernels trust a device adapter, so whatever this engine could not apply must stop before it."""

import numpy as np
import pytest
import torch

from gpu_executor.core.runner.hardware import Hardware
from loradock.errors import FailedPrecondition
from loradock.formats.device_adapter import DeviceAdapter, DeviceTarget
from loradock.formats.packed import PackedAdapter
from loradock.model.families import describe
from loradock_kernels import table
from testkit.engine import LocalEngine
from testkit.shapes import TINY, random_adapter

CONFIG = TINY | {"num_hidden_layers": 2}
MODEL = describe(CONFIG)
WITHOUT_FP8 = Hardware(torch.device("cpu"), "older card", triton=False, fp8=False)


def test_device_without_fp8_widens_an_fp8_adapter_to_the_same_answer(tiny_llama, tiny_adapters):
    answers, sizes = [], []
    for hardware in (None, WITHOUT_FP8):
        engine = LocalEngine(tiny_llama, hardware)
        engine.add("a", tiny_adapters["a"], fp8=True)
        answers.append(engine.generate(range(40, 60), "a"))
        sizes.append(engine.offers["a"].size)
    assert answers[0].tokens == answers[1].tokens != engine.generate(range(40, 60)).tokens
    assert answers[0].logprobs == pytest.approx(answers[1].logprobs, abs=1e-5)
    assert sizes[1] > 3 * sizes[0]


def test_device_without_fp8_refuses_to_quantize(tiny_llama):
    with pytest.raises(FailedPrecondition, match="which the older card lacks"):
        LocalEngine(tiny_llama, WITHOUT_FP8, quantization="fp8")


@pytest.mark.parametrize(
    ("other", "named"),
    [({"intermediate_size": 128}, "gate_proj.b would need"), ({"num_hidden_layers": 1}, "layers.1.q_proj")],
)
def test_adapter_of_another_model_is_refused(other, named):
    with pytest.raises(FailedPrecondition, match=named) as caught:
        DeviceAdapter(random_adapter(MODEL, 0), DeviceTarget(describe(CONFIG | other), "float32", True, 16, 512))
    assert caught.value.reason == "MODEL_MISMATCH"


def test_value_that_float16_cannot_hold_is_refused():
    packed = random_adapter(MODEL, 0)
    packed.tensors["layers.1.o_proj.a"] = packed.tensors["layers.1.o_proj.a"].copy()
    packed.tensors["layers.1.o_proj.a"][3, 5] = 1e5
    adapter = DeviceAdapter(packed, DeviceTarget(MODEL, "float16", True, 16, 512))
    with pytest.raises(FailedPrecondition, match=r"layers\.1\.o_proj\.a .* --dtype bfloat16"):
        adapter.write(memoryview(bytearray(adapter.size)))


def delta_in_float16(packed: PackedAdapter, module: str) -> np.ndarray:
    adapter = DeviceAdapter(packed, DeviceTarget(MODEL, "float16", True, 16, 512))
    written = bytearray(adapter.size)
    adapter.write(memoryview(written))
    fields = np.frombuffer(written, np.int32, table.FIELDS, 4 * table.FIELDS * MODEL.module_indices[module])

    def read(part: str, field: int, dtype: type) -> np.ndarray:
        source = packed.tensors[f"{module}.{part}"]
        values: np.ndarray = np.frombuffer(written, dtype, source.size, fields[field] * table.UNIT)
        return values.reshape(source.shape).astype(np.float64)

    a = read("a", table.A, np.float16)
    return (a.T * read("scale", table.SCALE, np.float32)) @ read("b", table.B, np.float16)


@pytest.mark.parametrize(("a_size", "b_size"), [(1, 1), (1e-2, 1e-6), (1e-9, 1e3), (1e-12, 1e-12), (1e-2, 0)])
def test_small_bfloat16_factors_keep_their_delta_in_float16(a_size: float, b_size: float) -> None:
    module = "layers.1.o_proj"
    packed = random_adapter(MODEL, 0, rank=12)
    for part, size in (("a", a_size), ("b", b_size)):
        factor = packed.tensors[f"{module}.{part}"]
        row_sizes = size * np.geomspace(1, 1e-3, len(factor))
        packed.tensors[f"{module}.{part}"] = (factor * row_sizes[:, None]).astype(factor.dtype)
    a, b, scale = (packed.tensors[f"{module}.{part}"].astype(np.float64) for part in ("a", "b", "scale"))
    exact = (a.T * scale) @ b
    assert np.linalg.norm(delta_in_float16(packed, module) - exact) <= 1e-5 * np.linalg.norm(exact)

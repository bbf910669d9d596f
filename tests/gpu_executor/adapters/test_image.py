"""The kernels trust an image, so whatever this engine could not apply must stop before it."""

import pytest
import torch

from gpu_executor.adapters.image import Image, ImageTarget
from gpu_executor.runtime.hardware import Hardware
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from tests.support.engine import LocalEngine
from tests.support.shapes import TINY, random_adapter

CONFIG = TINY | {"num_hidden_layers": 2}
SHAPE = describe(CONFIG)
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
        Image(random_adapter(SHAPE, 0), ImageTarget(describe(CONFIG | other), "float32", True, 16, 512))
    assert caught.value.reason == "MODEL_MISMATCH"


def test_value_that_float16_cannot_hold_is_refused():
    packed = random_adapter(SHAPE, 0)
    packed.tensors["layers.1.o_proj.a"] = packed.tensors["layers.1.o_proj.a"].copy()
    packed.tensors["layers.1.o_proj.a"][3, 5] = 1e5
    image = Image(packed, ImageTarget(SHAPE, "float16", True, 16, 512))
    with pytest.raises(FailedPrecondition, match=r"layers\.1\.o_proj\.a .* --dtype bfloat16"):
        image.write(memoryview(bytearray(image.size)))

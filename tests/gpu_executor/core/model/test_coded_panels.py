"""A CPU keeps weights of 8 and 4 bits at their own width, and computes with them what their values give."""

import pytest
import torch

from gpu_executor.core.model import linear
from gpu_executor.core.model.config import read_config
from gpu_executor.core.model.loading.weights import weight_bytes
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.runner.startup import _precision
from loradock.errors import FailedPrecondition
from loradock.model_files import ModelFiles
from testkit.engine import LocalEngine
from testkit.models import PROJECTIONS, Reference, make_adapter, make_model
from testkit.shapes import GPT_OSS_20B, LLAMA_8B, write_config
from tests.support.four_bit import FORMATS, GPTQ, make_pair
from tests.support.fp8 import make_fp8_pair

PROMPT = [n % 251 for n in range(0, 280, 7)]
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.03}


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=96)


@pytest.fixture(scope="module")
def adapter(moe, tmp_path_factory):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return make_adapter(tmp_path_factory.mktemp("a"), moe, target_modules=PROJECTIONS[:4], target_parameters=experts)


def formats_of(engine):
    linears = engine.runtime.weights.linears
    return {type(one) for name, one in linears.items() if name.endswith("_proj")}


@pytest.mark.parametrize("form", FORMATS)
def test_four_bit_experts_stay_in_four_bits_and_equal_peft(form, moe, adapter, start, check, tmp_path):
    narrow, wide = make_pair(tmp_path, moe, form)
    engine = start({"a": adapter}, narrow)
    assert formats_of(engine) == {linear.FourBitPanelLinear}
    check(engine.generate(PROMPT, "a", max_tokens=3), adapter, wide)


@pytest.mark.parametrize("form", ["tensor", "block"])
def test_fp8_stays_in_fp8_and_its_inputs_are_never_rounded(form, start, check, tmp_path):
    narrow, wide = make_fp8_pair(tmp_path, "llama", form)
    engine = start(model=narrow, dtype="auto", self_check=True)
    assert formats_of(engine) == {linear.Fp8PanelLinear}
    check(engine.generate(PROMPT, max_tokens=3), None, wide)


@pytest.mark.parametrize("form", ["gptq act-order", "nvfp4", "nf4"])
def test_by_default_four_bit_weights_get_rounded_inputs_which_pass_the_self_check(form, moe, start, tmp_path):
    narrow, _ = make_pair(tmp_path, moe, form)
    weights = start(model=narrow, dtype="auto", self_check=True).runtime.weights
    assert all(one.matrices.input_group for name, one in weights.linears.items() if name.endswith("_proj"))
    assert weights.head.matrices.coding is None


@pytest.mark.parametrize("tied", [True, False])
def test_int8_weighs_what_was_planned_and_stays_close_to_peft(tied, start, tmp_path):
    model = make_model(tmp_path / "model", tie_word_embeddings=tied, dtype=torch.bfloat16, vocab_size=512, **SIZES)
    adapter = make_adapter(tmp_path / "adapter", model)
    engine = start({"a": adapter}, model, dtype="auto", quantization="int8", self_check=True)
    runtime = engine.runtime
    assert formats_of(engine) == {type(runtime.weights.head)} == {linear.Int8PanelLinear}

    layers = {
        id(one): one.matrices
        for one in (*runtime.weights.linears.values(), runtime.weights.embedding, runtime.weights.head)
    }
    placed = sum(one.values.nbytes + (one.coding.scales.nbytes if one.coding else 0) for one in layers.values())
    config = read_config(ModelFiles(model))
    assert placed == weight_bytes(config, _precision(runtime.settings, config, runtime.hardware), tied)

    found = torch.tensor(engine.generate(PROMPT, "a", 1, prompt_logprobs=True).prompt_logprobs)
    adapted, base = (Reference(model, one).prompt_logprobs(PROMPT) for one in (adapter, None))
    assert (found - adapted).abs().mean() < 0.05 * (base - adapted).abs().mean()


def test_the_published_4_bit_shapes_are_planned_at_their_own_width(tmp_path):
    def planned(config):
        config = read_config(ModelFiles(write_config(tmp_path, config | {"dtype": "bfloat16"})))
        return weight_bytes(config, linear.Precision(torch.float32, False, False, panels=True), tied=False)

    assert planned(LLAMA_8B | {"quantization_config": GPTQ | {"group_size": 128}}) < 6.1e9
    assert planned(GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}}) < 15e9


def test_int8_is_refused_where_no_kernel_reads_it(tiny_llama, moe, start, tmp_path):
    card = Hardware(torch.device("cpu"), "interpreter", triton=True, fp8=True)
    with pytest.raises(FailedPrecondition, match=r"int8 is for CPUs\. On a GPU, use fp8, nf4"):
        LocalEngine(tiny_llama, card, quantization="int8")
    with pytest.raises(FailedPrecondition, match="Leave out --dtype bfloat16"):
        start(quantization="int8", dtype="bfloat16")
    with pytest.raises(FailedPrecondition, match="quantised already"):
        start(model=make_pair(tmp_path, moe, "awq")[0], quantization="int8")

"""Checkpoints in each published form. An FP8 one is compared with transformers on the same values, widened."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loradock.errors import FailedPrecondition
from loradock.settings import MIB
from loradock_kernels import fp8
from loradock_kernels.fp8 import Quantized
from testkit.engine import LocalEngine
from testkit.models import PROJECTIONS, Reference, make_adapter, make_model
from tests.support.fp8 import FP8_FORMS, make_fp8_pair

PROMPT = [n % 251 for n in range(0, 420, 7)]


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float16)])
def test_sharded_16_bit_checkpoint(model_type, dtype, start, check, tmp_path):
    model = make_model(tmp_path, model_type, dtype=dtype, shard_size="40KB")
    assert len(list(model.glob("*.safetensors"))) > 3
    check(start(model=model).generate(PROMPT), model=model)


def test_truncated_checkpoint_is_refused(tiny_llama, tmp_path):
    weights = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(FailedPrecondition, match=r"Cannot read .*model.safetensors"):
        LocalEngine(weights.parent)


def require_fp8(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs compute capability 8.9")


def prompt_error(answer, reference):
    return (torch.tensor(answer.prompt_logprobs) - reference.prompt_logprobs(answer.prompt)).square().mean().sqrt()


@pytest.mark.parametrize("form", FP8_FORMS)
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("device", ["cpu"])
def test_fp8_checkpoint_is_widened_exactly_where_there_are_no_fp8_kernels(form, model_type, start, check, tmp_path):
    narrow, wide = make_fp8_pair(tmp_path, model_type, form)
    adapter = make_adapter(tmp_path / "adapter", wide, target_modules=PROJECTIONS[:4])
    check(start({"a": adapter}, narrow).generate(PROMPT, "a"), adapter, wide)


def test_fp8_checkpoint_of_a_hybrid_keeps_its_narrow_projections_wide(device, start, tmp_path):
    require_fp8(device)
    narrow, wide = make_fp8_pair(tmp_path, "qwen3_5_moe_text", "block")
    adapter = make_adapter(tmp_path / "adapter", wide, std=0.05, target_modules="all-linear")
    answer = start({"a": adapter}, narrow, quantization="fp8").generate(PROMPT, "a", prompt_logprobs=True)
    assert prompt_error(answer, Reference(wide, adapter)) < prompt_error(answer, Reference(wide)) / 5


@pytest.mark.parametrize("form", ["channel", "modelopt"], ids=["dense sparsity_config", "hf_quant_config.json"])
@pytest.mark.parametrize("device", ["cpu"])
def test_fp8_checkpoint_with_its_settings_as_published(form, start, check, tmp_path):
    narrow, wide = make_fp8_pair(tmp_path, "qwen3", form)
    config = json.loads((narrow / "config.json").read_text())
    if form == "channel":
        config["quantization_config"]["sparsity_config"] = {"format": "dense", "sparsity_structure": "unstructured"}
    else:
        del config["quantization_config"]
        settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (narrow / "hf_quant_config.json").write_text(json.dumps(settings))
    (narrow / "config.json").write_text(json.dumps(config))
    check(start(model=narrow).generate(PROMPT), model=wide)


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8_checkpoint_stays_fp8_under_adapters_of_either_type(form, device, start, tmp_path):
    require_fp8(device)
    narrow, wide = make_fp8_pair(tmp_path, "qwen3", form)
    adapter = make_adapter(tmp_path / "adapter", wide, std=0.05)
    engine = start({"a": adapter}, narrow, quantization="fp8")
    engine.add("fp8", adapter, fp8=True)
    answers = [engine.submit(PROMPT, name, prompt_logprobs=True) for name in ("a", "fp8")]
    engine.run()
    for answer in answers:  # E4M3 activations are off by up to 6% each; dropping the adapter is far worse
        assert prompt_error(answer, Reference(wide, adapter)) < 0.15 * prompt_error(answer, Reference(wide))


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("device", ["cpu"])
def test_block_scaled_checkpoint_loses_nothing_but_the_rounding_of_activations(
    model_type, start, check, tmp_path, monkeypatch
):
    narrow, wide = make_fp8_pair(tmp_path, model_type, "block")
    adapter = make_adapter(tmp_path / "adapter", wide, std=0.05, target_modules=PROJECTIONS[:4])
    engine = start({"a": adapter}, narrow, quantization="fp8")

    def unrounded(x):
        return Quantized(x / 4, x.new_full((len(x),), 4))

    monkeypatch.setattr(fp8, "quantize_torch", unrounded)
    engine.runtime.ops.quantize = unrounded
    check(engine.generate(PROMPT, "a"), adapter, wide)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("form", [None, "channel", "block"])
@pytest.mark.parametrize("device", ["cpu"])
def test_loading_in_small_pieces_gives_the_same_model(model_type, form, start, tmp_path, monkeypatch):
    model = make_fp8_pair(tmp_path, model_type, form)[0] if form else make_model(tmp_path, model_type)
    whole = start(model=model, quantization="fp8").generate(PROMPT)
    monkeypatch.setattr("gpu_executor.core.model.loading.pieces._PIECE_VALUES", 7 * 192)
    assert start(model=model, quantization="fp8").generate(PROMPT).logprobs == whole.logprobs


def test_fp8_kv_cache_stays_close_and_holds_more_tokens(device, start, tiny_llama, tiny_adapters):
    require_fp8(device)
    wide, narrow = (start(tiny_adapters, kv_cache_dtype=kind, kv_cache_size=MIB) for kind in ("auto", "fp8"))
    assert narrow.runner.limits.kv_pages > 3 * wide.runner.limits.kv_pages
    answer = narrow.generate(PROMPT, "a", prompt_logprobs=True)
    reference = Reference(tiny_llama, tiny_adapters["a"])
    assert 1e-3 < prompt_error(answer, reference) < 0.15 * prompt_error(answer, Reference(tiny_llama))
    narrow.generate(PROMPT, "a")
    again = narrow.generate(PROMPT, "a")
    assert again.started.cached_tokens > 0 and again.tokens == answer.tokens


@pytest.mark.parametrize("gain", [1e-3, 3e3])
def test_delta_over_an_fp8_base_ignores_the_activations_scale(gain, device, start, check, tiny_llama, tmp_path):
    """The MLP's input is `gain` times its usual size and its base output is zero, so what it adds is the adapter's."""
    require_fp8(device)
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=PROJECTIONS[4:], std=0.3)
    weights, factors = load_file(model / "model.safetensors"), load_file(adapter / "adapter_model.safetensors")
    for name in weights:
        weights[name] *= gain if "post_attention" in name else 0 if "_proj" in name else 1
    for name in factors:
        factors[name] = (factors[name] / (gain if "lora_A" in name and "down" not in name else 1)).bfloat16().float()
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    save_file(factors, adapter / "adapter_model.safetensors")
    engine = start({"a": adapter}, model, quantization="fp8")
    answer = engine.generate(PROMPT, "a")
    check(answer, adapter, model)
    assert answer.tokens != engine.generate(PROMPT).tokens


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_quantizing_at_load_stays_close(model_type, device, start, tmp_path):
    require_fp8(device)
    model = make_model(tmp_path / "model", model_type)
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=PROJECTIONS[:4], std=0.2)
    answer = start({"a": adapter}, model, quantization="fp8").generate(PROMPT, "a", prompt_logprobs=True)
    assert 1e-3 < prompt_error(answer, Reference(model, adapter)) < 0.15 * prompt_error(answer, Reference(model))


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_16_bit_types_stay_within_their_rounding(dtype, limit, start, tiny_llama, tiny_adapters):
    engine = start(tiny_adapters, dtype=dtype)
    answers = {name: engine.submit(PROMPT, name, prompt_logprobs=True) for name in (None, *tiny_adapters)}
    engine.run()
    for name, answer in answers.items():
        reference = Reference(tiny_llama, tiny_adapters.get(name))
        assert prompt_error(answer, reference) < limit
        decoded = reference.prompt_logprobs(PROMPT + answer.tokens)[-len(answer.tokens) :]
        assert answer.logprobs == pytest.approx(decoded.tolist(), abs=3 * limit)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["v_proj"], "trainable_token_indices": [7, 14, 21]}),
        ("qwen3", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=["vocabulary factors", "trained tokens", "saved head and norms", "experts"],
)
def test_vocabulary_and_expert_adapters_in_bfloat16(model_type, kind, start, tmp_path):
    # Every token takes all experts, so that no rounding can change which.
    model = make_model(tmp_path / "model", model_type, dtype=torch.bfloat16, num_experts_per_tok=3)
    adapter = make_adapter(tmp_path / "adapter", model, std=0.2, **kind)
    engine = start({"a": adapter}, model, dtype="bfloat16")
    scored = engine.generate(PROMPT, "a", prompt_logprobs=True)
    decoded = engine.submit(PROMPT, "a", max_tokens=16)  # from graphs, beside a request without the adapter
    engine.generate(PROMPT[:9])
    reference = Reference(model, adapter)
    effect = prompt_error(scored, Reference(model))
    assert prompt_error(scored, reference) < 0.1 * effect
    expected = reference.prompt_logprobs(PROMPT + decoded.tokens)[-16:]
    assert (torch.tensor(decoded.logprobs) - expected).square().mean().sqrt() < 0.1 * effect

"""What Gemma, gpt-oss, Ministral 3 and Phi-4-mini need beyond integration/test_models.py."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from gpu_executor.core.runner.hardware import Hardware
from loradock.errors import FailedPrecondition
from loradock.fingerprint import fingerprint
from loradock.model_files import ModelFiles
from loradock.unapplied import unapplied
from loradock_kernels.four_bit import FourBitMatrices
from testkit.engine import LocalEngine
from testkit.models import Reference, make_adapter, make_model
from testkit.odd_adapters import FUSED_EXPERTS, Case
from testkit.windowed import LONGROPE_SWITCH, WINDOWED_CONFIGS

PROMPT = [n % 251 for n in range(0, 700, 7)]
INTERPRETED = Hardware(torch.device("cpu"), "interpreter", triton=True, fp8=True)


@pytest.mark.parametrize("base", ["gemma3_text", "gemma4", "gpt_oss", "mistral"])
def test_answers_are_right_while_the_windows_pages_pass_from_request_to_request(base, start, check, tmp_path):
    model = Case(base, None).make_base(tmp_path)
    engine = start(model=model, max_batch=3, max_step_tokens=24, max_model_len=200, kv_cache_size=None)
    limits = engine.runner.limits
    prompts = [PROMPT[n:] for n in range(6)]
    assert 0 < limits.window_pages * 16 < sum(map(len, prompts))
    answers = [engine.submit(prompt, max_tokens=20) for prompt in prompts]
    engine.run()
    follow_up = engine.generate([*prompts[-1], *answers[-1].tokens])
    assert follow_up.started.cached_tokens == 112
    for answer in (*answers, follow_up):
        check(answer, model=model)


def test_longrope_equals_transformers_own_generation_before_across_and_beyond_its_switch(start, tmp_path):
    model = Case("phi4_mini", None).make_base(tmp_path)
    engine = start(model=model)
    reference = Reference(model)
    # The shorter prompts start the longer ones, whose cached pages they must not be given, nor give.
    for length in (20, LONGROPE_SWITCH + 1, LONGROPE_SWITCH - 2, LONGROPE_SWITCH, 70):
        answer = engine.generate(PROMPT[:length], max_tokens=6)
        ids = torch.tensor([answer.prompt])
        expected = reference.model.generate(ids, max_new_tokens=6, do_sample=False, use_cache=False, eos_token_id=None)
        assert answer.tokens == expected[0, length:].tolist()
        reference.assert_greedy(answer.prompt, answer.tokens, answer.logprobs)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A gpt-oss in the published form, and the same as transformers dequantises it."""
    folder = tmp_path_factory.mktemp("mxfp4")
    packed = make_model(folder / "packed", "gpt_oss")
    weights = load_file(packed / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 124, (experts, rows, columns // 32), dtype=torch.uint8)
    save_file(weights, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    left_alone = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": left_alone}
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))

    wide = make_model(folder / "wide", "gpt_oss")
    loaded = AutoModelForCausalLM.from_pretrained(
        packed, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    tensors = {name: tensor.float().contiguous() for name, tensor in loaded.state_dict().items()}
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    return packed, wide, make_adapter(folder / "adapter", wide, r=2, target_parameters=FUSED_EXPERTS)


def test_gpt_oss_in_mxfp4_equals_what_transformers_makes_of_it(mxfp4, start, check):
    packed, wide, adapter = mxfp4
    check(start({"a": adapter}, packed).generate(PROMPT, "a"), adapter, wide)
    assert fingerprint(ModelFiles.open(str(packed))).endswith("-q")


@pytest.mark.interpreter
def test_gpt_oss_stays_in_four_bits_for_the_kernels(mxfp4, check):
    packed, wide, _ = mxfp4
    engine = LocalEngine(packed, INTERPRETED, max_batch=1, max_step_tokens=4)
    linears = engine.runtime.weights.linears
    assert isinstance(linears["layers.0.experts.gate_proj"].matrices, FourBitMatrices)
    check(engine.generate(PROMPT[:3], max_tokens=1), model=wide)


@pytest.mark.parametrize("model_type", WINDOWED_CONFIGS)
def test_a_config_as_transformers_saves_it_brings_no_warning(model_type, tmp_path):
    assert unapplied(ModelFiles.open(str(make_model(tmp_path, model_type)))) == []


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"hidden_activation": "relu"}, "relu"),
        ("gemma4_text", {"global_head_dim": 1024}, "head_dim must be even and at most 512"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [1.0]}}, "short_factor"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config_alone(model_type, changes, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | changes))
    with pytest.raises(FailedPrecondition, match=named):
        LocalEngine(tmp_path)

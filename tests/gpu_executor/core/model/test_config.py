"""Whatever config.json asks for is computed as transformers computes it, or refused by name."""

import json
import shutil

import pytest

from loradock.errors import FailedPrecondition
from testkit.engine import LocalEngine
from testkit.models import make_model

PROMPT = [n % 251 for n in range(0, 700, 7)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32, "rope_theta": 5000.0}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3 | SHORT}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "rms_norm_eps": 0.01}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 32.0} | SHORT, "tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 20, "max_window_layers": 0}),
        ("mistral", {"sliding_window": None, "head_dim": 24}),
        ("phi3", {"sliding_window": 33}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    ],
)
def test_option_equals_transformers(model_type, config, start, check, tmp_path):
    model = make_model(tmp_path, model_type, **config)
    check(start(model=model).generate(PROMPT), model=model)


def edited(source, folder, changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    return folder


def test_config_as_transformers_4_wrote_it(start, check, tiny_llama, tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 32}
    old = {"rope_parameters": ..., "rope_theta": 700.0, "rope_scaling": scaling, "dtype": ..., "torch_dtype": "float32"}
    model = edited(tiny_llama, tmp_path, old)
    answer = start(model=model).generate(PROMPT)
    check(answer, model=model)
    assert answer.logprobs != pytest.approx(start().generate(PROMPT).logprobs, abs=1e-2)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": ..., "rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "mistral", "architectures": ..., "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "bits is 3"),
        (
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "format": "int-quantized",
                    "config_groups": {"all": {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}},
                }
            },
            "int-quantized",
        ),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "four"}}, "'factor': 'four'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"dtype": "half-precision"}, "dtype must be a type"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[96, 64\]"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(changes, named, tiny_llama, tmp_path):
    with pytest.raises(FailedPrecondition, match=named):
        LocalEngine(edited(tiny_llama, tmp_path, changes))

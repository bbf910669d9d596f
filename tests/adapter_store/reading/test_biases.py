"""Base biases that were trained with `bias: all` or `lora_only`. test_adapter_kinds.py compares them with PEFT."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_store.reading.base_model import BaseModel
from adapter_store.settings import Limits
from adapter_store.validation import PackOptions, accept
from loradock.formats.packed import read_packed
from loradock.model import blocks
from loradock.model.families import served_families
from loradock.model.family import Config
from testkit.engine import LocalEngine
from testkit.models import Reference
from testkit.odd_adapters import PREFIX

K_BIAS = "model.layers.0.self_attn.k_proj.bias"


@pytest.mark.parametrize("name", ["qwen2-all-biases", "all-biases"])
def test_engine_applies_trained_biases_for_that_adapter_alone(name, built_case):
    base, folder, reference = built_case(name)
    engine = LocalEngine(base)
    engine.add("tuned", folder)
    prompt = [5, 200, 17, 3]
    tuned = engine.submit(prompt, "tuned")
    plain = engine.submit(prompt)
    engine.run()
    reference.assert_greedy(prompt, tuned.tokens, tuned.logprobs)
    Reference(base).assert_greedy(prompt, plain.tokens, plain.logprobs)


def test_bias_of_a_fused_projection_is_split_among_its_modules(odd, tmp_path):
    """No served family has both, so this gives Phi-3's qkv_proj a bias."""

    def layer(config, index):
        attention = blocks.attention(config, index, qkv_bias=True, fused_as="qkv_proj")
        return blocks.layer(config, index, attention, blocks.dense(config, index, fused_as="gate_up_proj"))

    adapter = odd("phi3-fused")
    folder = shutil.copytree(adapter.base, tmp_path / "base")
    path = "model.layers.0.self_attn.qkv_proj"
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {f"{path}.bias": torch.ones(128)}, weights)
    base = BaseModel.open(str(folder))
    base = replace(base, model=blocks.model(Config(base.files.config(), served_families()["phi3"].defaults), layer))
    adapter.tensors[f"{PREFIX}{path}.base_layer.bias"] = torch.tensor([3.0] * 64 + [1.0] * 32 + [0.5] * 32)
    packed = bytearray()
    accept(adapter.save(), base, PackOptions(), Limits()).pack(packed.extend)
    biases = {name: bias.tolist() for name, bias in read_packed(packed).tensors.items() if name.endswith(".bias")}
    assert biases == {"layers.0.q_proj.bias": [2.0] * 64, "layers.0.v_proj.bias": [-0.5] * 32}


def test_module_with_only_a_bias_shows_in_no_rank_or_type(odd):
    adapter = odd("qwen2-all-biases")
    adapter.tensors = {key: tensor.half() for key, tensor in adapter.tensors.items()}
    verdict = adapter.pack()
    assert verdict.ranks == (4,)
    assert verdict.dtype == "float16"
    assert verdict.modules == ("k_proj", "q_proj", "v_proj")


def test_biases_that_equal_the_bases_are_dropped(odd):
    adapter = odd("qwen2-all-biases")
    adapter.tensors = {key: tensor for key, tensor in adapter.tensors.items() if "lora_" in key}
    digest = adapter.pack().digest
    base = load_file(adapter.base / "model.safetensors")
    adapter.tensors |= {PREFIX + name: tensor for name, tensor in base.items() if name.endswith(".bias")}
    assert adapter.pack().digest == digest


def test_trained_bias_is_not_scaled_by_alpha(odd):
    adapter = odd("qwen2-lora-biases")
    trained = adapter.tensors[PREFIX + K_BIAS.replace(".bias", ".base_layer.bias")]
    expected = trained - load_file(adapter.base / "model.safetensors")[K_BIAS]
    for alpha in (0, 6):
        adapter.config["lora_alpha"] = alpha
        adapter.pack()
        assert read_packed(adapter.packed).tensors["layers.0.k_proj.bias"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("bias", "reason"),
    [
        (torch.ones(33), "SHAPE"),
        (torch.full((32,), torch.nan), "NOT_FINITE"),
        (torch.ones(32).to(torch.float8_e4m3fn), "DTYPE"),
    ],
)
def test_bias_that_cannot_be_applied_is_refused_by_name(bias, reason, odd):
    adapter = odd("qwen2-all-biases")
    adapter.tensors[PREFIX + K_BIAS] = bias
    assert K_BIAS in adapter.refusal(reason)

"""Files as other trainers write them, and adapters for tasks other than generating text."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from tests.support.merging import merged


@pytest.mark.parametrize(
    ("keys", "in_4_bits"),
    [
        ({"unsloth_training_method": "lora", "unsloth_load_in_4bit": False}, False),
        ({"unsloth_training_method": "CPT", "unsloth_load_in_4bit": True}, True),
        ({"unsloth_training_method": "qlora"}, True),
        ({"base_model_name_or_path": "unsloth/tiny-llama-bnb-4bit"}, True),
    ],
)
def test_unsloths_keys_change_nothing_and_a_4_bit_base_is_a_warning(keys, in_4_bits, plain):
    digest = plain.pack().digest
    plain.config |= keys
    verdict = plain.pack()
    assert verdict.digest == digest
    assert any("--quantization nf4" in warning for warning in verdict.warnings) == in_4_bits


BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("config.json", {"quantization_config": BITSANDBYTES}, "--quantization nf4"),
        ("args.json", {"swift_version": "4.6.0", "quant_method": "bnb", "quant_bits": 4}, "--quantization nf4"),
        ("config.json", {"quantization_config": BITSANDBYTES | {"bnb_4bit_quant_type": "fp4"}}, "that copy's"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "that copy's checkpoint"),
    ],
)
def test_training_on_a_quantised_copy_is_accepted_with_the_way_to_that_copy(name, content, advice, plain):
    plain.extra_files = {name: json.dumps(content).encode()}
    (warning,) = plain.pack().warnings
    assert advice in warning


def test_qlora_on_its_own_4_bit_base_is_no_warning(plain, tmp_path):
    plain.base = shutil.copytree(plain.base, tmp_path / plain.base.name)
    config = json.loads((plain.base / "config.json").read_text()) | {"quantization_config": BITSANDBYTES}
    (plain.base / "config.json").write_text(json.dumps(config))
    plain.config["unsloth_load_in_4bit"] = True
    assert plain.pack().warnings == ()


@pytest.mark.parametrize(("case", "lost"), [("llama-saved-both", "lm_head"), ("norms", "input_layernorm")])
def test_trained_module_that_the_file_lacks_is_refused(case, lost, odd):
    adapter = odd(case)
    adapter.tensors = {key: tensor for key, tensor in adapter.tensors.items() if lost not in key}
    assert lost in adapter.refusal("NOT_APPLIED")
    assert adapter.pack(ignore=("adapter_config.json:modules_to_save",)).ignored


def test_gemmas_embedding_of_an_old_peft_is_served_as_it_was_trained(odd, built_case):
    adapter = odd("gemma3-vocabulary")
    today = adapter.pack().digest
    del adapter.config["peft_version"]
    assert "before 0.18" in adapter.refusal("NOT_APPLIED")
    assert adapter.pack(ignore=("adapter_config.json:peft_version",)).digest == today
    adapter.config["peft_version"] = "0.17.1"
    adapter.pack()
    tokens = torch.tensor([[5, 17, 200, 3]])
    with torch.no_grad(), mock.patch.object(BaseTunerLayer, "_get_embed_scale", return_value=None):
        expected = built_case("gemma3-vocabulary")[2].model(input_ids=tokens).logits
        served = merged(adapter.base, adapter.packed).model(input_ids=tokens).logits
    torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)


def test_gemmas_trainable_tokens_of_an_old_peft_are_refused(odd):
    adapter = odd("gemma3-tokens")
    adapter.config["peft_version"] = "0.17.1"
    assert "Train again with PEFT 0.18" in adapter.refusal("NOT_APPLIED")


@pytest.mark.parametrize("case", ["gemma3-unsloth", "granite-vocabulary"])
def test_other_adapters_need_no_peft_version(case, odd):
    adapter = odd(case)
    digest = adapter.pack().digest
    del adapter.config["peft_version"]
    assert adapter.pack().digest == digest


def test_unsloths_keys_make_an_unmarked_expert_layout_ambiguous(odd):
    adapter = odd("qwen3_moe-down-only")
    adapter.config["unsloth_training_method"] = "lora"
    assert "--expert-layout" in adapter.refusal("EXPERT_LAYOUT")

"""Files as other trainers write them, and adapters for tasks other than generating text."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests.adapter_store.conftest import Bench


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
    assert any("4-bit copy" in warning for warning in verdict.warnings) == in_4_bits


def test_unsloths_keys_make_an_unmarked_expert_layout_ambiguous(odd):
    adapter = odd("qwen3_moe-down-only")
    adapter.config["unsloth_training_method"] = "lora"
    assert "--expert-layout" in adapter.refusal("EXPERT_LAYOUT")


@pytest.mark.parametrize(
    ("task", "auto_class"),
    [("SEQ_CLS", AutoModelForSequenceClassification), ("TOKEN_CLS", AutoModelForTokenClassification)],
)
def test_classifier_is_refused_as_a_classifier_and_for_nothing_else(task, auto_class, tiny_llama, tmp_path):
    config = LoraConfig(task_type=task, target_modules=["q_proj"], use_dora=True)
    get_peft_model(auto_class.from_pretrained(tiny_llama), config).save_pretrained(tmp_path / "saved")
    adapter = Bench(tmp_path, tiny_llama, tmp_path / "saved")
    assert adapter.refusal("CLASSIFIER").startswith(f"task_type: {task} makes this a classifier")
    adapter.config["task_type"] = None
    assert "score" in adapter.refusal("CLASSIFIER")
    assert len(adapter.problems) == 1


def test_adapter_for_embeddings_is_a_warning(plain):
    plain.config["task_type"] = "FEATURE_EXTRACTION"
    (warning,) = plain.pack().warnings
    assert "made for embeddings" in warning

"""The rules on keys, shapes and experts."""

import pytest
import torch

from loradock.errors import InvalidArgument
from testkit.odd_adapters import PREFIX, old_layout

Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
EXPERTS = f"{PREFIX}model.layers.0.mlp.experts"


def rename(adapter, old, new):
    adapter.tensors = {key.replace(old, new, 1): tensor for key, tensor in adapter.tensors.items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PREFIX, ""),
        (".weight", ".default.weight"),
        (".weight", ".my-adapter.weight"),
        (PREFIX, f"_orig_mod.{PREFIX}"),
        (PREFIX, f"{PREFIX}_orig_mod."),
        (PREFIX, f"module.{PREFIX}"),
        (".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
        ("model.layers", "language_model.model.layers"),
        ("model.layers", "model.language_model.layers"),
    ],
)
def test_other_spellings_give_the_same_digest(old, new, plain):
    plain.config["alpha_pattern"] = {r"1\.self_attn\.v_proj": 3}
    digest = plain.pack().digest
    rename(plain, old, new)
    assert plain.pack().digest == digest


def test_digest_follows_the_content_alone(plain):
    digest = plain.pack().digest
    plain.tensors = {key: tensor.bfloat16() for key, tensor in plain.tensors.items()}
    plain.config = dict(reversed(plain.config.items())) | {"base_model_name_or_path": "elsewhere", "lora_alpha": 16.0}
    assert plain.pack().digest == digest
    plain.config["lora_alpha"] = 17
    assert plain.pack().digest != digest


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("model.layers", "vision_tower.encoder.layers", "UNKNOWN_MODULE"),
        ("model.layers", "model.visual.model.layers", "UNKNOWN_MODULE"),
        (PREFIX, "something.else.", "UNKNOWN_MODULE"),
        ("layers.1.", "layers.2.", "UNKNOWN_MODULE"),
        ("self_attn.q_proj", "self_attn.qkv_proj", "UNKNOWN_MODULE"),
        ("self_attn.q_proj", "mlp.q_proj", "UNKNOWN_MODULE"),
        ("mlp.up_proj", "mlp.experts.0.up_proj", "NO_EXPERTS"),
        ("mlp.up_proj", "mlp.gate", "NO_EXPERTS"),
        ("self_attn.q_proj", "input_layernorm", "UNKNOWN_TENSOR"),
    ],
)
def test_keys_that_match_no_module_are_refused(old, new, reason, plain):
    rename(plain, old, new)
    assert new in plain.refusal(reason)


@pytest.mark.parametrize(
    ("key", "shape", "reason"),
    [
        (f"{Q}.lora_magnitude_vector", (64,), "DORA"),
        (f"{Q}.lora_magnitude_vector.default.weight", (64,), "DORA"),
        (f"{Q}.base_layer.bias", (64,), "BASE_BIAS"),
        (f"{Q}.lora_B.bias", (64,), "CONFIG_MISMATCH"),
        (f"{Q}.lora_A.default.weight", (16, 64), "DUPLICATE"),
        (f"{Q}.lora_E", (16, 1), "UNKNOWN_TENSOR"),
        (f"{Q}.weight", (64, 64), "WHOLE_MODULE"),
        (f"{Q}.base_layer.weight", (64, 64), "WHOLE_MODULE"),
        (f"{PREFIX}qa_outputs.weight", (2, 64), "UNSERVED_HEAD"),
        (f"{PREFIX}model.layers.0.self_attn.q_norm.weight", (16,), "UNKNOWN_MODULE"),
        (f"{PREFIX}model.norm.weight", (65,), "SHAPE"),
        (f"{PREFIX}lm_head.weight", (274, 65), "SHAPE"),
        (f"{PREFIX}lm_head.token_adapter.trainable_tokens_delta", (1, 64), "CONFIG_MISMATCH"),
        (A, (16, 48), "SHAPE"),
        (B, (16, 64), "SHAPE"),
        (B, (32, 16), "SHAPE"),
        (A, (16, 64, 1), "SHAPE"),
        (A, (), "SHAPE"),
        (A, (0,), "EMPTY_TENSOR"),
    ],
)
def test_tensor_that_cannot_be_applied_is_refused_by_name(key, shape, reason, plain):
    plain.tensors[key] = torch.ones(shape)
    assert key.removesuffix(".weight") in plain.refusal(reason)


@pytest.mark.parametrize("key", [A, B])
def test_missing_partner_is_refused(key, plain):
    del plain.tensors[key]
    assert f"its {key.split('.')[-2]} is missing" in plain.refusal("MISSING_PARTNER")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"r": 8}, "CONFIG_MISMATCH"),
        ({"r": "16"}, "BAD_CONFIG"),
        ({"rank_pattern": {"v_proj": 4}}, "CONFIG_MISMATCH"),
        ({"lora_bias": True}, "MISSING_PARTNER"),
        ({"trainable_token_indices": [3]}, "MISSING_PARTNER"),
    ],
)
def test_config_that_contradicts_the_tensors_is_refused(config, reason, plain):
    plain.config |= config
    plain.refusal(reason)


def test_file_of_two_adapters_is_refused(plain):
    plain.tensors = {
        k.replace(".weight", ".one.weight" if "mlp" in k else ".two.weight"): t for k, t in plain.tensors.items()
    }
    assert "'one', 'two'" in plain.refusal("SEVERAL_ADAPTERS")


def test_split_projections_are_refused_on_a_fused_base(plain, base_of):
    plain.base = base_of("phi3")
    plain.refusal("UNKNOWN_MODULE")


@pytest.mark.parametrize(("indices", "reason"), [([1, 2, 1], "BAD_CONFIG"), ([1, 2], "SHAPE")])
def test_token_indices_must_fit(indices, reason, odd):
    adapter = odd("llama-tokens")
    adapter.config["trainable_token_indices"] = indices
    adapter.refusal(reason)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("tied-embedding-and-head", "lm_head.base_layer.weight"),
        ("tied-tying-lora", "lm_head.lora_A.weight"),
        ("tied-tying-saved", "lm_head.weight"),
    ],
)
def test_tied_weights_that_disagree_are_refused(name, key, odd):
    adapter = odd(name)
    adapter.tensors[PREFIX + key][1, 1] += 1
    adapter.refusal("TIED_WEIGHTS")


def test_wrong_expert_count_or_width_is_refused(odd):
    fused, apart = odd("qwen3_moe-down-only"), odd("per-expert-up-only")
    fused.tensors |= {f"{EXPERTS}.lora_A.weight": torch.ones(8, 48), f"{EXPERTS}.lora_B.weight": torch.ones(64, 8)}
    assert "3 experts" in fused.refusal("EXPERT_COUNT")
    fused.tensors[f"{EXPERTS}.lora_A.weight"] = torch.ones(8, 40)
    fused.refusal("SHAPE")
    rename(apart, "experts.2.", "experts.3.")
    assert "only 3 experts" in apart.refusal("EXPERT_COUNT")


def test_experts_given_in_two_forms_are_refused(odd):
    adapter = odd("qwen3_moe-gate-up-only")
    adapter.tensors |= odd("per-expert-up-only").tensors
    adapter.refusal("DUPLICATE")


def test_square_experts_need_a_peft_version(odd):
    adapter = odd("granitemoe-gate-up-only")
    new = adapter.pack().digest
    for version, is_new in (("0.19.1", True), ("1.0.0", True), ("0.19.0", False), ("0.17.1.dev0@abc", False)):
        adapter.config["peft_version"] = version
        assert (adapter.pack().digest == new) == is_new
    for version in (None, "0.19.1.dev0", "unknown"):
        adapter.config["peft_version"] = version
        assert "peft_version" in adapter.refusal("EXPERT_LAYOUT")


def test_mixed_expert_layouts_are_refused(odd):
    adapter = odd("qwen3_moe-down-only")
    first_layer = {key: tensor for key, tensor in adapter.tensors.items() if "layers.0" in key}
    old_layout(first_layer, {})
    adapter.tensors |= first_layer
    adapter.refusal("EXPERT_LAYOUT")


@pytest.mark.parametrize("sign", [{"auto_mapping": {"unsloth_fixed": True}}, {"base_model_name_or_path": "unsloth/x"}])
def test_unmarked_unsloth_experts_need_the_uploaders_word(sign, odd):
    adapter = odd("grouped-experts")
    digest = adapter.pack().digest
    adapter.refusal("EXPERT_LAYOUT", expert_layout="rank_major")
    adapter.config |= sign | {"lora_B_layout": None}
    assert "--expert-layout" in adapter.refusal("EXPERT_LAYOUT")
    assert adapter.pack(expert_layout="grouped_by_expert").digest == digest
    assert adapter.pack(expert_layout="rank_major").digest != digest
    with pytest.raises(InvalidArgument, match="not an expert layout"):
        adapter.pack(expert_layout="sideways")


@pytest.mark.parametrize(
    ("case", "key", "named"),
    [
        ("gpt_oss-biases", "layers.0.mlp.experts.gate_up_proj_bias", "gate_up_proj_bias"),
        ("gpt_oss-biases", "layers.0.self_attn.sinks", "sinks"),
        ("gemma4-experts", "layers.1.router.per_expert_scale", "router.per_expert_scale"),
        ("gemma4-unsloth", "language_model.embed_tokens_per_layer.lora_embedding_A", "embed_tokens_per_layer"),
    ],
)
def test_parameters_that_no_adapter_can_change_are_refused_by_name(case, key, named, odd):
    adapter = odd(case)
    adapter.tensors[f"{PREFIX}model.{key}"] = torch.ones(4)
    assert f"{named} cannot be adapted" in adapter.refusal("WHOLE_MODULE")


def test_keys_of_a_layer_that_shares_them_are_dropped_only_if_untrained(odd):
    adapter = odd("gemma4-unsloth")
    digest = adapter.pack().digest
    path = f"{PREFIX}model.language_model.layers.3.self_attn.k_proj"
    adapter.tensors |= {f"{path}.lora_A.weight": torch.ones(4, 64), f"{path}.lora_B.weight": torch.zeros(32, 4)}
    verdict = adapter.pack()
    assert verdict.digest == digest and any("shares its keys" in note for note in verdict.notes)
    adapter.tensors[f"{path}.lora_B.weight"] += 1
    assert "from an earlier one" in adapter.refusal("UNUSED_MODULE")


def test_a_vocabulary_cannot_outgrow_the_inputs_for_each_layer(odd):
    adapter = odd("gemma4-unsloth")
    adapter.tensors[f"{PREFIX}lm_head.weight"] = torch.ones(280, 64)
    assert "embed_tokens_per_layer" in adapter.refusal("VOCABULARY")


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("llama-embedding", "embed_tokens"),
        ("llama-saved-head", "lm_head"),
        ("norms", "input_layernorm"),
        ("qwen2-lora-biases", "k_proj"),
        ("qwen3_moe-experts", "experts.gate_proj"),
        ("parameter-target", "target_parameters"),
    ],
)
def test_an_activated_lora_may_change_nothing_that_stays_on_before_its_invocation(case, named, odd):
    adapter = odd(case)
    adapter.config["alora_invocation_tokens"] = [7, 8]
    assert named in adapter.refusal("LORA_VARIANT")


@pytest.mark.parametrize("tokens", [[272], [1] * 257, "text", [-1], [1.5]])
def test_invocation_tokens_must_be_few_and_the_bases(tokens, plain):
    plain.config["alora_invocation_tokens"] = tokens
    assert "alora_invocation_tokens" in plain.refusal("BAD_CONFIG")


def test_the_invocation_is_part_of_the_digest_even_with_the_bases_text(plain):
    digests = {plain.pack().digest}
    for tokens in ([7, 8], [8, 7]):
        plain.config["alora_invocation_tokens"] = tokens
        digests.add(plain.pack(base_text=True).digest)
    assert len(digests) == 3

"""Every kind of adapter, once packed, means what it means to PEFT."""

import pytest
import torch

from loradock.formats.packed import read_packed
from testkit.models import Reference
from testkit.odd_adapters import CASES, PREFIX
from tests.support.merging import delta, merged, packed_tensors

TOKENS = [5, 200, 17, 3, *range(40, 60), 5]


@pytest.mark.parametrize("name", CASES)
def test_packed_weights_give_pefts_result(name, odd, built_case):
    base, _, reference = built_case(name)
    adapter = odd(name)
    adapter.pack()
    expected = reference.logprobs(TOKENS)
    torch.testing.assert_close(merged(base, adapter.packed).logprobs(TOKENS), expected, atol=1e-4, rtol=0)
    assert (expected - Reference(base).logprobs(TOKENS)).abs().max() > 0.01


@pytest.mark.parametrize("layout", ["fused", "old", "grouped", "per-expert"])
def test_one_expert_changes_alone(layout, odd):
    adapter = odd(f"one-expert-{layout}")
    verdict = adapter.pack()
    entries, tensors = packed_tensors(adapter.packed)
    changed = [delta(tensors, entry.module).flatten(1).any(1).tolist() for entry in entries if entry.kind == "experts"]
    assert changed == [[False, True, False]] * 6
    assert any("Only 1 of the 3 experts" in warning for warning in verdict.warnings) == (layout == "per-expert")


@pytest.mark.parametrize("name", ["llama-head", "tied-embedding-and-head"])
def test_base_copy_that_peft_saves_by_default_is_dropped(name, odd):
    adapter = odd(name)
    assert f"{PREFIX}lm_head.base_layer.weight" in adapter.tensors
    assert any("Dropped a copy" in note for note in adapter.pack().notes)
    assert {entry.kind for entry in read_packed(adapter.packed).entries} == {"lora"}


def test_only_changed_rows_are_kept_and_exactly(odd):
    adapter = odd("tied-changed-head-copy")
    adapter.pack()
    tensors = read_packed(adapter.packed).tensors
    for module in ("embed_tokens", "lm_head"):
        assert tensors[f"{module}.ids"].tolist() == [5, 200]
        assert (
            tensors[f"{module}.rows"] == adapter.tensors[f"{PREFIX}lm_head.base_layer.weight"][[5, 200]].numpy()
        ).all()


@pytest.mark.parametrize(("value", "dtype"), [(1.5, "bfloat16"), (1 + 2**-10, "float16"), (0.1, "float32")])
def test_replaced_weights_take_the_narrowest_exact_type(value, dtype, odd):
    adapter = odd("norms")
    adapter.tensors[f"{PREFIX}model.norm.weight"].fill_(value)
    adapter.pack()
    assert read_packed(adapter.packed).tensors["norm.weight"].dtype.name == dtype


def test_norm_that_equals_the_bases_is_dropped(odd):
    adapter = odd("qk-norms")
    name = "model.layers.1.self_attn.k_norm.weight"
    adapter.tensors[PREFIX + name] = Reference(adapter.base).model.get_parameter(name).data
    adapter.pack()
    norms = [entry.module for entry in read_packed(adapter.packed).entries if entry.kind == "norm"]
    assert norms == ["layers.0.q_norm", "layers.0.k_norm", "layers.1.q_norm"]


def test_older_spellings_of_a_saved_module_give_the_same_adapter(odd):
    adapter = odd("tied-saved-head")
    digest = adapter.pack().digest
    adapter.tensors[f"{PREFIX}lm_head.modules_to_save.default.weight"] = adapter.tensors[f"{PREFIX}lm_head.weight"]
    adapter.tensors[f"{PREFIX}lm_head.original_module.weight"] = Reference(adapter.base).model.lm_head.weight.data
    assert adapter.pack().digest == digest
    del adapter.tensors[f"{PREFIX}lm_head.weight"]
    assert adapter.pack().digest == digest


def test_base_weights_are_read_only_for_copies_and_from_their_shard(odd, tmp_path):
    from loradock.errors import FailedPrecondition
    from testkit.models import make_model

    with_copy, without = odd("llama-changed-head-copy"), odd("llama-tokens")
    digest = with_copy.pack().digest
    with_copy.base = without.base = make_model(tmp_path / "sharded", shard_size="80KB", tie_word_embeddings=False)
    assert with_copy.pack().digest == digest
    for shard in without.base.glob("*.safetensors"):
        shard.unlink()
    assert "embed_tokens" in without.pack().modules
    with pytest.raises(FailedPrecondition, match="has no model-"):
        with_copy.pack()

"""A vocabulary that was resized for training means, once packed, what it means to PEFT."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.changes import PackOptions
from adapter_store.reading.config import read_config
from adapter_store.reading.findings import Findings
from adapter_store.reading.tensors import TensorFile
from adapter_store.reading.vocabulary import MAX_NEW_IDS, Vocabulary
from adapter_store.reading.weights import read_weights
from loradock.formats.packed import read_packed
from loradock.formats.profile import MAX_PROFILE_SIZE, TextProfile
from testkit.engine import LocalEngine
from testkit.models import VOCAB_SIZE, load_model
from testkit.odd_adapters import PREFIX
from tests.adapter_store.conftest import Bench
from tests.support.merging import merged
from tests.support.resized import make_resized_adapter

GROWN = VOCAB_SIZE + 3
NEW = tuple(range(VOCAB_SIZE, GROWN))
BOTH = ["embed_tokens", "lm_head"]
NO_COPIES = {"save_embedding_layers": False}
COMPLETE = {
    "only-a-pad-token": (VOCAB_SIZE + 1, {}),
    "saved-both": (GROWN, {"modules_to_save": BOTH}),
    "saved-both-no-copies": (GROWN, {"modules_to_save": BOTH, **NO_COPIES}),
    "saved-embedding": (GROWN, {"modules_to_save": ["embed_tokens"]}),
    "saved-head": (GROWN, {"modules_to_save": ["lm_head"]}),
    "saved-and-tying": (GROWN, {"modules_to_save": BOTH, "ensure_weight_tying": True}),
    "tokens": (GROWN, {"trainable_token_indices": [NEW[1], 5]}),
    "tokens-no-copies": (GROWN, {"trainable_token_indices": {name: list(NEW) for name in BOTH}, **NO_COPIES}),
    "lora-on-both": (GROWN, {"target_modules": BOTH}),
    "lora-bias": (GROWN, {"target_modules": ["lm_head"], "lora_bias": True, "modules_to_save": ["embed_tokens"]}),
    # As with Qwen, whose tokenizer is shorter than its padded embedding even with tokens added.
    "shrunk": (260, {}),
    "shrunk-tokens": (260, {"trainable_token_indices": [258, 259]}),
    "shrunk-lora": (260, {"target_modules": BOTH, **NO_COPIES}),
}
IN_ONE_BATCH = ("only-a-pad-token", "tokens", "lora-bias", "shrunk-lora")  # compared with PEFT through the engine


@pytest.fixture
def resized(tmp_path, base_of):
    def make(base, size, **config):
        reference = make_resized_adapter(tmp_path / "saved", base_of(base), size, **config)
        adapter = Bench(tmp_path, base_of(base), tmp_path / "saved")
        adapter.extra_files = {"tokenizer.json": (tmp_path / "saved" / "tokenizer.json").read_bytes()}
        return adapter, reference

    return make


def vocabulary_of(adapter):
    files = adapter.save()
    findings = Findings()
    config = read_config(files["adapter_config.json"].read_bytes(), findings, 10)
    file = TensorFile(files["adapter_model.safetensors"], 1 << 20, 100)
    base = BaseModel.open(str(adapter.base))
    return read_weights(file, file.tensors, config, base, PackOptions(), 256, findings, generates=True).vocabulary


@pytest.mark.parametrize("base", [pytest.param("llama", marks=pytest.mark.slow), "tied"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in IN_ONE_BATCH else name for name in COMPLETE]
)
def test_resized_vocabulary_gives_pefts_result(name, base, resized):
    size, config = COMPLETE[name]
    adapter, reference = resized(base, size, **config)
    verdict = adapter.pack()
    tokens = [5, size - 1, 17, size - 2, 200, size - 3, 40]
    ours = merged(adapter.base, adapter.packed, size).logprobs(tokens)
    torch.testing.assert_close(ours, reference.logprobs(tokens), atol=1e-4, rtol=0)
    assert vocabulary_of(adapter) == Vocabulary(size)
    assert any(f"from {VOCAB_SIZE} to {size} tokens" in note for note in verdict.notes)
    assert not verdict.warnings


@pytest.mark.parametrize(
    ("base", "config", "no_embedding", "no_head"),
    [
        ("llama", {"target_modules": ["embed_tokens"]}, (), NEW),
        ("llama", {"target_modules": ["lm_head"]}, NEW, ()),
        ("tied", {"target_modules": ["lm_head"]}, (), ()),
        ("tied", {"target_modules": ["embed_tokens"], **NO_COPIES}, NEW, NEW),
        ("tied", {"modules_to_save": ["lm_head"], **NO_COPIES}, NEW, ()),
        ("llama", {"trainable_token_indices": [NEW[0], NEW[2]], **NO_COPIES}, NEW[1:2], NEW),
        ("tied", {"trainable_token_indices": [NEW[0], NEW[2]], **NO_COPIES}, NEW[1:2], NEW[1:2]),
    ],
)
def test_new_rows_that_peft_did_not_save_are_named(base, config, no_embedding, no_head, resized):
    adapter, reference = resized(base, GROWN, **config)
    warnings = " ".join(adapter.pack().warnings)
    assert vocabulary_of(adapter) == Vocabulary(GROWN, no_embedding)
    for module, ids in (("embed_tokens", no_embedding), ("lm_head", no_head)):
        assert (f"no rows of {module} for the new token ids {', '.join(map(str, ids))}" in warnings) == bool(ids)
    prompt = [token for token in (5, *NEW, 17) if token not in no_embedding]
    known = [token for token in range(GROWN) if token not in no_head]
    ours = merged(adapter.base, adapter.packed, GROWN).logprobs(prompt)[:, known].log_softmax(-1)
    torch.testing.assert_close(ours, reference.logprobs(prompt)[:, known].log_softmax(-1), atol=1e-4, rtol=0)


def test_engine_serves_vocabularies_of_several_sizes_in_one_batch(base_of, tmp_path):
    base = base_of("tied")
    engine = LocalEngine(base)
    answers = []
    for name in IN_ONE_BATCH:
        size, config = COMPLETE[name]
        reference = make_resized_adapter(tmp_path / name, base, size, **config)
        engine.add(name, tmp_path / name)
        answers.append((reference, engine.submit([5, size - 1, 17, size - 2], name)))
    engine.run()
    for reference, answer in answers:
        reference.assert_greedy(answer.prompt, answer.tokens, answer.logprobs)


def test_added_pad_token_costs_one_row(resized):
    adapter, _ = resized("llama", VOCAB_SIZE + 1)
    adapter.pack()
    tensors = read_packed(adapter.packed).tensors
    assert [tensors[f"{module}.ids"].tolist() for module in BOTH] == [[VOCAB_SIZE]] * 2


def test_vocabulary_of_the_bases_size_needs_no_profile(odd):
    assert vocabulary_of(odd("llama-saved-both")) == Vocabulary()


def test_fp8_keeps_a_vocabulary_of_an_odd_size_in_16_bits(resized):
    adapter, _ = resized("llama", GROWN, target_modules=[*BOTH, "q_proj"])
    adapter.pack(fp8=True)
    tensors = read_packed(adapter.packed).tensors
    assert tensors["embed_tokens.a"].shape == tensors["lm_head.b"].shape == (16, GROWN)
    assert tensors["lm_head.b"].dtype.name == "bfloat16"


@pytest.mark.parametrize("key", ["lm_head.base_layer.weight", "lm_head.lora_B.weight"])
def test_tensors_that_disagree_about_the_size_are_refused_by_name(key, resized):
    adapter, _ = resized("llama", GROWN, target_modules=BOTH)
    adapter.tensors[PREFIX + key] = adapter.tensors[PREFIX + key][:VOCAB_SIZE]
    message = adapter.refusal("VOCABULARY")
    assert all(word in message for word in (key, "embed_tokens", str(VOCAB_SIZE), str(GROWN)))


def test_trained_token_beyond_the_saved_embedding_is_refused(resized):
    adapter, _ = resized("llama", GROWN, trainable_token_indices=[NEW[0]])
    adapter.config["trainable_token_indices"] = [GROWN]
    assert f"lists the token {GROWN}" in adapter.refusal("VOCABULARY")


def test_tied_heads_second_copy_of_the_trained_rows_must_agree(resized):
    adapter, _ = resized("tied", GROWN, trainable_token_indices=list(NEW))
    adapter.tensors[f"{PREFIX}lm_head.token_adapter.trainable_tokens_delta"][2, 1] += 1
    adapter.refusal("TIED_WEIGHTS")


@pytest.mark.parametrize("copies", [True, False])
def test_trained_tokens_with_a_saved_tied_head_are_refused_with_the_way_out(copies, tmp_path, base_of):
    """As TRL's chat_template_path sets PEFT up. PEFT saves it, and then cannot run it."""
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], trainable_token_indices=[5])
    get_peft_model(load_model(base_of("tied")), config).save_pretrained(
        tmp_path / "saved", save_embedding_layers=copies
    )
    message = Bench(tmp_path, base_of("tied"), tmp_path / "saved").refusal("TIED_WEIGHTS")
    assert "clone_chat_template" in message
    assert "no such module" not in message


def test_growth_has_a_limit_at_which_the_profile_still_fits(odd):
    adapter = odd("llama-tokens")
    adapter.config["trainable_token_indices"] = [1, 2, VOCAB_SIZE + MAX_NEW_IDS - 1]
    vocabulary = vocabulary_of(adapter)
    assert len(vocabulary.ids_without_rows) == MAX_NEW_IDS - 1
    assert len(TextProfile(ids_without_rows=vocabulary.ids_without_rows).encode()) < MAX_PROFILE_SIZE / 2
    adapter.config["trainable_token_indices"][2] += 1
    assert f"limit of {MAX_NEW_IDS}" in adapter.refusal("VOCABULARY")

"""What a folder's text files come to, and what the uploader hears of them."""

import io
import json

import pytest
import sentencepiece
import torch
from transformers import AutoTokenizer

from adapter_store.text.summary import MAX_LINE_BYTES
from loradock.errors import FailedPrecondition
from loradock.formats.profile import RULES, AddedToken, TextProfile, TokenizerChange
from loradock.text.tokenizer_change import apply
from testkit.models import CHAT_TEMPLATE, VOCAB_SIZE
from testkit.odd_adapters import PREFIX

CONFIG = "tokenizer_config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
TEXT = "The <tool> ate [PAD] 12 figs.</s><s> é"


def saved(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_serves_like(texts, profile, tokenizer):
    served = apply(AutoTokenizer.from_pretrained(texts.base).backend_tokenizer, profile.tokenizer)
    ids = tokenizer.encode(TEXT)
    assert served.encode(TEXT).ids == ids
    assert served.decode(ids) == tokenizer.decode(ids, skip_special_tokens=True)


def test_saving_the_tokenizer_again_leaves_the_digest_as_it_was(texts, tmp_path):
    texts.tokenizer["model"]["vocab"]["ab"] = 256
    texts.tokenizer["model"]["merges"] = [["a", "b"]]
    for token in texts.tokenizer["added_tokens"]:
        token["id"] += 1
    texts.change_base({"tokenizer.json": texts.tokenizer, TEMPLATE: "one\ntwo\n"})
    bare = texts.bench.pack().digest
    again = AutoTokenizer.from_pretrained(texts.base, padding_side="left")
    again.pad_token = again.eos_token
    again(["a", "bc"], padding=True, truncation=True, max_length=5)
    older = texts.tokenizer | {
        "model": texts.tokenizer["model"] | {"merges": ["a b"], "end_of_word_suffix": "", "dropout": 0.0},
        "normalizer": {"type": "Sequence", "normalizers": []},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "post_processor": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False},
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
    }
    for files in (
        saved(again, tmp_path / "again"),
        {"tokenizer.json": json.dumps(older, sort_keys=True).encode("utf-8-sig"), TEMPLATE: "one\r\ntwo"},
        {"tokenizer.json": older | {"added_tokens": []}, "added_tokens.json": {"</s>": 257, "<s>": 258}}
        | {"special_tokens_map.json": {"eos_token": {"content": "</s>"}, "additional_special_tokens": ["<s>"]}},
        {CONFIG: {"chat_template": [{"name": "default", "template": "one\ntwo"}], "add_bos_token": False}},
        {"vocab.json": texts.tokenizer["model"]["vocab"], "merges.txt": "#version: 0.2\r\na b\r\n"},
        {name: (texts.base / name).read_bytes() for name in (GENERATION, "config.json")},
        {GENERATION: {"eos_token_id": [256], "pad_token_id": 256, "top_p": 1.0}, CONFIG: {}},
    ):
        assert not texts.profile(files)
        assert (texts.verdict.digest, texts.verdict.profile_digest, texts.warnings) == (bare, "", "")
        assert b'\\"version\\":1' in texts.bench.packed


def test_added_tokens_are_served_as_transformers_saved_them(texts, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(texts.base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "eos_token": "<s>"})
    profile = texts.profile(saved(tokenizer, tmp_path / "saved"))
    added = (AddedToken(258, "<tool>", normalized=True), AddedToken(259, "[PAD]", special=True))
    named = {"pad_token": "[PAD]", "eos_token": "<s>"}
    assert profile == TextProfile(named_tokens=named, tokenizer=TokenizerChange(added))
    assert_serves_like(texts, profile, tokenizer)
    assert texts.verdict.text_changes == (
        "named tokens: eos_token '<s>', pad_token '[PAD]'",
        "added or changed tokens: '<tool>', '[PAD]'",
    )
    assert texts.warnings == ""


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"pad_token": "[PAD]", "additional_special_tokens": ["<tool>"], "unk_token": "T"}},
        {CONFIG: {"extra_special_tokens": {"tool_token": "<tool>"}}},
        {CONFIG: {"added_tokens_decoder": {"258": {"content": "<tool>", "lstrip": True}}}}
        | {"special_tokens_map.json": {"pad_token": "[PAD]"}},
        {CONFIG: {"pad_token": "<tool>"}, "special_tokens_map.json": {"pad_token": {"content": "[PAD]"}}}
        | {"added_tokens.json": {"<tool>": 258, "[PAD]": 259}},
    ],
)
def test_tokens_in_the_small_files_count_as_in_transformers(files, texts, tmp_path):
    files = files | {
        CONFIG: files[CONFIG] | {"tokenizer_class": "TokenizersBackend"},
        "tokenizer.json": texts.tokenizer,
    }
    profile = texts.profile(files)
    tokenizer = AutoTokenizer.from_pretrained(texts.bench.save()[CONFIG].parent)
    assert_serves_like(texts, profile, tokenizer)


def test_one_changed_rule_brings_all_four(texts):
    rules = texts.profile({"tokenizer.json": texts.tokenizer | {"normalizer": {"type": "Lowercase"}}}).tokenizer.rules
    assert rules.keys() == set(RULES) and rules["normalizer"] == {"type": "Lowercase"} and rules["decoder"]


def test_a_named_token_counts_once_a_template_uses_it(texts):
    config = {"pad_token": "</s>", "bos_token": None}
    assert not texts.profile({CONFIG: config})
    assert texts.profile({CONFIG: config, TEMPLATE: "{{ bos_token }}{{ pad_token }}"}).named_tokens == config


def test_templates_are_found_wherever_transformers_saves_them(texts):
    listed = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    for files, expected in (
        ({CONFIG: {"chat_template": "A"}}, {"default": "A"}),
        ({CONFIG: {"chat_template": listed}}, {"default": "A", "tool_use": "B"}),
        ({"chat_template.json": {"chat_template": "A"}}, {"default": "A"}),
        ({TEMPLATE: "C\n\n", CONFIG: {"chat_template": listed}}, {"default": "C\n\n"}),
        ({TEMPLATE: CHAT_TEMPLATE, "additional_chat_templates/rag.jinja": "D"}, {"default": CHAT_TEMPLATE, "rag": "D"}),
    ):
        assert texts.profile(files) == TextProfile(chat_templates=expected)
        assert texts.warnings == ""
    texts.change_base({TEMPLATE: None})
    assert texts.profile({TEMPLATE: CHAT_TEMPLATE}).chat_templates == {"default": CHAT_TEMPLATE}


def test_a_named_token_counts_where_the_bases_template_is_in_a_processors_file(texts):
    texts.change_base({TEMPLATE: None, "chat_template.json": {"chat_template": "{{ sep_token }}"}})
    assert texts.profile({CONFIG: {"sep_token": "<s>"}}).named_tokens == {"sep_token": "<s>"}


def test_end_tokens_sampling_and_response_template_replace_the_bases(texts):
    response = {"fields": {"z": {}, "a": {}}}
    generation = {"eos_token_id": [257, 3], "do_sample": True, "temperature": 2}
    profile = texts.profile({GENERATION: generation, CONFIG: {"response_template": response}})
    assert profile == TextProfile(end_token_ids=(3, 257), sampling={"temperature": 2.0}, response_template=response)
    assert list(profile.response_template["fields"]) == ["z", "a"]


def test_the_bases_response_template_is_kept_beside_a_new_chat_template(texts):
    config = {"response_template": {"fields": {"content": {}}}}
    texts.change_base({CONFIG: config})
    assert not texts.profile({CONFIG: config})
    assert texts.profile({CONFIG: config, TEMPLATE: "A"}).response_template == config["response_template"]


def test_trained_special_tokens_are_recorded(texts):
    texts.bench.config["trainable_token_indices"] = [257, 5]
    texts.bench.tensors[f"{PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta"] = torch.ones(2, 64)
    assert texts.profile({}) == TextProfile(trained_token_ids=(257,))
    assert not texts.profile({}, base_text=True)


def test_base_text_keeps_only_a_resized_vocabulary(texts):
    files = {TEMPLATE: "{% broken", CONFIG: {"eos_token": "<end>"}, GENERATION: {"do_sample": True}}
    assert not texts.profile(files, base_text=True) and texts.warnings == ""
    for module in ("model.embed_tokens", "lm_head"):
        texts.bench.tensors[f"{PREFIX}{module}.weight"] = torch.ones(VOCAB_SIZE + 2, 64)
    assert texts.profile(files, base_text=True) == TextProfile(vocab_size=VOCAB_SIZE + 2)
    assert "no text for: 272, 273" in texts.warnings


def test_tokens_without_embedding_rows_are_a_warning(texts):
    tokens = [f"<{n}>" for n in range(VOCAB_SIZE - 258 + 1)]
    assert len(texts.profile({CONFIG: {"extra_special_tokens": tokens}}).tokenizer.added_tokens) == len(tokens)
    assert f"no row in the embedding: {VOCAB_SIZE}." in texts.warnings


def test_a_base_without_a_tokenizer_takes_only_the_generation_config(texts):
    texts.change_base({"tokenizer.json": None, CONFIG: None})
    profile = texts.profile({"tokenizer.json": texts.tokenizer, GENERATION: {"eos_token_id": 3}})
    assert profile == TextProfile(end_token_ids=(3,)) and "Not applied: 'tokenizer.json'" in texts.warnings


def test_a_damaged_base_is_not_blamed_on_the_upload(texts):
    texts.change_base({"tokenizer.json": "{"})
    assert not texts.profile({})
    with pytest.raises(FailedPrecondition, match=r"base model's tokenizer\.json"):
        texts.profile({TEMPLATE: "A"})


def test_vocab_and_merges_alone_are_applied(texts):
    vocab = texts.tokenizer["model"]["vocab"] | {"</s>": 256, "<s>": 257, "fi": 258}
    change = texts.profile({"vocab.json": vocab, "merges.txt": "f i\n"}).tokenizer
    assert apply(AutoTokenizer.from_pretrained(texts.base).backend_tokenizer, change).encode("fi<s>").ids == [258, 257]


def sentencepiece_model(text):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=model, model_type="bpe", vocab_size=30, minloglevel=2
    )
    return model.getvalue()


def test_a_base_with_only_tokenizer_model(texts, tmp_path):
    model = sentencepiece_model("The fig tree ate the ripe figs there")
    texts.change_base({"tokenizer.json": None, "tokenizer.model": model, CONFIG: {"tokenizer_class": "LlamaTokenizer"}})
    assert not texts.profile({"tokenizer.model": model})
    tokenizer = AutoTokenizer.from_pretrained(texts.base)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    profile = texts.profile(saved(tokenizer, tmp_path / "saved"))
    assert profile.tokenizer.model is None and texts.warnings == ""
    assert_serves_like(texts, profile, tokenizer)
    other = sentencepiece_model("Quite another sort of words and more")
    assert "its pieces are not the base's" in texts.refusal({"tokenizer.model": other}, "BAD_TOKENIZER")
    assert "cannot read it" in texts.refusal({"tokenizer.model": b"\xff" * 9}, "BAD_TOKENIZER")


def test_the_summary_is_short_and_holds_no_control_characters(texts):
    tokens = {f"\x1b[2J{n}_token": f"\x1b[31m{'東' * 200}{n}" for n in range(300)}
    texts.profile({CONFIG: tokens})
    lines = texts.verdict.text_changes
    assert len(lines) == 2 and all(line.isprintable() and len(line.encode()) <= MAX_LINE_BYTES for line in lines)

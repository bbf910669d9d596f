"""Text files that are damaged, too large, or programs that do not end."""

import pytest

from adapter_store.text import checks, folder, tokens
from gpu_executor.front.structure.response_templates import read_response_template
from loradock.adapter_files import MAX_TEMPLATES
from loradock.errors import InvalidArgument
from loradock.text.response_template import MAX_TEMPLATE_LENGTH

CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
RESPONSE = {"start_anchor": "<s>", "fields": {"thinking": {"open_pattern": r"<t>\s*", "close": "</t>"}, "content": {}}}
WORD_PIECE = {
    "type": "WordPiece",
    "vocab": {"?": 0, "a": 1},
    "unk_token": "?",
    "continuing_subword_prefix": "",
    "max_input_chars_per_word": 10**9,
}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for message in messages %}", "compiling the chat template fails"),
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "takes over 2 s",
            marks=pytest.mark.slow,  # the executor's tests reach the same limit of the same sandbox
        ),
        ("{{ messages[0].content * 10**9 }}", "MiB of memory"),
        ("{% for a in range(99999) %}{{ messages }}{% endfor %}", "writes over 1,000,000 characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_that_cannot_run_is_refused_by_name(template, cause, texts):
    message = texts.refusal({TEMPLATE: template}, "BAD_TEMPLATE")
    assert message.startswith(TEMPLATE) and cause in message and "--base-text" in message


def test_a_template_may_refuse_chats(texts):
    choosy = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    assert texts.profile({TEMPLATE: choosy}).chat_templates and texts.warnings == ""
    assert texts.profile({TEMPLATE: "{{ raise_exception('give me documents') }}"}).chat_templates
    assert "give me documents" in texts.warnings


@pytest.mark.parametrize(
    "change",
    [
        {"fields": {}},
        {"start_anchor": None},
        {"fields": {"content": {"close_pattern": "("}}},
        {"defaults": {"role": "a" * MAX_TEMPLATE_LENGTH}},
    ],
    ids=["no fields", "no anchor", "no pattern", "too long"],
)
def test_a_response_template_that_no_executor_could_use_is_named_at_upload(change, texts):
    template = {key: value for key, value in (RESPONSE | change).items() if value is not None}
    with pytest.raises(InvalidArgument):
        read_response_template(template, trusted=False)
    texts.profile({CONFIG: {"response_template": template}})
    assert "response_template of tokenizer_config.json cannot be used" in texts.warnings


def test_a_usable_response_template_gets_no_warning(texts):
    read_response_template(RESPONSE, trusted=False)
    assert texts.profile({CONFIG: {"response_template": RESPONSE}}).response_template == RESPONSE
    assert texts.warnings == ""


def test_no_process_starts_for_the_bases_own_template(texts, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    files = {TEMPLATE: (texts.base / TEMPLATE).read_text(), CONFIG: {"eos_token": "<s>"}}
    assert texts.profile(files).named_tokens == {"eos_token": "<s>"}


def split(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}}


@pytest.mark.parametrize(
    "change",
    [
        split("("),
        split("(a|aa|a{1,3})+(?<!x)\\1$"),
        {"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "b" * 100}},
        {"decoder": {"type": "Replace", "pattern": {"Regex": "q+"}, "content": ""}},
        {"decoder": {"type": "Replace", "pattern": {"String": "q"}, "content": "qq"}},
        {"normalizer": {"type": "Replace", "pattern": {"Regex": "\\Aa\\z"}, "content": "b" * 100}},
        {"decoder": {"type": "BPEDecoder", "suffix": ""}},
        {"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 1}},
        {"model": WORD_PIECE, "added_tokens": []},
        {"decoder": {"type": "OfTheFuture"}},
        {"post_processor": {"type": "BertProcessing", "sep": ["</s>", 9999], "cls": ["<s>", 257]}},
        {"added_tokens": [{"id": 300, "content": "<after a gap>"}]},
        {"model": {"type": "BPE", "vocab": {"a": 0, "b": 2}, "merges": []}, "added_tokens": []},
        {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}, "added_tokens": []},
    ],
)
def test_a_tokenizer_that_cannot_be_served_is_refused(change, texts):
    assert texts.refusal({"tokenizer.json": texts.tokenizer | change}, "BAD_TOKENIZER").startswith("tokenizer.json")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "[1"),
        ("tokenizer.json", "[" * 100_000),
        ("tokenizer.json", {"model": {"vocab": {"a": 10**9}, "merges": []}}),
        ("tokenizer.json", {"model": {"vocab": {}, "merges": []}, "normalizer": "lower"}),
        (CONFIG, []),
        (CONFIG, {"eos_token": 2}),
        (CONFIG, {"chat_template": [{"name": "default"}]}),
        (CONFIG, {"chat_template": "\ud800"}),
        (CONFIG, {"response_template": "text"}),
        ("added_tokens.json", {"a": "b"}),
        ("generation_config.json", {"top_p": 7}),
        ("generation_config.json", {"eos_token_id": 272}),
        (TEMPLATE, b"caf\xe9"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_a_damaged_file_is_refused_by_name(name, content, texts):
    assert name in texts.refusal({name: content}, "BAD_TEXT_FILE").partition(": ")[0]


def test_sizes_and_counts_are_limited(texts):
    many = [f"t{n}" for n in range(MAX_TEMPLATES + 1)]
    for files in (
        {TEMPLATE: "a" * (folder.MAX_TEMPLATE_SIZE + 1)},
        {f"additional_chat_templates/{name}.jinja": "A" for name in many},
        {CONFIG: {"chat_template": [{"name": name, "template": "A"} for name in many]}},
        {CONFIG: {"response_template": {"a": "a" * checks.MAX_RESPONSE_TEMPLATE_SIZE}}},
        {CONFIG: {"pad_token": "a" * (checks.MAX_TOKEN_LENGTH + 1)}},
        {CONFIG: {"extra_special_tokens": [f"{n:0900}" for n in range(4000)]}},
        {CONFIG: {"extra_special_tokens": [f"{n:0900}" for n in range(600)]}},
        {CONFIG: {f"t{n}_token": "a" for n in range(tokens.MAX_NAMED_TOKENS + 1)}},
        {CONFIG: {"extra_special_tokens": ["a"] * (tokens.MAX_LISTED_TOKENS + 1)}},
        {"tokenizer.json": "," * 2_000_000},
    ):
        assert "over" in texts.refusal(files, "TEXT_LIMIT")
    texts.refusal({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "LFS_POINTER")

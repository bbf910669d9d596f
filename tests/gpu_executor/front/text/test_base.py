"""A base's text files, as they come."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from gpu_executor.front.text.base import read_base_text
from gpu_executor.front.text.detokenizer import Detokenizer
from loradock.errors import FailedPrecondition
from loradock.model_files import ModelFiles
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.tokenizers import byte_level, write_tekken

TEMPLATE = "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"


def write_configs(folder, **tokenizer_config):
    (folder / "config.json").write_text('{"model_type": "llama", "vocab_size": 320}')
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return ModelFiles(folder)


@pytest.fixture(scope="module")
def only_tokenizer_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "where is the old hat"] * 20),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return write_configs(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True, chat_template=TEMPLATE)


def test_a_base_with_only_tokenizer_model_tokenises_as_sentencepiece_does(only_tokenizer_model):
    text = read_base_text(only_tokenizer_model)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(only_tokenizer_model.folder / "tokenizer.model"))
    assert text.tokenizer.encode("the hat sat é") == reference.encode("the hat sat é", add_bos=True)
    assert text.end_token_ids == {reference.eos_id()}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"chat": {"messages": [{"role": "user", "content": "hat"}]}}, "the cat"),
        ({"chat": {"messages": [{"role": "user", "content": "hat"}], "continue_final_message": True}}, " the cat"),
        ({"prompt": "where is"}, " the cat"),
    ],
)
async def test_only_a_new_chat_answer_drops_its_first_space(only_tokenizer_model, fields, expected):
    text = read_base_text(only_tokenizer_model)
    answer = Detokenizer((await Reader(text).read(GenerateRequest(**fields))).style)
    assert "".join(map(answer.add, text.tokenizer.encode("the cat"))) + answer.finish() == expected


def test_a_rule_that_transformers_drops_is_named_and_can_be_kept(tmp_path, caplog):
    backend = byte_level()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("a", "isolated"), backend.pre_tokenizer])
    backend.save(str(tmp_path / "tokenizer.json"))
    files = write_configs(tmp_path, tokenizer_class="GPT2Tokenizer")
    probe = "é€ ab c"
    written = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(probe).ids
    rebuilt = AutoTokenizer.from_pretrained(tmp_path).encode(probe)

    assert read_base_text(files, exact_tokenizer=True).tokenizer.encode(probe) == written
    assert "--exact-tokenizer" not in caplog.text
    assert read_base_text(files).tokenizer.encode(probe) == rebuilt
    assert rebuilt == written or "--exact-tokenizer" in caplog.text


def only_tekken(folder, lists_special_tokens=True):
    (folder / "config.json").write_text('{"model_type": "mistral", "vocab_size": 289}')
    write_tekken(folder, lists_special_tokens)
    return ModelFiles(folder)


@pytest.mark.parametrize(("lists_special_tokens", "sixth"), [(True, "[THINK]"), (False, "[AVAILABLE_TOOLS]")])
def test_a_base_with_only_tekken_json_has_its_ids_and_starts_a_text(tmp_path, lists_special_tokens, sixth):
    text = read_base_text(only_tekken(tmp_path, lists_special_tokens))
    ids = text.tokenizer.encode(f"{sixth}abcdab aé<SPECIAL_29>")
    assert ids == [1, 5, 288, 286, *(30 + byte for byte in " aé".encode()), 29]
    assert text.tokenizer.decode(ids[2:-1]) == "abcdab aé"
    assert text.end_token_ids == {2}


def test_a_damaged_tekken_json_is_named(tmp_path):
    files = only_tekken(tmp_path)
    (tmp_path / "tekken.json").write_text('{"config": {}}')
    with pytest.raises(FailedPrecondition, match="Cannot load the tokenizer"):
        read_base_text(files)


async def test_a_base_without_a_chat_template_takes_the_operators(tmp_path):
    (tmp_path / "given.txt").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    text = read_base_text(only_tekken(tmp_path), chat_template=tmp_path / "given.txt")
    assert await Reader(text).chat([{"role": "user", "content": "ab"}]) == [1, 3, 286, 4]


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"", "from 1 to"), (b"{% if %}", "expression"), (b"\xff", "decode")]
)
def test_a_chat_template_that_cannot_be_used_stops_the_start(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "given.txt").write_bytes(content)
    with pytest.raises(FailedPrecondition, match=f"--chat-template .*{cause}"):
        read_base_text(only_tekken(tmp_path), chat_template=tmp_path / "given.txt")


def test_the_operators_chat_template_replaces_none_that_adapters_were_trained_with(only_tokenizer_model, tmp_path):
    with pytest.raises(FailedPrecondition, match="has one"):
        read_base_text(only_tokenizer_model, chat_template=tmp_path / "given.txt")

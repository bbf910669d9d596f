"""A base's text files, as they come."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from gpu_executor.text.answer_text import AnswerText
from gpu_executor.text.base import read_base_text
from loradock.model_files import ModelFiles
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.tokenizers import byte_level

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
    answer = AnswerText((await Reader(text).read(GenerateRequest(**fields))).style)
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

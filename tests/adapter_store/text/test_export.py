"""An exported folder handles text as the uploaded one did, for transformers and for the store."""

import pytest
from transformers import AutoTokenizer, GenerationConfig

from adapter_store.export.folder import write_folder
from adapter_store.reading.base_model import BaseModel
from adapter_store.validation import validate
from loradock.formats.packed import read_packed
from testkit.odd_adapters import adapter_files

TEXT = "The <tool> ate [PAD] 12 figs.</s><s> é"
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture
def export(texts, tmp_path):
    """Uploads these text files, and returns the exported folder. Uploading that must give the same digest."""

    def run(files):
        assert texts.profile(files)
        write_folder(read_packed(texts.bench.packed), BaseModel.open(str(texts.base)), tmp_path / "out")
        assert validate(adapter_files(tmp_path / "out"), str(texts.base)).digest == texts.verdict.digest
        return tmp_path / "out"

    return run


def add_tokens(tokenizer):
    tokenizer.add_tokens(["<tool>"])
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "eos_token": "<s>"})


def replace_template(tokenizer):
    tokenizer.chat_template = {"default": "{{ bos_token }}é {{ messages[0].content }}\n\n", "tool_use": "tools"}


@pytest.mark.parametrize("change", [add_tokens, replace_template])
def test_a_saved_tokenizer_comes_back(change, texts, export, tmp_path):
    trained = AutoTokenizer.from_pretrained(texts.base)
    change(trained)
    trained.save_pretrained(tmp_path / "saved")
    folder = export({name: path.read_bytes() for name, path in adapter_files(tmp_path / "saved").items()})
    loaded = AutoTokenizer.from_pretrained(folder)
    assert loaded.apply_chat_template(CHAT) == trained.apply_chat_template(CHAT)
    assert (loaded.special_tokens_map, loaded.chat_template) == (trained.special_tokens_map, trained.chat_template)
    assert loaded.decode(trained.encode(TEXT), skip_special_tokens=True) == trained.decode(trained.encode(TEXT), True)


def test_rules_and_merges_come_back(texts, export):
    tokenizer = texts.tokenizer | {"normalizer": {"type": "Lowercase"}}
    tokenizer["model"]["vocab"] |= {"</s>": 256, "<s>": 257, "fi": 258}
    tokenizer["model"]["merges"] = [["f", "i"]]
    assert AutoTokenizer.from_pretrained(export({"tokenizer.json": tokenizer})).encode("FI<s>") == [258, 257]


@pytest.mark.parametrize(
    "sampling", [{"do_sample": True, "temperature": 0.5, "top_k": 3}, {"do_sample": False}], ids=str
)
def test_end_tokens_and_sampling_defaults_come_back(sampling, texts, export):
    texts.change_base({"generation_config.json": {"do_sample": True, "top_p": 0.9, "eos_token_id": 256}})
    own = sampling | {"eos_token_id": [5, 256]}
    loaded = GenerationConfig.from_pretrained(export({"generation_config.json": own}))
    assert {name: getattr(loaded, name) for name in own} == own
    assert loaded.top_p != 0.9


def test_a_templates_name_never_becomes_a_path(export):
    templates = [{"name": "default", "template": "one"}, {"name": "../up", "template": "two"}]
    response = {"fields": {"content": {}}}
    folder = export({"tokenizer_config.json": {"chat_template": templates, "response_template": response}})
    assert AutoTokenizer.from_pretrained(folder).chat_template == {"default": "one", "../up": "two"}
    assert not list(folder.parent.rglob("up.jinja"))

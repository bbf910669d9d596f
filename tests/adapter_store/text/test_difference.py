"""The difference between two tokenizer.json files, applied to the first, must work like the second."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from adapter_store.text.difference import folder_difference, tokenizer_difference
from adapter_store.text.folder import read_adapter, read_base
from adapter_store.text.tokenizer import read_tokenizer_json
from gpu_executor.front.text.base import read_base_text
from loradock.formats.profile import TextProfile
from loradock.model_files import ModelFiles
from loradock.text.tokenizer_change import apply
from tests.support.tokenizers import write_tekken

LETTERS = ["<unk>", *"abcAB1 ▁Ġ"]
MERGES = [("a", "b"), ("▁", "a"), ("b", "c"), ("1", "1"), ("Ġ", "b")]
ADDED = ["<x>", "<y>", "ab", "Bc", "<unk>"]


@st.composite
def token_models(draw):
    merges = draw(st.lists(st.sampled_from(MERGES), unique=True))
    tokens = LETTERS + ["".join(merge) for merge in merges]
    vocab = {token: id for id, token in enumerate(tokens)}
    kind = draw(st.sampled_from(["BPE", "BPE", "Unigram", "WordPiece"]))
    if kind == "Unigram":
        return models.Unigram([(token, draw(st.sampled_from([-1.5, -4.1]))) for token in tokens], 0)
    if kind == "WordPiece":
        return models.WordPiece(vocab, unk_token="<unk>", continuing_subword_prefix="")
    unknown = draw(st.sampled_from([{}, {"unk_token": "<unk>"}]))
    return models.BPE(vocab, draw(st.permutations(merges)), fuse_unk=draw(st.booleans()), **unknown)


def rule(module, *steps):
    step = st.one_of(*steps)
    return st.none() | step | st.lists(step, max_size=2).map(module.Sequence)


FLAG = st.booleans()
SCHEME = st.sampled_from(["always", "first", "never"])
TEMPLATES = [
    processors.TemplateProcessing(single, special_tokens=[("a", 1), ("b", 2)]) for single in ("$A", "a $A", "$A:1 b")
]
PARTS = {
    "model": token_models(),
    "normalizer": rule(normalizers, st.builds(normalizers.Lowercase), st.just(normalizers.Replace(" ", "▁"))),
    "pre_tokenizer": rule(
        pre_tokenizers,
        st.builds(pre_tokenizers.ByteLevel, add_prefix_space=FLAG, trim_offsets=FLAG, use_regex=FLAG),
        st.builds(pre_tokenizers.Metaspace, prepend_scheme=SCHEME, split=FLAG),
        st.builds(pre_tokenizers.Split, st.just(Regex("[ab]+")), st.just("isolated"), FLAG),
    ),
    "post_processor": st.none()
    | st.builds(processors.ByteLevel, trim_offsets=FLAG)
    | st.sampled_from(TEMPLATES)
    | st.sampled_from(TEMPLATES).map(lambda template: processors.Sequence([processors.ByteLevel(), template])),
    "decoder": rule(
        decoders, st.builds(decoders.ByteLevel), st.builds(decoders.Metaspace, prepend_scheme=SCHEME, split=FLAG)
    ),
    "added": st.lists(
        st.builds(AddedToken, st.sampled_from(ADDED), special=FLAG, normalized=FLAG, lstrip=FLAG, single_word=FLAG),
        unique_by=lambda token: token.content,
    ),
}


def save(parts, path):
    tokenizer = Tokenizer(parts["model"])
    for name in parts.keys() - {"model", "added"}:
        setattr(tokenizer, name, parts[name])
    tokenizer.add_tokens(parts["added"])
    path.write_text(json.dumps(json.loads(tokenizer.to_str())))
    return Tokenizer.from_file(str(path)), read_tokenizer_json({"tokenizer.json": path})


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.fixed_dictionaries(PARTS),
    st.fixed_dictionaries({}, optional=PARTS),
    st.lists(st.lists(st.sampled_from([*"abcAB1 é", *ADDED])).map("".join), min_size=3, max_size=3),
)
def test_base_and_difference_encode_and_decode_like_the_folders_own_file(tmp_path, parts, changed, texts):
    base, base_read = save(parts, tmp_path / "base.json")
    own, own_read = save(parts | changed, tmp_path / "own.json")
    change = TextProfile.decode(TextProfile(tokenizer=tokenizer_difference(base_read, own_read)).encode()).tokenizer
    assert changed or change is None
    served = apply(base, change) if change else base
    assert served.get_vocab() == own.get_vocab()
    for text in texts:
        ids = own.encode(text).ids
        assert served.encode(text).ids == ids
        for skip_special_tokens in (True, False):
            assert served.decode(ids, skip_special_tokens) == own.decode(ids, skip_special_tokens)


def test_the_store_reads_a_base_with_only_tekken_json_as_its_executors_do(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    write_tekken(tmp_path, lists_special_tokens=False)
    saved = {"tokenizer.json": tmp_path / "saved", "tokenizer_config.json": tmp_path / "config"}
    read_base_text(ModelFiles(tmp_path)).tokenizer.backend.save(str(saved["tokenizer.json"]))
    saved["tokenizer_config.json"].write_text('{"eos_token": "</s>", "chat_template": "{{ messages }}"}')
    base = read_base(tmp_path)
    assert folder_difference(base, read_adapter(saved, base)) == TextProfile({"default": "{{ messages }}"})

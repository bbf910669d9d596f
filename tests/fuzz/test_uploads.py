"""An upload's config, its tensors' keys, and the header that holds them."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapter_store.reading.base_model import BaseModel
from adapter_store.settings import Limits
from adapter_store.validation import PackOptions, accept
from loradock.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from loradock.errors import InvalidArgument
from loradock.formats.packed import read_packed
from tests.support.fuzzing import changed, damaged, dumps, fuzz, json_files, result_or_refusal

CONFIG = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "r": 2,
    "lora_alpha": 4,
    "use_rslora": False,
    "rank_pattern": {"q_proj": 2},
    "alpha_pattern": {"^model.*_proj": 8},
    "target_modules": ["q_proj"],
    "modules_to_save": [],
    "trainable_token_indices": None,
    "alora_invocation_tokens": [1],
    "init_lora_weights": True,
    "base_model_name_or_path": "base",
    "peft_version": "0.19.1",
}
MODULE = "base_model.model.model.layers.0.self_attn.q_proj"
HEADER = {
    "__metadata__": {"format": "pt"},
    f"{MODULE}.lora_A.weight": {"dtype": "F32", "shape": [2, 64], "data_offsets": [0, 512]},
    f"{MODULE}.lora_B.weight": {"dtype": "F32", "shape": [64, 2], "data_offsets": [512, 1024]},
}
WORDS = [
    *("base_model", "model", "layers", "0", "1", "999999", "self_attn", "mlp", "experts", "gate", "q_proj", "qkv_proj"),
    *("up_proj", "lm_head", "embed_tokens", "norm", "base_layer", "modules_to_save", "token_adapter", "default"),
    *("lora_A", "lora_B", "lora_embedding_A", "trainable_tokens_delta", "weight", "bias", "_orig_mod", ""),
]


def weights(header):
    text = dumps(header)
    return struct.pack("<Q", len(text)) + text + struct.pack("<f", 0.5) * 256


@pytest.fixture(scope="module")
def upload(tmp_path_factory, tiny_llama):
    """The packed adapter, or None for a refusal."""
    base = BaseModel.open(str(tiny_llama))
    folder = tmp_path_factory.mktemp("fuzzed")
    files = {name: folder / name for name in (CONFIG_FILE, WEIGHTS_FILE)}

    def upload(config=None, tensors=None):
        files[CONFIG_FILE].write_bytes(dumps(CONFIG) if config is None else config)
        files[WEIGHTS_FILE].write_bytes(weights(HEADER) if tensors is None else tensors)
        packed = bytearray()
        with result_or_refusal(InvalidArgument):
            accept(files, base, PackOptions(), Limits()).pack(lambda block: packed.extend(bytes(block)))
        return read_packed(packed) if packed else None

    assert upload().entries
    return upload


@st.composite
def respelt_keys(draw):
    words = f"{MODULE}.lora_A.weight".split(".")
    start = draw(st.integers(0, len(words)))
    words[start : start + draw(st.integers(0, 4))] = draw(st.lists(st.sampled_from(WORDS), max_size=4))
    return ".".join(words)


@fuzz
@given(json_files(CONFIG))
def test_a_config_is_refused_or_applies_the_tensors(upload, config):
    packed = upload(config=config)
    assert packed is None or [entry.module for entry in packed.entries] == ["layers.0.q_proj"]


@fuzz
@given(respelt_keys() | damaged(f"{MODULE}.lora_A.weight"))
def test_a_key_is_refused_or_its_tensor_is_applied(upload, key):
    _, first, second = HEADER.values()
    packed = upload(tensors=weights({key: first, key.replace("lora_A", "lora_B"): second}))
    assert packed is None or [entry.rank for entry in packed.entries] == [2]


@fuzz
@given(changed(HEADER).map(weights) | damaged(weights(HEADER)))
def test_a_header_is_refused_or_its_tensors_are_applied(upload, tensors):
    packed = upload(tensors=tensors)
    assert packed is None or [entry.rank for entry in packed.entries] == [2]

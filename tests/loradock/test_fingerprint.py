"""A fingerprint follows a base's weights, and nothing about how they were saved."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from adapter_store.reading.base_model import RETRY_SECONDS, BaseFingerprint, BaseModel
from adapter_store.validation import validate
from loradock.errors import FailedPrecondition
from loradock.fingerprint import check_base, fingerprint
from loradock.model_files import ModelFiles
from testkit.models import load_model, make_model

WEIGHTS = "model.safetensors"


def of(folder):
    return fingerprint(ModelFiles(folder))


def copy_with(source, folder, changed):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(load_file(source / WEIGHTS) | changed, folder / WEIGHTS)
    return folder


def mismatch(recorded, served):
    with pytest.raises(FailedPrecondition) as caught:
        check_base(recorded, served, ["v1-another"], "pirate@2")
    assert caught.value.reason == "BASE_MISMATCH"
    assert all(word in caught.value.message for word in ("pirate@2", served, f"--accept-base {recorded}"))
    return caught.value.message


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mixtral", "granitemoe"])
def test_sharding_layout_and_a_wider_type_change_nothing(model_type, tmp_path):
    base = make_model(tmp_path / "base", model_type, dtype=torch.bfloat16)
    load_model(base).save_pretrained(tmp_path / "wide", max_shard_size="100KB", save_original_format=False)
    assert of(tmp_path / "wide") == of(base)


def test_tied_weight_may_be_stored_once_or_twice(tmp_path):
    base = make_model(tmp_path / "base", tie_word_embeddings=True)
    embedding = load_file(base / WEIGHTS)["model.embed_tokens.weight"]
    assert of(copy_with(base, tmp_path / "twice", {"lm_head.weight": embedding})) == of(base)
    assert of(copy_with(base, tmp_path / "apart", {"lm_head.weight": embedding * 2})) != of(base)


@pytest.mark.parametrize("model_type", ["qwen2", pytest.param("qwen3_moe", marks=pytest.mark.slow), "phi3"])
def test_slight_change_to_any_one_module_shows(model_type, tmp_path):
    base = make_model(tmp_path / "base", model_type, dtype=torch.bfloat16, num_hidden_layers=1)
    original = of(base)
    for name, weight in load_file(base / WEIGHTS).items():
        tuned = (weight.float() + torch.randn(weight.shape) * weight.float().abs().mean() * 0.005).bfloat16()
        assert of(copy_with(base, tmp_path / "tuned", {name: tuned})) != original, name


def test_fingerprints_that_stored_versions_hold_stay_the_same(tmp_path):
    sizes = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1}
    base = make_model(tmp_path, "mixtral", num_local_experts=6, bos_token_id=0, eos_token_id=1, **sizes)
    tensors = load_file(base / WEIGHTS)
    for n, name in enumerate(sorted(tensors)):
        values = (np.arange(tensors[name].numel()) * (n + 1) % 1009 / 7).astype(np.float32)
        tensors[name] = torch.from_numpy(values).view(tensors[name].shape)
    save_file(tensors, base / WEIGHTS)
    assert of(base) == "v1-440185d93b0aef30-2dd6ffd8d333d01f"


def test_mismatch_tells_a_quantised_copy_from_a_merge_and_from_another_model(tiny_llama, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    weight = load_file(tiny_llama / WEIGHTS)[name]
    fp8 = {name: (weight * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    quantised = of(copy_with(tiny_llama, tmp_path / "fp8", fp8))
    original = of(tiny_llama)
    assert "quantised copy" in mismatch(original, quantised)
    assert "quantised copy" in mismatch(quantised, original)
    assert "merged" in mismatch(original, of(copy_with(tiny_llama, tmp_path / "merged", {name: weight * 1.1})))
    assert "another model" in mismatch(original, of(make_model(tmp_path / "other", seed=1)))
    assert "cannot be compared" in mismatch("v2-1234", original)
    for recorded, served, accepted in [
        (original, quantised, [original]),
        (original, original, []),
        ("", original, []),
        (original, "", []),
    ]:
        assert check_base(recorded, served, accepted, "pirate") is None


def test_store_follows_weights_that_are_replaced(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "base")
    base = BaseModel.open(str(folder))
    assert base.fingerprint == of(tiny_llama)
    make_model(folder, seed=1)
    assert base.fingerprint == of(folder) != of(tiny_llama)


def test_upload_for_a_base_without_weights_warns_that_none_is_recorded(tiny_llama, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / tiny_llama.name, ignore=shutil.ignore_patterns(WEIGHTS))
    assert BaseModel.open(str(folder)).fingerprint == ""
    files = {path.name: path for path in tiny_adapters["a"].glob("adapter_*")}
    (warning,) = validate(files, str(folder)).warnings
    assert "no fingerprint" in warning


def test_failure_is_tried_again_only_after_a_while(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "base", ignore=shutil.ignore_patterns("config.json"))
    now = 0.0
    kept = BaseFingerprint(lambda: now)
    assert kept.read(ModelFiles(folder)) == ""
    shutil.copy(tiny_llama / "config.json", folder)
    assert kept.read(ModelFiles(folder)) == ""
    now = RETRY_SECONDS
    assert kept.read(ModelFiles(folder)) == of(tiny_llama)


_VALUES = st.none() | st.integers(-9, 1 << 70) | st.floats() | st.sampled_from(["F32", "F8_E4M3", "I64"])
_FIELDS = _VALUES | st.lists(_VALUES | st.integers(0, 64), max_size=3)
_SPECS = _FIELDS | st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "I64"]) | _FIELDS,
        "shape": st.just([4]) | _FIELDS,
        "data_offsets": st.lists(_VALUES, min_size=2, max_size=2) | st.just([0, 16]) | _FIELDS,
    }
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(spec=_SPECS)
def test_any_header_gives_a_fingerprint_or_a_refusal(spec, tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1}))
    header = json.dumps({"model.norm.weight": spec}).encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    try:
        assert of(folder).startswith("v1-")
    except FailedPrecondition as error:
        assert WEIGHTS in error.message

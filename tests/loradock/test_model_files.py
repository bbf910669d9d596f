"""A base model's files are those that transformers would read, and nothing among them is left out silently."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from adapter_store.models import BaseModels
from adapter_store.reading.base_model import BaseModel
from adapter_store.settings import StoreSettings
from loradock.client.sources.hub import download
from loradock.errors import FailedPrecondition, LoradockError, NotFound
from loradock.fingerprint import fingerprint
from loradock.model.families import describe, served_families
from loradock.model_files import ModelFiles, default_model_id
from loradock.unapplied import unapplied
from testkit.models import load_model, make_model
from tests.support.hub import REPOSITORY, Hub


@pytest.fixture
def base(tmp_path, tiny_llama):
    return shutil.copytree(tiny_llama, tmp_path / "base")


@pytest.fixture
def hub(tmp_path, monkeypatch, base):
    from huggingface_hub import constants, hf_api

    server = Hub()
    server.revisions["main"] = base
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.shutdown()
    server.server_close()


def set_keys(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_revision_pins_the_files_and_leaves_the_id_alone(hub, tmp_path):
    old = make_model(tmp_path / "old", seed=1, num_hidden_layers=1)
    hub.revisions["refs/pr/1"] = old
    pinned = BaseModel.open(f"{REPOSITORY}@refs/pr/1")
    assert pinned.id == default_model_id(REPOSITORY) == REPOSITORY
    assert len(pinned.model.layers) == 1
    assert pinned.files.weight_files()[0].read_bytes() == (old / "model.safetensors").read_bytes()
    assert ModelFiles.open(f"{REPOSITORY}@{pinned.files.commit}") == pinned.files
    assert len(BaseModel.open(REPOSITORY).model.layers) == 2


def test_store_knows_a_pinned_model_by_its_id_and_as_it_was_given(hub, tmp_path):
    settings = StoreSettings(model=(f"{REPOSITORY}@main",), data_dir=tmp_path / "data")
    models = BaseModels(settings)
    assert models.get(REPOSITORY) is models.get(f"{REPOSITORY}@main")
    with pytest.raises(NotFound):
        models.get(f"{REPOSITORY}@v2")


def test_bad_revision_is_refused_by_name(hub, base):
    for source, cause in (
        (f"{REPOSITORY}@v9", "revision 'v9'"),
        (f"{REPOSITORY}@", "no revision"),
        (f"{base}@v1", "is a folder"),
    ):
        with pytest.raises(FailedPrecondition, match=cause):
            ModelFiles.open(source)


@pytest.mark.parametrize(
    "denial, token, cause",
    [
        ((401, "GatedRepo", f"/{REPOSITORY}"), None, "is gated. Accept its terms"),
        ((403, "GatedRepo", f"/{REPOSITORY}"), "hf_dummy", "is gated, and the token"),
        ((401, "RepoNotFound", "/"), None, "is private, or does not exist"),
        ((404, "RepoNotFound", "/"), "hf_dummy", "is private and the token"),
        ((403, "", "/"), "hf_dummy", "access is denied"),
    ],
)
def test_gated_or_private_repository_says_so_and_names_the_variable(hub, base, monkeypatch, denial, token, cause):
    from huggingface_hub import constants

    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (base / name).write_text("{}")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)

    def assert_explained(fetch, *arguments):
        with pytest.raises(LoradockError, match=f"{cause}.*HF_TOKEN") as caught:
            fetch(*arguments)
        assert "hf_dummy" not in caught.value.message

    hub.denial = denial
    assert_explained(ModelFiles.open, REPOSITORY)
    assert_explained(download, REPOSITORY)

    hub.denial = None
    files = ModelFiles.open(REPOSITORY)
    hub.denial = denial
    assert_explained(files.weight_files)
    with pytest.raises(FailedPrecondition, match="HF_TOKEN"):
        files.read_range("model.safetensors", 0, 8)


def test_folder_may_have_an_at_sign_in_its_name(base):
    folder = base.rename(base.with_name("base@2"))
    assert BaseModel.open(str(folder)).id == "base@2"


def test_all_that_transformers_reads_beside_the_weights_is_fetched(hub, base):
    wanted = ["additional_chat_templates/tool_use.jinja", "chat_template.json", "special_tokens_map.json"]
    wanted += ["added_tokens.json", "tekken.json", "tokenizer.model.v3", "adapter_config.json"]
    for name in (*wanted, "pytorch_model.bin", "modeling_custom.py"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(json.dumps({"name": name}))
    ModelFiles.open(REPOSITORY)
    assert set(hub.downloads) >= {*wanted, "config.json", "tokenizer.json", "chat_template.jinja"}
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".bin", ".py"))]


def test_store_reads_a_hub_models_fingerprint_and_biases_without_downloading_it(hub, tmp_path):
    folder = hub.revisions["main"] = make_model(tmp_path / "qwen", "qwen2", shard_size="100KB")
    model = BaseModel.open(REPOSITORY)
    assert model.fingerprint == fingerprint(ModelFiles(folder))
    requests = hub.ranges
    assert model.fingerprint
    assert hub.ranges == requests
    (bias,) = model.biases([model.model.biases["layers.1.k_proj"]])
    assert bias.tolist() == load_model(folder).model.layers[1].self_attn.k_proj.bias.tolist()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_hub_that_serves_no_ranges_leaves_the_fingerprint_empty(hub):
    hub.serves_ranges = False
    model = BaseModel.open(REPOSITORY)
    assert model.fingerprint == ""
    assert not list(model.files.folder.glob("*.safetensors"))


def test_whole_file_wins_over_stale_shards_as_in_transformers(hub, base, tmp_path):
    stale = make_model(tmp_path / "stale", seed=1, shard_size="200KB")
    for path in stale.glob("model*"):
        shutil.copy(path, base)
    for source in (str(base), REPOSITORY):
        (path,) = ModelFiles.open(source).weight_files()
        assert torch.equal(load_file(path)["model.norm.weight"], load_model(base).model.norm.weight)
    (warning,) = unapplied(ModelFiles(base))
    assert "not from 'model-00001" in warning
    set_keys(base, transformers_weights="model.safetensors.index.json")
    assert fingerprint(ModelFiles(base)) == fingerprint(ModelFiles(stale))
    set_keys(base, transformers_weights="other.safetensors")
    with pytest.raises(FailedPrecondition, match="transformers_weights"):
        ModelFiles(base).weight_files()


@pytest.mark.parametrize("model_type", served_families())
def test_every_key_that_transformers_writes_is_read_or_known_to_be_harmless(model_type, tmp_path):
    written = AutoConfig.for_model(model_type).to_dict()
    dropouts = {key: 0.1 for key in written if "drop" in key}
    (tmp_path / "config.json").write_text(json.dumps(written | dropouts))
    assert unapplied(ModelFiles(tmp_path)) == []


@pytest.mark.parametrize(
    ("file", "keys", "name"),
    [
        ("config.json", {"final_logit_softcapping": 30.0, "rope_interleaved": False}, "final_logit_softcapping"),
        ("config.json", {"sliding_window": 16}, "sliding_window"),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "auto_map"),
        ("generation_config.json", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("args.json", {"swift_version": "4.6.0", "system": "Be brief."}, "system"),
        ("args.json", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        *((file, {}, "") for file in ("adapter_config.json", "custom_generate/generate.py", "non_lora_trainables.bin")),
    ],
)
def test_what_is_not_applied_is_refused_unless_it_is_named(file, keys, name, base):
    path = base / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    flag = f"{file}:{name}" if name else file
    with pytest.raises(FailedPrecondition, match=f"start with --ignore {flag}.$"):
        unapplied(ModelFiles(base), ["another.json", f"{file}:another"])
    for ignore in (flag, file):
        (warning,) = unapplied(ModelFiles(base), [ignore])
        assert file in warning and name in warning


def test_what_published_bases_hold_beside_their_settings_needs_no_flag(base):
    own_code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "Xenova/gpt-4o"}
    set_keys(base, auto_map=own_code)
    (base / "generation_config.json").write_text('{"max_new_tokens": 2048, "max_length": 131072, "num_beams": 1}')
    (base / "tokenizer_config.json").write_text('{"clean_up_tokenization_spaces": true}')
    assert unapplied(ModelFiles(base)) == []
    (base / "mtp.safetensors").write_text("")
    set_keys(base, moe_intermediate_size=32)
    in_config, in_weights = unapplied(ModelFiles(base))
    assert "moe_intermediate_size" in in_config and "mtp.safetensors" in in_weights


@pytest.mark.parametrize("keys", [{"is_causal": False}, {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}])
def test_keys_that_change_the_maths_of_any_family_are_problems(keys):
    (problem,) = describe({"model_type": "llama", **keys}).problems
    assert next(iter(keys)) in problem


def test_classifier_or_adapter_as_the_base_is_refused_as_what_it_is(tiny_adapters):
    with pytest.raises(FailedPrecondition, match="is a classifier"):
        describe({"model_type": "qwen2", "architectures": ["Qwen2ForSequenceClassification"]})
    with pytest.raises(FailedPrecondition, match="is an adapter"):
        BaseModel.open(str(tiny_adapters["a"]))

"""What the store makes of adapters that change a vision tower or its processor, and what it exports of them."""

import json
import shutil
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from adapter_store.reading.base_model import BaseModel
from adapter_store.validation import PackOptions, pack, validate
from loradock.adapter_files import choose_text_files
from loradock.errors import InvalidArgument
from loradock.formats.packed import DTYPES, map_packed
from loradock.formats.profile import TextProfile
from loradock.image_settings import is_for_the_prompt, read_image_settings
from loradock.model.families import describe
from testkit.images import FAMILIES, VisionReference, ask, load_processor, make_vision_model, picture
from testkit.models import make_adapter, make_model
from testkit.odd_adapters import PREFIX, adapter_files, read_adapter, write_adapter
from tests.adapter_store.export.test_weights import export
from tests.support.fuzzing import fuzz
from tests.support.images import connector_adapter, tower_adapter

CHAT = [ask("What is ", picture(), "?")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda model_type: make_vision_model(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="module")
def smol(base):
    return base("idefics3")


@pytest.fixture
def trained(smol, tmp_path):
    return tower_adapter(tmp_path / "trained", smol)


def verdict_on(folder, base, **options):
    return validate(adapter_files(folder), str(base), PackOptions(**options))


def logits_of(base, adapter):
    reference = VisionReference(base, adapter)
    return reference.model(**reference.inputs(CHAT)).logits


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
@pytest.mark.parametrize("kind", ["factors", "biases", "connector"])
def test_an_export_gives_the_same_answers_and_the_same_digest(base, model_type, kind, tmp_path):
    model = base(model_type)
    make = connector_adapter if kind == "connector" else tower_adapter
    source = make(tmp_path / "source", model, bias="all" if kind == "biases" else "none")
    verdict, _ = export(source, model, tmp_path / "exported")
    assert "vision_tower" in verdict.modules
    torch.testing.assert_close(logits_of(model, tmp_path / "exported"), logits_of(model, source), atol=1e-4, rtol=0)
    assert verdict_on(tmp_path / "exported", model).digest == verdict.digest


def test_text_only_and_untrained_towers_pack_as_an_adapter_without_a_tower(smol, trained, tmp_path):
    tensors, config = read_adapter(trained)
    of_text = {key: tensor for key, tensor in tensors.items() if "text_model" in key}
    plain = verdict_on(write_adapter(tmp_path / "plain", of_text, config), smol)
    untrained = {key: tensor * (key in of_text or "lora_A" in key) for key, tensor in tensors.items()}
    (trained / "preprocessor_config.json").write_text('{"do_image_splitting": false}')
    assert not plain.profile_digest
    assert verdict_on(trained, smol, text_only=True).digest == plain.digest
    assert verdict_on(write_adapter(tmp_path / "untrained", untrained, config), smol).digest == plain.digest
    assert verdict_on(trained, smol).digest != plain.digest


def test_a_tower_alone_is_an_adapter_and_stays_in_16_bits(smol, tmp_path):
    folder = make_adapter(tmp_path / "a", smol, target_modules=r".*vision_model.*q_proj")
    verdict = pack(adapter_files(folder), str(smol), tmp_path / "packed", PackOptions(fp8=True))
    packed = map_packed(tmp_path / "packed")
    assert verdict.modules == ("vision_tower",) and not verdict.warnings
    assert packed.tensors["tower.vision_model.encoder.layers.1.self_attn.q_proj.a"].dtype == DTYPES["BF16"]
    assert TextProfile.decode(packed.profile).tower_fingerprint.startswith("tower-v1-")
    with pytest.raises(InvalidArgument, match="nothing of that is kept"):
        verdict_on(folder, smol, text_only=True)


def test_the_names_of_transformers_4_mean_the_same_in_an_adapter_and_in_a_checkpoint(base, tmp_path):
    model = base("gemma3")
    source = tower_adapter(tmp_path / "source", model)
    tensors, config = read_adapter(source)
    older = {key.replace("model.vision_tower.", "vision_tower.vision_model."): one for key, one in tensors.items()}
    expected = verdict_on(source, model).digest
    assert verdict_on(write_adapter(tmp_path / "older", older, config), model).digest == expected
    copy = shutil.copytree(model, tmp_path / "base")
    weights = load_file(copy / "model.safetensors")
    renamed = {
        name.replace(".vision_model.", ".").replace("vision_tower.", "vision_tower.vision_model."): one
        for name, one in weights.items()
    }
    save_file(renamed, copy / "model.safetensors")
    assert verdict_on(source, copy).digest == expected


Q = f"{PREFIX}model.vision_model.encoder.layers.0.self_attn.q_proj"
CONNECTOR = f"{PREFIX}model.connector.modality_projection.proj.weight"
DAMAGE = {
    "SHAPE": lambda tensors: tensors | {f"{Q}.lora_A.weight": torch.ones(4, 17)},
    "NOT_FINITE": lambda tensors: tensors | {CONNECTOR: torch.full((64, 64), torch.nan)},
    "MISSING_PARTNER": lambda tensors: {key: one for key, one in tensors.items() if key != f"{Q}.lora_A.weight"},
    "UNKNOWN_MODULE": lambda tensors: {
        key.replace("encoder.layers.1", "encoder.layers.9"): one for key, one in tensors.items()
    },
    "DORA": lambda tensors: tensors | {f"{Q}.lora_magnitude_vector": torch.ones(16)},
    "DUPLICATE": lambda tensors: tensors | {f"{Q}.bias": torch.ones(16), f"{Q}.base_layer.bias": torch.ones(16)},
    "DTYPE": lambda tensors: tensors | {CONNECTOR: torch.ones((64, 64), dtype=torch.int8)},
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_tower_is_held_to_the_rules_of_the_text_model(smol, trained, reason):
    tensors, config = read_adapter(trained)
    with pytest.raises(InvalidArgument) as refusal:
        verdict_on(write_adapter(trained, DAMAGE[reason](tensors), config), smol)
    assert refusal.value.reason == reason


def test_what_cannot_be_served_is_refused_by_name(base, smol, trained, tmp_path):
    tensors, config = read_adapter(trained)
    with pytest.raises(InvalidArgument, match=r"also changes tower\..* does not switch off"):
        verdict_on(write_adapter(tmp_path / "activated", tensors, config | {"alora_invocation_tokens": [5]}), smol)

    gemma = base("gemma4")
    tensors, config = read_adapter(tower_adapter(tmp_path / "sound", gemma))
    sound = {f"{PREFIX}model.audio_tower.proj.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    with pytest.raises(InvalidArgument, match=r"tower for sound.*--text-only"):
        verdict_on(write_adapter(tmp_path / "sound", tensors | sound, config), gemma)

    with pytest.raises(InvalidArgument, match="position embedding takes no LoRA"):
        verdict_on(make_adapter(tmp_path / "positions", smol, target_modules=["position_embedding"]), smol)

    pixtral = make_model(tmp_path / "mistral3", "mistral3")
    with pytest.raises(InvalidArgument, match=r"does not run for this base \(mistral3\)"):
        verdict_on(make_adapter(tmp_path / "pixtral", pixtral, target_modules=["q_proj"]), pixtral)


def test_an_untouched_copy_of_a_module_for_sound_is_dropped(base, tmp_path):
    model = shutil.copytree(base("gemma4"), tmp_path / "base")
    folder = connector_adapter(tmp_path / "a", model)
    expected = verdict_on(folder, model).digest
    name = "model.embed_audio.embedding_projection.weight"
    save_file(load_file(model / "model.safetensors") | {name: torch.ones(4, 4)}, model / "model.safetensors")
    tensors, config = read_adapter(folder)
    assert (
        verdict_on(write_adapter(folder, tensors | {PREFIX + name: torch.ones(4, 4)}, config), model).digest == expected
    )
    with pytest.raises(InvalidArgument, match="tower for sound"):
        verdict_on(write_adapter(folder, tensors | {PREFIX + name: torch.zeros(4, 4)}, config), model)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_defaults_are_those_of_transformers_so_that_a_saved_processor_changes_nothing(base, model_type, tmp_path):
    model = base(model_type)
    described = describe(json.loads((model / "config.json").read_text())).vision.processor
    processor = load_processor(model)
    fresh = json.loads(type(processor.image_processor)().to_json_string())
    assert {
        key: fresh[key] for key in described.defaults if not is_for_the_prompt(key)
    }.items() <= described.defaults.items()
    if model_type != "gemma4_unified":  # which `load_processor` gives other settings
        folder = make_adapter(tmp_path / "a", model, target_modules=r".*(language|text)_model.*v_proj")
        before = verdict_on(folder, model).digest
        processor.save_pretrained(tmp_path / "saved")
        shutil.move(tmp_path / "saved/processor_config.json", folder)
        assert "image_processor" in json.loads((folder / "processor_config.json").read_text())
        assert verdict_on(folder, model).digest == before


def test_a_folders_own_settings_are_kept_and_exported(base, tmp_path):
    model = base("qwen3_vl")
    folder = tower_adapter(tmp_path / "source", model)
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 16, "max_pixels": 200}')
    verdict, _ = export(folder, model, tmp_path / "exported")
    assert verdict.text_changes == ("image settings: size {'shortest_edge': 16, 'longest_edge': 200}",)
    assert verdict_on(tmp_path / "exported", model).digest == verdict.digest
    assert load_processor(model, tmp_path / "exported").image_processor.size["longest_edge"] == 200
    (folder / "preprocessor_config.json").write_text('{"merge_size": 64}')
    with pytest.raises(InvalidArgument, match="merge_size is 64, and the base model's tower needs 2"):
        verdict_on(folder, model)
    (folder / "preprocessor_config.json").write_text('{"max_pixels": "many"}')
    with pytest.raises(InvalidArgument, match=r"preprocessor_config\.json: .*max_pixels must be"):
        verdict_on(folder, model)


def test_a_checkpoint_takes_the_processor_from_the_folder_that_has_its_tokenizer():
    parent = ["tokenizer.json", "processor_config.json"]
    assert choose_text_files([], parent) == ([], parent)
    assert choose_text_files(["preprocessor_config.json"], parent) == (["preprocessor_config.json"], parent[:1])


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["max_pixels", "a"]), inner),
)
_SETTINGS = st.dictionaries(st.sampled_from(["size", "max_pixels", "image_mean", "image_seq_len", "other"]), _JSON)


@fuzz
@given(model_type=st.sampled_from(FAMILIES), inner=_SETTINGS, outer=_SETTINGS)
def test_any_settings_are_refused_or_read_as_finite_json(model_type, inner, outer):
    processor = describe({"model_type": model_type, "vision_config": {}}).vision.processor
    try:
        settings = read_image_settings(processor, processor.defaults, inner, outer)
    except ValueError as error:
        assert "must be a value like" in str(error)
    else:
        assert settings.keys() <= processor.defaults.keys() and json.dumps(settings, allow_nan=False)


def test_a_towers_fingerprint_stays_what_stored_profiles_hold(tmp_path):
    written = {"model_type": "idefics3", "text_config": {"num_hidden_layers": 1}}
    (tmp_path / "config.json").write_text(json.dumps(written))
    tensors = {f"model.vision_model.{n}.weight": torch.arange(n, 6000.0 + n).view(60, 100) / 64 for n in range(70)}
    save_file(tensors | {"model.connector.bias": torch.ones(3)}, tmp_path / "model.safetensors")
    assert BaseModel.open(str(tmp_path)).tower_fingerprint == "tower-v1-d58ef14a762d0856"

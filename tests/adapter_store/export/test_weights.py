"""What PEFT makes of an exported folder equals what it made of the uploaded one, and so does what the store makes."""

import warnings

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict

from adapter_store.export.folder import write_folder
from adapter_store.reading.base_model import BaseModel
from adapter_store.validation import PackOptions, pack
from loradock.errors import FailedPrecondition
from loradock.formats.packed import map_packed
from testkit.models import Reference
from testkit.odd_adapters import CASES, PREFIX, adapter_files, peft, read_adapter, write_adapter
from tests.support.merging import merged
from tests.support.resized import make_resized_adapter

PROMPT = [5, 200, 17, 3, *range(40, 50), 5]
# One for each way of writing a matrix, a bias or rows. The slow run has every kind of adapter on every family.
IN_CI = (
    *("patterns", "lora-bias", "qwen2-all-biases", "phi3-fused", "norms"),
    *("tied-changed-embedding-copy", "tied-saved-embedding", "tied-tokens", "llama-tokens-apart"),
    *("qwen3_moe-router", "qwen3_moe-experts", "per-expert", "qwen3_5-tinker", "gpt_oss-experts", "gemma4-norms"),
)
RESIZED = {
    "saved": (280, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tokens": (274, {"trainable_token_indices": {"embed_tokens": [272, 273], "lm_head": [272, 273]}}),
    "lora": (275, {"target_modules": ["embed_tokens", "lm_head"]}),
    "shrunk": (260, {}),
}


def export(source, base, folder, **options):
    """The verdict on `source`, and the notes of its export to `folder`."""
    packed = folder.with_suffix(".packed")
    verdict = pack(adapter_files(source), str(base), packed, PackOptions(**options))
    return verdict, write_folder(map_packed(packed), BaseModel.open(str(base)), folder)


def load(base, folder, vocab_size=None):
    reference = Reference(base)
    if vocab_size:
        reference.model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Found missing adapter keys")
        reference.model = PeftModel.from_pretrained(reference.model, folder).eval()
    return reference


def assert_same_answers(one, other):
    torch.testing.assert_close(one.logprobs(PROMPT), other.logprobs(PROMPT), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.slow) for n in CASES])
def test_peft_gives_the_same_answers_and_the_store_takes_it_back(name, built_case, tmp_path):
    base, source, reference = built_case(name)
    export(source, base, tmp_path / "once")
    assert_same_answers(load(base, tmp_path / "once"), reference)
    export(tmp_path / "once", base, tmp_path / "twice")
    factors = [tensor for key, tensor in read_adapter(tmp_path / "once")[0].items() if key.endswith("lora_B.weight")]
    if all(torch.equal(b, b.bfloat16().to(b.dtype)) for b in factors):  # an upload rounds those that hold a scale
        assert_same_answers(load(base, tmp_path / "twice"), reference)


def test_a_plain_adapter_comes_back_with_its_own_tensors_and_digest(tiny_llama, tiny_adapters, tmp_path):
    uploaded, notes = export(tiny_adapters["b"], tiny_llama, tmp_path / "once")
    assert export(tmp_path / "once", tiny_llama, tmp_path / "twice")[0].digest == uploaded.digest
    loaded = get_peft_model_state_dict(load(tiny_llama, tmp_path / "once").model)
    torch.testing.assert_close(loaded, read_adapter(tiny_adapters["b"])[0], atol=0, rtol=0)
    assert notes == []
    assert sorted(adapter_files(tmp_path / "once")) == ["adapter_config.json", "adapter_model.safetensors"]


def test_an_fp8_version_answers_as_it_is_served_and_not_as_its_original(tiny_llama, tiny_adapters, tmp_path):
    export(tiny_adapters["b"], tiny_llama, tmp_path / "out", fp8=True)
    assert_same_answers(load(tiny_llama, tmp_path / "out"), merged(tiny_llama, (tmp_path / "out.packed").read_bytes()))


def test_trained_biases_beside_an_embedding_lora_are_written_as_the_bases_own(base_of, tmp_path):
    base = base_of("qwen2")
    source, reference = peft(target_modules=["embed_tokens", "q_proj"], bias="all")(tmp_path / "source", base)
    export(source, base, tmp_path / "out")
    assert_same_answers(load(base, tmp_path / "out"), reference)


def test_an_adapter_without_factors_gets_a_zero_target_so_that_peft_loads_it(tiny_llama, tmp_path):
    def zero_factors(tensors, config):
        tensors |= {key: torch.zeros_like(tensor) for key, tensor in tensors.items() if ".lora_" in key}

    def drop_factors(tensors, config):
        for key in [key for key in tensors if ".lora_" in key]:
            del tensors[key]

    build = peft(zero_factors, after=drop_factors, modules_to_save=["input_layernorm"])
    source, reference = build(tmp_path / "source", tiny_llama)
    export(source, tiny_llama, tmp_path / "out")
    assert_same_answers(load(tiny_llama, tmp_path / "out"), reference)


def test_parts_of_a_fused_matrix_keep_their_different_scales(built_case, tmp_path):
    base, source, reference = built_case("per-expert-mixtral")
    tensors, config = read_adapter(source)
    # The same delta, from twice the scale and half the factor.
    tensors |= {key: tensor / 2 for key, tensor in tensors.items() if key.endswith("w3.lora_B.weight")}
    source = write_adapter(tmp_path / "source", tensors, config | {"alpha_pattern": {"w3": 2 * config["lora_alpha"]}})
    export(source, base, tmp_path / "out")
    assert_same_answers(load(base, tmp_path / "out"), reference)


def test_what_peft_cannot_hold_is_refused_by_name(built_case, tmp_path):
    base, source, _ = built_case("tied-embedding")
    tensors, config = read_adapter(source)
    path = f"{PREFIX}model.layers.0.self_attn.q_proj"
    shapes = {"lora_A.weight": (4, 64), "lora_B.weight": (64, 4), "lora_B.bias": (64,)}
    tensors |= {f"{path}.{part}": torch.ones(shape) for part, shape in shapes.items()}
    write_adapter(tmp_path / "source", tensors, config | {"lora_bias": True})
    with pytest.raises(FailedPrecondition, match=r"layers\.0\.q_proj has a LoRA bias"):
        export(tmp_path / "source", base, tmp_path / "out")


@pytest.mark.parametrize("base_name", ["llama", pytest.param("tied", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RESIZED)
def test_a_resized_vocabulary_keeps_its_size_and_rows(name, base_name, base_of, tmp_path):
    size, config = RESIZED[name]
    base = base_of(base_name)
    reference = make_resized_adapter(tmp_path / "source", base, size, save_embedding_layers=True, **config)
    uploaded, notes = export(tmp_path / "source", base, tmp_path / "once")
    assert notes == [f"Call resize_token_embeddings({size}) on the base model before loading it."]
    assert_same_answers(load(base, tmp_path / "once", size), reference)
    assert export(tmp_path / "once", base, tmp_path / "twice")[0].digest == uploaded.digest

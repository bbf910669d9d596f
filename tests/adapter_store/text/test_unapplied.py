"""Whatever in a folder changes answers is applied or refused, unless the uploader names it."""

import copy
import io
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from adapter_store.export.folder import write_folder
from adapter_store.reading.base_model import BaseModel
from adapter_store.validation import PackOptions, validate
from loradock.errors import InvalidArgument
from loradock.formats.packed import read_packed
from loradock.formats.profile import TextProfile
from loradock.model.comparing import differing_keys
from loradock.model.families import served_families
from testkit.models import CHAT_TEMPLATE
from testkit.odd_adapters import adapter_files

TOKENIZER = "tokenizer_config.json"
GENERATION = "generation_config.json"
ARGS = "args.json"
SWIFT = {"swift_version": "4.6.0", "task_type": "causal_lm", "use_chat_template": True, "system": None}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def pickled(tensors):
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("files", "name"),
    [
        *(
            ({TOKENIZER: {key: True}}, f"{TOKENIZER}:{key}")
            for key in ("add_bos_token", "add_prefix_space", "split_special_tokens", "do_lower_case")
        ),
        ({TOKENIZER: {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}}, f"{TOKENIZER}:auto_map"),
        ({TOKENIZER: {"tokenizer_class": "OwnTokenizer"}}, f"{TOKENIZER}:tokenizer_class"),
        ({GENERATION: {"num_beams": 4}}, f"{GENERATION}:num_beams"),
        ({"config.json": {"rope_theta": 1e6, "dtype": "float16"}}, "config.json:rope_theta"),
        ({"config.json": {"rope_scaling": {"type": "linear", "factor": 2}}}, "config.json:rope_scaling"),
        ({"config.json": {"rope_parameters": LINEAR | {"rope_theta": 1e4}}}, "config.json:rope_scaling"),
        ({"config.json": {"hidden_act": "gelu", "use_cache": False}}, "config.json:hidden_act"),
        ({"config.json": {"num_hidden_layers": 10**12}}, "config.json:num_hidden_layers"),
        ({"config.json": {"model_type": "llava_llama"}}, "config.json:model_type"),
        ({"config.json": {"model_type": "llama", "attention_chunk_size": 8}}, "config.json:attention_chunk_size"),
        ({"config.json": {"model_type": "llama", "auto_map": {"AutoConfig": "own.Own"}}}, "config.json:auto_map"),
        ({"config.json": "["}, "config.json"),
        ({"merges.txt": "a b"}, "merges.txt"),
        ({"chat_template.jinja": CHAT_TEMPLATE, "chat_template.json": {"chat_template": "A"}}, "chat_template.json"),
        ({"non_lora_trainables.bin": pickled({"model.norm.weight": torch.ones(64)})}, "non_lora_trainables.bin"),
        *(
            ({ARGS: SWIFT | {key: value}}, f"{ARGS}:{key}")
            for key, value in {
                "rope_scaling": LINEAR,
                "response_prefix": "Answer:",
                "use_chat_template": False,
                "template": "llama3_2",
                "agent_template": "react_en",
                "new_special_tokens": ["<s>", "<shelf>"],
                "system": "",
            }.items()
        ),
        ({ARGS: {"system": "Of another program."}}, f"{ARGS}:system"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_applied_is_refused_unless_it_is_named(files, name, texts):
    assert texts.refusal(files, "NOT_APPLIED").endswith(f"upload with --ignore {name}.")
    for ignore in {name, name.partition(":")[0]}:
        assert not texts.profile(files, ignore=(ignore, "another.bin"))
        assert texts.verdict.ignored == (ignore,) and "Ignored as asked" in texts.warnings


def test_naming_one_key_accepts_no_other_and_leaves_the_rest_of_the_file_applied(texts):
    files = {GENERATION: {"num_beams": 4, "min_new_tokens": 9, "eos_token_id": 3}}
    with pytest.raises(InvalidArgument, match=f"--ignore {GENERATION}:min_new_tokens"):
        texts.profile(files, ignore=(f"{GENERATION}:num_beams",))
    assert texts.profile(files, ignore=(GENERATION,)).end_token_ids == (3,)


def test_what_ordinary_trainers_save_needs_no_flag(texts):
    texts.change_base({GENERATION: {"suppress_tokens": [7]}})
    config = json.loads((texts.base / "config.json").read_text())
    older = {key: value for key, value in config.items() if key != "rope_parameters"}
    for files in (
        {"config.json": config | {"use_cache": False, "eos_token_id": 3, "max_position_embeddings": 1 << 20}},
        {"config.json": older | {"rope_theta": 10000, "rope_scaling": None, "model_name": "tiny"}},
        {"config.json": {"learning_rate": 1e-4, "epochs": 3}, ARGS: {"learning_rate": 1e-4, "template": "alpaca"}},
        {ARGS: SWIFT | {"template": "granite", "model_type": "granite", "new_special_tokens": ["<s>"]}},
        {GENERATION: {"suppress_tokens": [7], "max_new_tokens": 64, "max_length": 4096}},
        {TOKENIZER: {"response_schema": {"type": "object"}, "clean_up_tokenization_spaces": True, "max_pixels": 9}},
        {TOKENIZER: {"legacy": True, "tokenizer_class": "Qwen2Tokenizer"}, "tokenizer.json": texts.tokenizer},
        {"non_lora_trainables.bin": pickled({})},
    ):
        assert not texts.profile(files) and texts.warnings == ""


def test_files_that_stayed_behind_are_judged_by_name(plain):
    def verdict(*unused, **options):
        return validate(plain.save(), str(plain.base), PackOptions(**options), unused)

    assert verdict("pytorch_model_fsdp.bin", "value_head.safetensors", "modeling_phi3.py").warnings == ()
    assert verdict("tekken.json", base_text=True).warnings == ()
    with pytest.raises(InvalidArgument) as caught:
        verdict("tekken.json", "my \x1b[2J.pt", *(f"{n}.pt" for n in range(90)), ignore=("0.pt",))
    assert len(caught.value.problems) == 91 and len(caught.value.message) < 2000
    with pytest.raises(InvalidArgument, match=r"--ignore 'my \\x1b\[2J\.pt'"):
        verdict("my \x1b[2J.pt")
    assert verdict("mm_projector.bin", ignore=("mm_projector.bin",)).ignored == ("mm_projector.bin",)


def test_swifts_system_prompt_is_kept_and_exported(texts, tmp_path):
    files = {ARGS: SWIFT | {"system": "Sort\nparcels."}}
    assert not texts.profile(files, base_text=True)
    assert texts.profile(files) == TextProfile(system_prompt="Sort\nparcels.")
    assert texts.verdict.text_changes == (r"system prompt: 'Sort\nparcels.'",)
    packed = read_packed(texts.bench.packed)
    assert json.loads(packed.profile)["version"] == 3
    write_folder(packed, BaseModel.open(str(texts.base)), tmp_path)
    exported = {name: path for name, path in adapter_files(tmp_path).items() if "/" not in name and "." in name}
    assert validate(exported, str(texts.base)).digest == texts.verdict.digest


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", "{{ raise_exception('No system role.') }}"])
def test_swifts_system_prompt_is_refused_where_the_template_would_not_show_it(template, texts):
    texts.change_base({"chat_template.jinja": template})
    files = {ARGS: SWIFT | {"system": "Sort parcels."}}
    assert f"--ignore {ARGS}:system" in texts.refusal(files, "NOT_APPLIED")
    assert not texts.profile(files, ignore=(f"{ARGS}:system",))


@pytest.mark.parametrize("model_type", served_families())
def test_a_config_that_transformers_saved_again_describes_the_same_model(model_type):
    is_nested = served_families()[model_type].packaging.nested
    published = {"model_type": model_type} | ({"text_config": {"num_hidden_layers": 12}} if is_nested else {})
    saved = json.loads(AutoConfig.for_model(**copy.deepcopy(published)).to_json_string(use_diff=False))
    assert differing_keys(published, saved) == differing_keys(saved, saved) == []
    saved.get("text_config", saved)["rms_norm_eps"] = 0.5
    assert differing_keys(published, saved) == ["rms_norm_eps"]


def test_any_json_in_the_settings_of_training_gives_a_verdict(texts):
    scalars = (
        st.none() | st.booleans() | st.integers(-2, 10**12) | st.floats() | st.sampled_from(["", "yarn", "\ud800"])
    )
    keys = st.sampled_from(
        [
            *("model_type", "text_config", "rope_scaling", "rope_parameters", "rope_type", "factor", "head_dim"),
            *("layer_types", "auto_map", "quantization_config", "swift_version", "system", "template", "task_type"),
            *("new_special_tokens", "agent_template", "quant_method", "num_hidden_layers", "architectures"),
        ]
    )
    values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3))

    @settings(derandomize=True, deadline=None, database=None, max_examples=80)
    @given(st.dictionaries(keys, values, max_size=5), st.sampled_from([{}, {"model_type": "llama"} | SWIFT]))
    def check(written, usual):
        try:
            texts.profile({"config.json": usual | written, ARGS: usual | written})
        except InvalidArgument as refusal:
            assert {problem.place for problem in refusal.problems} <= {"config.json", ARGS}
        else:
            assert texts.verdict.ignored == ()

    check()

import json
import math
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from peft.utils.other import get_pattern_key

from adapter_store.reading.config import read_config
from adapter_store.reading.findings import Findings

PATH = "model.layers.3.self_attn.q_proj"
PEFT_KEYS = [field.name for field in fields(LoraConfig)]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def read(config, timeout=2.0):
    """PATH's rank and scale, or the problems."""
    data = config if isinstance(config, bytes) else json.dumps({"peft_type": "LORA"} | config).encode()
    findings = Findings()
    with findings:
        result = read_config(data, findings, timeout).rank_and_scale(PATH)
    return findings.problems or result


def refusal(config, reason, **options):
    (problem,) = read(config, **options)
    assert problem.reason == reason
    return f"{problem.place}: {problem.message}"


def test_every_default_that_peft_writes_is_accepted(tmp_path):
    LoraConfig().save_pretrained(tmp_path)
    assert read((tmp_path / "adapter_config.json").read_bytes()) == read({}) == (8, 1.0)


def test_oldest_and_torchtune_configs_are_accepted():
    assert read({"r": 4, "lora_alpha": 32, "enable_lora": None, "merge_weights": False, "bias": "none"}) == (4, 8.0)
    assert read({"r": 8, "lora_alpha": 4.5, "target_modules": ["q_proj"]}) == (8, 4.5 / 8)


def test_rslora_divides_by_the_root_of_the_modules_own_rank():
    assert read({"lora_alpha": 6, "use_rslora": True, "rank_pattern": {"q_proj": 5}}) == (5, 6 / math.sqrt(5))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_config_reads_alike_however_it_was_saved(encoding):
    config = {"r": 4, "base_model_name_or_path": "C:\\modèles", "lora_alpha": 10, "peft_type": "LORA"}
    assert read(json.dumps(config, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode(encoding)) == (4, 2.5)


@pytest.mark.parametrize(
    "key",
    [
        *("task_type", "revision", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("fan_in_fan_out", "lora_dropout", "inference_mode", "peft_version", "auto_mapping", "merge_weights", "bias"),
        *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
        *("lora_ga_config", "velora_config", "monteclora_config", "base_model_name_or_path"),
    ],
)
def test_keys_without_effect_may_hold_anything(key):
    assert read({key: ["(unclosed", {"x": 1}]}) == (8, 1.0)


def test_unknown_key_is_accepted_only_when_unset():
    for value in (None, False, "", [], {}):
        assert read({"use_new_thing": value}) == (8, 1.0)
    for value in (True, 0, 1.5, "no", [0], {"a": None}):
        assert "use_new_thing" in refusal({"use_new_thing": value}, "UNKNOWN_KEY")


@pytest.mark.parametrize(
    "config",
    [
        {"layer_replication": [[0, 1]]},
        {"use_qalora": True},
        {"use_bdlora": {"nblocks": 2}},
        {"arrow_config": {"top_k": 3}},
        {"kasa_config": {"beta": 1}},
        {"megatron_config": {"tensor_model_parallel_size": 2}},
        {"enable_lora": [True, False, True]},
        {"enable_lora": []},
    ],
)
def test_variants_with_another_forward_pass_are_refused(config):
    assert refusal(config, "LORA_VARIANT").startswith(next(iter(config)))


def test_dora_is_refused():
    assert "DoRA" in refusal({"use_dora": True}, "DORA")


def test_initialisations_that_rewrite_the_base_are_refused():
    for value in (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"):
        assert read({"init_lora_weights": value}) == (8, 1.0)
    for value in ("pissa", "pissa_niter_4", "olora", "corda", "astra", "lora_ga", "loftq", "tomorrow"):
        assert "path_initial_model_for_weight_conversion" in refusal({"init_lora_weights": value}, "CHANGED_BASE")


@pytest.mark.parametrize(
    ("config", "looks_like"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"peft_type": "lora"}, 'exactly as "LORA"'),
        ({"config": {"reduction_factor": 8}, "model_class": "SomeAdapterModel"}, "AdapterHub"),
        ({"architectures": ["LlamaForCausalLM"]}, "base model's config.json"),
        ({"r": 8}, "hand-written"),
    ],
)
def test_other_formats_are_named(config, looks_like):
    assert looks_like in refusal(json.dumps(config).encode(), "NOT_LORA")


@pytest.mark.parametrize(
    "config",
    [
        *({"r": value} for value in (0, -1, 1.5, "8", True, None, 10**400)),
        *({"lora_alpha": value} for value in (math.nan, math.inf, "16", None)),
        {"use_rslora": "false"},
        {"rank_pattern": {"q_proj": 0}},
        {"alpha_pattern": ["q_proj"]},
        {"alpha_pattern": {"(": 1}},
        {"modules_to_save": "lm_head"},
        {"trainable_token_indices": [-1]},
        {"lora_B_layout": "other"},
    ],
)
def test_values_of_the_wrong_kind_are_refused(config):
    assert refusal(config, "BAD_CONFIG").startswith(next(iter(config)))


@pytest.mark.parametrize("data", [b"", b"[]", b'{"r": 8,}', b"[" * 100_000, b'{"r": 8, "r": 16}'], ids=range(5))
def test_broken_json_is_refused(data):
    refusal(data, "BAD_CONFIG")


@pytest.mark.parametrize(
    "key", [r"(.|..|\w)*(.*)*\3\4\d{3}", "((a{999}){999}){999}", "(?x:a{9 9 9 9})", "a" * 2000], ids=range(4)
)
def test_costly_patterns_are_refused(key):
    refusal({"alpha_pattern": {key: 1}}, "REGEX_LIMIT", timeout=0.05)


_PIECES = [
    "model",
    "layers",
    "3",
    "self_attn",
    "self",
    "attn",
    "q_proj",
    "proj",
    ".",
    r"\.",
    ".*",
    r"\d{1,2}",
    "^",
    "|",
]


@seeded
@given(st.lists(st.lists(st.sampled_from(_PIECES), max_size=5).map("".join), max_size=4))
def test_patterns_match_as_in_peft(keys):
    table = {key: 10 + n for n, key in enumerate(keys)}
    assert read({"r": 1, "alpha_pattern": table}) == (1, table.get(get_pattern_key(table, PATH), 8))


_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a()[]{}*+?\\|.1,<>P", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a(*{1\\", max_size=4), inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(st.binary(max_size=40) | st.dictionaries(st.sampled_from(PEFT_KEYS), _json, max_size=8))
def test_any_config_gets_a_verdict(config):
    verdict = read(config)
    if isinstance(verdict, tuple):
        assert verdict[0] >= 1 and math.isfinite(verdict[1])
    else:
        assert all(problem.message.isprintable() for problem in verdict)

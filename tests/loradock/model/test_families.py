"""Each family reads a config.json as transformers does, and names what transformers' model holds."""

import copy
import json
import pickle

import pytest
import torch
from transformers import AutoConfig

from loradock.errors import FailedPrecondition
from loradock.model.families import describe, served_families
from loradock.model.parts import Matrix
from testkit.models import DENSE_GRANITE_4, model_class
from testkit.shapes import QWEN3_30B_A3B, TINY
from testkit.towers import in_tower, written_config

FAMILIES = sorted(served_families())
# Each brings in defaults that a bare config never reads.
SWITCHES = {
    "bare": {},
    "sliding": {"use_sliding_window": True},
    "other heads": {"num_attention_heads": 64},
    "old rope": {"rope_scaling": {"type": "default"}, "rope_theta": 700.0},
    "rope without a base": {"rope_scaling": {"type": "default"}},
}


def filled_in(written):
    """The config.json that transformers would save for it, with every key."""
    return json.loads(AutoConfig.for_model(**copy.deepcopy(written)).to_json_string(use_diff=False))


@pytest.mark.parametrize("switches", SWITCHES)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_omitted_keys_get_the_defaults_of_transformers(model_type, switches):
    written = written_config(model_type, SWITCHES[switches])
    model = describe(written)
    assert model == describe(filled_in(written))
    needs_its_own_rope = model_type == "ministral3" and "rope_scaling" in SWITCHES[switches]
    assert bool(model.problems) == (needs_its_own_rope or model_type == "granitemoehybrid")  # its default has Mamba


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_default_is_one_that_transformers_has(model_type):
    defaults = dict(served_families()[model_type].defaults)
    config = AutoConfig.for_model(model_type).get_text_config()
    if "partial_rotary_factor" in defaults:
        assert defaults.pop("partial_rotary_factor") == config.rope_parameters["partial_rotary_factor"]
    defaults.pop("rope_theta", None)  # it depends on the layer and on `rope_parameters`, so the test above holds it
    declared = {config.attribute_map.get(key, key): field.default for key, field in config.__dataclass_fields__.items()}
    assert defaults == {key: declared[key] for key in defaults}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_weights_have_the_names_and_shapes_of_transformers(model_type):
    """With switches that only some families know. transformers ignores them in the others."""
    switches = {"attention_bias": True, "mlp_bias": True, "pad_token_id": None, "full_attention_interval": 2}
    switches |= DENSE_GRANITE_4 if model_type == "granitemoehybrid" else {}
    written = written_config(model_type, TINY | switches | {"num_hidden_layers": 2})
    with torch.device("meta"):
        reference = model_class(model_type).from_config(AutoConfig.for_model(**copy.deepcopy(written)))
    expected = {name: tuple(tensor.shape) for name, tensor in reference.state_dict().items() if not in_tower(name)}
    model = describe(written, expected)
    tables = [model.layer_embedding.table] if model.layer_embedding else []
    described = {parameter.weight: parameter.shape for parameter in (*model.parameters, *tables)}
    for weight in model.weights.values():
        if not isinstance(weight, Matrix) or weight.kind == "embedding":
            described[weight.weight] = weight.shape
            continue
        *experts, _, columns = weight.shape
        for tensor in next(layout for layout in weight.layouts if layout[0].weight in expected):
            matrix = (columns, tensor.rows) if weight.transposed else (tensor.rows, columns)
            described[tensor.weight] = (*experts, *matrix)
            if tensor.bias:
                described[tensor.bias] = (*experts, tensor.rows)
    assert described == expected


def test_matrices_are_split_as_transformers_splits_them():
    plan = AutoConfig.for_model("llama").base_model_tp_plan
    (layer,) = describe(TINY).layers
    splits = {
        target.path.replace(".0.", ".*."): {"rows": "colwise", "columns": "rowwise"}[matrix.split]
        for matrix in (*layer.mixer.matrices, *layer.feed_forward.matrices)
        for target in matrix.targets
    }
    assert splits == {path: split for path, split in plan.items() if path.startswith("layers.")}


def test_canonical_names_keep_the_order_that_digests_depend_on():
    model = describe(QWEN3_30B_A3B | {"num_hidden_layers": 2, "mlp_only_layers": [0]})
    first = ["input_layernorm", "q_proj", "k_proj", "v_proj", "o_proj", "post_attention_layernorm", "q_norm", "k_norm"]
    dense = ["gate_proj", "up_proj", "down_proj"]
    experts = ["router", "experts.gate_proj", "experts.up_proj", "experts.down_proj"]
    assert list(model.modules) == [
        "embed_tokens",
        *(f"layers.0.{name}" for name in first + dense),
        *(f"layers.1.{name}" for name in first + experts),
        "norm",
        "lm_head",
    ]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_only_a_bad_size_keeps_a_base_from_the_store(model_type):
    every_block = {"num_hidden_layers": 2, "mlp_only_layers": [0], "use_sliding_window": True}
    sound = TINY | every_block | {"full_attention_interval": 2}
    if model_type in ("gemma4", "gemma4_text"):
        sound |= {"enable_moe_block": True, "num_experts": 2, "moe_intermediate_size": 16}
    sizes = ("_size", "_heads", "hidden_layers", "_dim", "_local_experts", "num_experts", "_step", "_layer_input")
    keys = [*served_families()[model_type].defaults, "rope_scaling", "rope_parameters", "layer_types"]
    modules = describe(written_config(model_type, sound)).modules
    for key in keys:
        for value in ("text", -1.5, [["nested"]], {"rope_type": [], "rope_theta": {}}):
            if key.endswith(sizes):
                with pytest.raises(FailedPrecondition, match=f"{key} must be a positive integer"):
                    describe(written_config(model_type, sound | {key: value}))
            elif key != "layer_types" or not model_type.startswith("gemma4"):  # whose heads follow the layer's type
                assert describe(written_config(model_type, sound | {key: value})).modules == modules


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types is not supported for mistral"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "by layer type"),
        ({"model_type": "granitemoe", "logits_scaling": None}, "logits_scaling must be a number"),
        *(
            ({"model_type": "granitemoehybrid", **DENSE_GRANITE_4, **hybrid}, "only without Mamba layers and experts")
            for hybrid in ({"layer_types": ["mamba"]}, {"num_local_experts": 4}, {"position_embedding_type": "nope"})
        ),
    ],
)
def test_maths_that_a_description_cannot_hold_is_named_for_the_executor(changes, named):
    (problem,) = describe(TINY | changes).problems
    assert named in problem


def test_description_reaches_the_front_whole():
    model = describe(QWEN3_30B_A3B)
    assert pickle.loads(pickle.dumps(model)) == model

"""The same LoRA as other trainers lay it out packs to the same bytes. A file that is broken is told why."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from adapter_store.validation import validate
from loradock.errors import InvalidArgument
from testkit.odd_adapters import PREFIX

EXPERTS = 3
BLOCK = f"{PREFIX}model.layers.0.mlp.experts"
MLX_CONFIG = {"fine_tune_type": "lora", "iters": 100, "lora_parameters": {"rank": 4, "scale": 1.5, "dropout": 0.1}}


def restacked(tensors, layout):
    """`layout(block, projection, factor, stack)` yields keys and tensors. A is [E, r, in] and B is [E, out, r]."""
    found = {}
    for key, tensor in tensors.items():
        block, is_expert, rest = key.partition(".experts.")
        if not is_expert:
            found[key] = tensor
            continue
        factor = "A" if "lora_A" in rest else "B"
        stack = (
            tensor.unflatten(0, (EXPERTS, -1)) if factor == "A" else tensor.unflatten(1, (-1, EXPERTS)).movedim(2, 0)
        )
        found |= dict(layout(f"{block}.experts", "gate_up" if "base_layer" in rest else "down", factor, stack))
    return found


def megatron(block, projection, factor, stack):
    yield f"{block}.{projection}_proj.lora_{factor}.weight", stack


def for_vllm(block, projection, factor, stack):
    wrapper = ".base_layer" if projection == "gate_up" else ""
    yield f"{block}{wrapper}.lora_{factor}.weight", stack if factor == "A" else stack.movedim(0, 2)


def automodel(block, projection, factor, stack):
    yield f"{block}.lora_{projection.replace('_', '_and_')}_{factor}", stack.mT


def apart(block, projection, factor, stack):
    halves = stack.chunk(2, 1) if factor == "B" else (stack, stack)
    for name, values in {"down": stack}.items() if projection == "down" else zip(("gate", "up"), halves, strict=True):
        yield f"{block}.{name}_proj.lora_{factor}.weight", values


def as_mlx(tensors):
    found = {}
    for key, tensor in tensors.items():
        path, is_factor, ending = key.removeprefix(PREFIX).partition(".lora_")
        if is_factor:
            name = f"{path.replace('.experts.', '.switch_mlp.')}.lora_{'a' if 'A' in ending else 'b'}"
            found[name] = (tensor if tensor.ndim == 3 else tensor.T).clone(memory_format=torch.contiguous_format)
    return found


def validate_mlx(folder, base, tensors, config=MLX_CONFIG):
    files = {name: folder / name for name in ("adapters.safetensors", "adapter_config.json")}
    save_file(tensors, files["adapters.safetensors"])
    files["adapter_config.json"].write_text(json.dumps(config))
    return validate(files, str(base))


@pytest.mark.parametrize("layout", [megatron, for_vllm, automodel])
@pytest.mark.parametrize("case", ["qwen3_moe-experts", "granitemoe-experts", "gemma4-experts"])
def test_stacked_experts_equal_pefts(case, layout, odd):
    adapter = odd(case)
    adapter.config["alpha_pattern"] = {"experts.down_proj": 11}
    digest = adapter.pack().digest
    adapter.tensors = restacked(adapter.tensors, layout)
    del adapter.config["target_parameters"], adapter.config["peft_version"]
    assert adapter.pack().digest == digest


def test_shared_factor_beside_one_tensor_for_each_expert(odd):
    adapter = odd("per-expert-up-only")
    shared = adapter.tensors[f"{BLOCK}.0.up_proj.lora_A.weight"]
    keys = [f"{BLOCK}.{expert}.up_proj.lora_A.weight" for expert in range(EXPERTS)]
    adapter.tensors |= dict.fromkeys(keys, shared)
    digest = adapter.pack().digest
    adapter.tensors[f"{BLOCK}.up_proj.lora_A.weight"] = shared[None]
    adapter.refusal("DUPLICATE")
    adapter.tensors = {key: tensor for key, tensor in adapter.tensors.items() if key not in keys}
    assert adapter.pack().digest == digest


def test_stack_of_gate_and_up_is_refused_where_their_order_is_unknown(odd):
    adapter = odd("gpt_oss-experts")
    adapter.tensors = restacked(adapter.tensors, megatron)
    assert "alternate" in adapter.refusal("EXPERT_LAYOUT")


@pytest.mark.parametrize("case", ["llama", "phi3-fused", "llama-embedding-and-head", "experts-by-module-names"])
def test_mlx_folder_equals_pefts(case, odd, tmp_path):
    adapter = odd(case)
    if case.startswith("experts"):  # PEFT doubles the rank of a fused matrix, and MLX has one rank for all
        for key, tensor in adapter.tensors.items():
            if "experts.base_layer" in key:
                adapter.tensors[key] = tensor[: 4 * EXPERTS] if "lora_A" in key else tensor[:, : 4 * EXPERTS]
        adapter.config |= {"rank_pattern": {}, "alpha_pattern": {}}
    tensors = as_mlx(restacked(adapter.tensors, apart))
    assert validate_mlx(tmp_path, adapter.base, tensors).digest == adapter.pack().digest


def test_mlx_embedding_adapts_a_tied_head_too(odd, tmp_path):
    adapter = odd("tying-lora-without-head")
    assert validate_mlx(tmp_path, adapter.base, as_mlx(adapter.tensors)).digest == adapter.pack().digest


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (MLX_CONFIG | {"fine_tune_type": "dora"}, "DORA"),
        (MLX_CONFIG | {"fine_tune_type": "full"}, "NOT_LORA"),
        (MLX_CONFIG | {"lora_parameters": {"rank": 4}}, "BAD_CONFIG"),
        (MLX_CONFIG | {"lora_parameters": {"rank": 8, "scale": 2}}, "CONFIG_MISMATCH"),
        (MLX_CONFIG | {"lora_parameters": {"rank": 4, "scale": 2, "use_rslora": True}}, "UNKNOWN_KEY"),
        ({"lora_layers": 2, "lora_parameters": {"rank": 4, "scale": 10, "alpha": 16}}, "BAD_CONFIG"),
        ({"peft_type": "LORA", "r": 4}, "UNKNOWN_TENSOR"),
    ],
)
def test_mlx_config_that_leaves_the_maths_in_doubt_is_refused(config, reason, odd, tmp_path):
    adapter = odd("llama")
    with pytest.raises(InvalidArgument) as caught:
        validate_mlx(tmp_path, adapter.base, as_mlx(adapter.tensors), config)
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda key, tensor: tensor.flatten()[: tensor.numel() // 2], "FSDP"),
        (lambda key, tensor: tensor.T, "transposed"),
        (lambda key, tensor: tensor.chunk(2)[0] if "lora_B" in key else tensor, "one rank's shard"),
    ],
)
def test_broken_factors_are_not_blamed_on_the_base(change, cause, plain):
    plain.tensors = {key: change(key, tensor) for key, tensor in plain.tensors.items()}
    plain.refusal("SHAPE")
    assert all(cause in problem.message and "Upload to the base" not in problem.message for problem in plain.problems)


def test_experts_at_another_rank_than_the_configs_are_told_how_to_say_so(odd):
    adapter = odd("qwen3_moe-experts")
    adapter.config["rank_pattern"] = {}
    assert "rank_pattern" in adapter.refusal("EXPERT_COUNT")
    adapter.tensors = restacked(adapter.tensors, megatron)
    assert "rank_pattern" in adapter.refusal("CONFIG_MISMATCH")


def test_any_stack_gets_a_verdict(odd):
    adapter = odd("qwen3_moe-down-only")
    _, width = adapter.tensors[f"{BLOCK}.lora_A.weight"].shape
    names = ["w1.lora_A.weight", "lora_down_A", "lora_down_B", "lora_gate_and_up_B", "0.down_proj.lora_B.weight"]
    modules = ["", "base_layer.", "gate_up_proj.", "down_proj."]
    names += [f"{module}lora_{factor}.weight" for module in modules for factor in "AB"]
    shapes = st.lists(st.sampled_from([0, 1, 2, EXPERTS, 64, width, 2 * width]), max_size=3)

    @settings(derandomize=True, deadline=None, database=None, max_examples=150)
    @given(st.dictionaries(st.sampled_from(names), shapes, min_size=1, max_size=3))
    def check(stacks):
        adapter.tensors = {f"{BLOCK}.{name}": torch.ones(shape) for name, shape in stacks.items()}
        try:
            assert adapter.pack().ranks == (2,)
        except InvalidArgument as refusal:
            assert all(problem.place.startswith(BLOCK) for problem in refusal.problems)

    check()

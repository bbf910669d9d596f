"""Sorts a file's tensors by the module that they change, however their keys are spelt."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from adapter_store.reading.config import NOT_DORA
from adapter_store.reading.findings import Findings, Refusal, some
from adapter_store.reading.tensors import FLOATS, Tensor
from loradock.adapter_files import WEIGHTS_FILE
from loradock.names import quote
from loradock.shapes import ModelShape

GATE_UP = ("experts.gate_proj", "experts.up_proj")
DOWN = ("experts.down_proj",)
OTHER_BASE = "Upload to the base model that the adapter was trained on."

# What torch.compile, FSDP and activation checkpointing put into a module's path.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_NAME = r"(?:\.(?P<adapter>[^.]+))?"
# The first that matches says what part of its module a tensor is.
_PARTS = {
    part: re.compile(rf"(?:module\.)?(?:base_model\.model\.)?(?P<path>.+?)\.{ending}", re.DOTALL)
    for part, ending in {
        "lora_A": rf"lora_A{_NAME}\.weight",
        "lora_B": rf"lora_B{_NAME}\.weight",
        "lora_B.bias": rf"lora_B{_NAME}\.bias",
        "lora_embedding_A": rf"lora_embedding_A{_NAME}",
        "lora_embedding_B": rf"lora_embedding_B{_NAME}",
        "tokens": rf"token_adapter\.trainable_tokens_delta{_NAME}",
        "saved": rf"modules_to_save{_NAME}\.weight",
        "base": r"(?:(?:token_adapter\.)?base_layer|original_module)\.weight",
        "weight": r"weight",
        "bias": r"(?:base_layer\.)?bias",
    }.items()
}
WHOLE_PARTS = ("saved", "base", "weight")
_LINEAR_PARTS = ("lora_A", "lora_B", "lora_B.bias")
_PARTS_BY_KIND = {
    "linear": _LINEAR_PARTS,
    "experts": _LINEAR_PARTS,
    "embedding": ("lora_embedding_A", "lora_embedding_B", "tokens", *WHOLE_PARTS),
    "head": (*_LINEAR_PARTS, "tokens", *WHOLE_PARTS),
    "norm": WHOLE_PARTS,
}
_ROOT = re.compile(r"(?:language_model\.)?(?:model\.)?(?:language_model\.)?(?:layers\.(0|[1-9][0-9]{0,5})\.)?")
_ANY_EXPERT = re.compile(r"(mlp|block_sparse_moe)\.(experts|gate|router|input_linear|output_linear)(\.|$)")


@dataclass(frozen=True)
class Site:
    """A module as PEFT saw it. A fused one stands for several of ours, whose outputs it stacks in this order."""

    modules: tuple[str, ...]
    # An expert's number; "all" for a parameter that holds every expert, and "outer" if its key does not say which.
    expert: int | Literal["all", "outer"] | None = None


@dataclass
class Group:
    path: str = ""  # what PEFT matched the config's patterns against
    parts: dict[str, Tensor] = field(default_factory=dict)
    usable: bool = True  # false once one of its tensors is refused, so that no follow-up problems are reported


def group_tensors(tensors: dict[str, Tensor], shape: ModelShape, findings: Findings) -> dict[Site, Group]:
    if not tensors:
        findings.refuse(WEIGHTS_FILE, "NO_TENSORS", "it holds no tensors. Save it again with PEFT's save_pretrained.")
    elif not any("lora_" in name for name in tensors) and any(name.endswith("o_proj.weight") for name in tensors):
        findings.refuse(
            WEIGHTS_FILE,
            "FULL_MODEL",
            "this is a whole or merged model, not an adapter. Save the PEFT model before merge_and_unload.",
        )
        return {}
    groups: dict[Site, Group] = defaultdict(Group)
    adapters = set()
    for tensor in tensors.values():
        with findings:
            path, part, adapter = _split(tensor.name)
            site = _locate(tensor.name, path, shape)
            _check_part(tensor.name, part, site, shape)
            adapters.add(adapter)
            group = groups[site]
            group.path = path
            twin = group.parts.setdefault(part, tensor)
            usable, group.usable = group.usable, False
            if twin is not tensor:
                raise Refusal(tensor.name, "DUPLICATE", f"it is the same weight as {quote(twin.name)}. Keep one.")
            _check_tensor(tensor)
            group.usable = usable
    if len(names := sorted(quote(name, 40) for name in adapters if name)) > 1:
        findings.refuse(
            WEIGHTS_FILE, "SEVERAL_ADAPTERS", f"it holds the adapters {some(names, 4)}. Save each to its own file."
        )
    return {site: group for site, group in groups.items() if group.usable}


def _split(key: str) -> tuple[str, str, str | None]:
    """The module's path, the part, and the adapter's name if the key has one."""
    if "lora_magnitude_vector" in key:
        raise Refusal(key, "DORA", NOT_DORA)
    if len(key) <= 500:
        bare = ".".join(piece for piece in key.split(".") if piece not in _WRAPPERS)
        for part, pattern in _PARTS.items():
            if match := pattern.fullmatch(bare):
                return match["path"], part, match.groupdict().get("adapter")
    raise Refusal(key, "UNKNOWN_TENSOR", "this is no part of a plain LoRA adapter. Save it with save_pretrained.")


def _locate(key: str, path: str, shape: ModelShape) -> Site:
    root = _ROOT.match(path)
    assert root  # every piece of it is optional
    layer, rest = root[1], path[root.end() :]
    if layer is None:
        site = Site((rest,)) if rest in ("embed_tokens", "norm", "lm_head") else None
    elif int(layer) >= shape.num_layers:
        raise Refusal(key, "UNKNOWN_MODULE", f"the base model has only {shape.num_layers} layers. {OTHER_BASE}")
    elif _ANY_EXPERT.match(rest) and int(layer) not in shape.expert_layers:
        raise Refusal(key, "NO_EXPERTS", f"layer {layer} of the base model is dense, without experts. {OTHER_BASE}")
    elif site := _in_layer(rest, shape) or _in_experts(key, rest, shape):
        site = Site(tuple(f"layers.{layer}.{module}" for module in site.modules), site.expert)
    if site is None or site.modules[0] not in shape.modules:
        raise Refusal(key, "UNKNOWN_MODULE", f"the base model ({shape.model_type}) has no such module. {OTHER_BASE}")
    return site


def _in_layer(path: str, shape: ModelShape) -> Site | None:
    fused = shape.architecture.fused
    match path.split("."):
        case ["self_attn", "qkv_proj"] if fused:
            return Site(("q_proj", "k_proj", "v_proj"))
        case ["mlp", "gate_up_proj"] if fused:
            return Site(("gate_proj", "up_proj"))
        case ["self_attn", "q_proj" | "k_proj" | "v_proj" as name] | ["mlp", "gate_proj" | "up_proj" as name]:
            return None if fused else Site((name,))
        case ["self_attn", "o_proj" | "q_norm" | "k_norm" as name] | ["mlp", "down_proj" as name]:
            return Site((name,))
        case ["input_layernorm" | "post_attention_layernorm" as name]:
            return Site((name,))
    return None


def _in_experts(key: str, path: str, shape: ModelShape) -> Site | None:
    experts = shape.architecture.experts
    block, _, rest = path.partition(".")
    if experts is None or block not in experts.blocks:
        return None
    if rest in experts.routers:
        return Site(("router",))
    if experts.stacked and rest in experts.stacked:
        return Site(GATE_UP if rest == experts.stacked[0] else DOWN, "all")
    # PEFT wraps the experts once for each parameter, gate_up first, and writes neither's name.
    if rest == "experts.base_layer":
        return Site(GATE_UP, "all")
    if rest == "experts":
        return Site(DOWN, "outer")
    match = re.fullmatch(r"experts\.(0|[1-9][0-9]{0,5})\.(\w+)", rest)
    if not match or match[2] not in experts.projections:
        return None
    if int(match[1]) >= shape.num_experts:
        raise Refusal(key, "EXPERT_COUNT", f"the base model has only {shape.num_experts} experts. {OTHER_BASE}")
    return Site(((*GATE_UP, *DOWN)[experts.projections.index(match[2])],), int(match[1]))


def _check_part(key: str, part: str, site: Site, shape: ModelShape) -> None:
    kind = shape.modules[site.modules[0]].kind
    if part == "bias":
        raise Refusal(key, "BASE_BIAS", "the base model's biases cannot be replaced. Train with bias='none'.")
    if part in WHOLE_PARTS and part not in _PARTS_BY_KIND[kind]:
        raise Refusal(
            key,
            "WHOLE_MODULE",
            "only the embedding, the head and norms can be replaced whole. Move this module from modules_to_save to "
            "target_modules.",
        )
    if part not in _PARTS_BY_KIND[kind] or (part == "lora_B.bias" and isinstance(site.expert, str)):
        raise Refusal(key, "UNKNOWN_TENSOR", "this module takes no such tensor. Save it with save_pretrained.")


def _check_tensor(tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise Refusal(
            tensor.name,
            "DTYPE",
            f"the type {quote(tensor.dtype, 20)} is not served. Save it as float32, float16, bfloat16 or FP8 E4M3.",
        )
    if 0 in tensor.shape:
        raise Refusal(
            tensor.name,
            "EMPTY_TENSOR",
            "it is empty, as DeepSpeed ZeRO-3 leaves weights that were not gathered. Save again with "
            "stage3_gather_16bit_weights_on_model_save.",
        )

"""Sorts a file's tensors by the module that they change, however their keys are spelt."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from adapter_store.reading.config import NOT_DORA
from adapter_store.reading.findings import Findings, Refusal, some
from adapter_store.reading.misfits import OTHER_BASE
from adapter_store.reading.tensors import FLOATS, Tensor
from loradock.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from loradock.model.description import Dense, Model
from loradock.model.parts import EXPERT, TOWER
from loradock.names import quote
from loradock.tower_weights import vision_path

VOCABULARY_PATHS = {"embed_tokens": "model.embed_tokens", "lm_head": "lm_head"}  # as PEFT matches its config
SAVED_TIED_HEAD = (
    "a tied head cannot be in modules_to_save and follow trainable_token_indices too; PEFT cannot run that either. "
    "Train with one of them. TRL's chat_template_path sets both, so call clone_chat_template yourself."
)

# What torch.compile, FSDP and activation checkpointing put into a module's path.
WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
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
        "bias": r"(?:base_layer\.)*bias",
    }.items()
}
WHOLE_PARTS = ("saved", "base", "weight")
_LINEAR_PARTS = ("lora_A", "lora_B", "lora_B.bias")
_PARTS_BY_KIND = {
    "linear": (*_LINEAR_PARTS, "bias"),
    "router": _LINEAR_PARTS,
    "tower": _LINEAR_PARTS,
    "experts": _LINEAR_PARTS,
    "embedding": ("lora_embedding_A", "lora_embedding_B", "tokens", *WHOLE_PARTS),
    "head": (*_LINEAR_PARTS, "tokens", *WHOLE_PARTS),
    "norm": WHOLE_PARTS,
}
_SAVED_HEAD_WITH_TOKENS = re.compile(r"lm_head\.token_adapter\.base_layer\.(modules_to_save|original_module)\.")
_ALIASES = {"unembed_tokens": "lm_head"}  # as Tinker calls the head
_NUMBER = r"(0|[1-9][0-9]{0,5})"
ROOT = re.compile(r"(?:language_model\.)?(?:model\.)?(?:language_model\.|text_model\.)?")
_LAYER = re.compile(rf"layers\.{_NUMBER}\.")
_EXPERT_NUMBER = re.compile(rf"(?:(?<=\.experts\.)|(?<=_projs\.)){_NUMBER}(?=\.|$)")
_COPY = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)|\.base_layer(?=\.)")
_MAX_KEY_LENGTH = 500
_DELTA_NET_PARAMETER = re.compile(r"\.linear_attn\.(conv1d\.|A_log$|dt_bias$)")
_FIXED_PARAMETER = re.compile(
    r"\.(?P<name>sinks|(gate_up|down)_proj_bias|layer_scalar|router\.(per_expert_)?scale|embed_tokens_per_layer)(\.|$)"
)
_ANY_EXPERT = re.compile(r"(mlp|block_sparse_moe)\.(experts|gate|router|input_linear|output_linear)(\.|$)")


@dataclass(frozen=True)
class Site:
    """Names a module as PEFT saw it. A fused one stands for several of ours, whose outputs it stacks in this order."""

    modules: tuple[str, ...]
    # An expert's number; "all" for a parameter that holds every expert, and "outer" if its key does not say which.
    expert: int | Literal["all", "outer"] | None = None


@dataclass
class TensorGroup:
    path: str = ""  # what PEFT matched the config's patterns against
    parts: dict[str, Tensor] = field(default_factory=dict)
    usable: bool = True  # false once one of its tensors is refused, so that no follow-up problems are reported


def group_tensors(tensors: dict[str, Tensor], model: Model, findings: Findings) -> dict[Site, TensorGroup]:
    if not any("lora_" in name for name in tensors) and any(name.endswith("o_proj.weight") for name in tensors):
        findings.refuse(
            WEIGHTS_FILE,
            "FULL_MODEL",
            "this is a whole or merged model, not an adapter. Save the PEFT model before merge_and_unload.",
        )
        return {}
    groups: dict[Site, TensorGroup] = defaultdict(TensorGroup)
    adapters = set()
    for key, tensor in tensors.items():
        with findings:
            path, part, adapter = split_key(key)
            site = _locate(tensor.name, path, model)
            _check_part(tensor.name, part, site, model)
            adapters.add(adapter)
            group = groups[site]
            group.path = tensor.module_path or path
            first = group.parts.setdefault(part, tensor)
            was_usable = group.usable
            group.usable = False
            if first is not tensor:
                raise Refusal(tensor.name, "DUPLICATE", f"it is the same weight as {quote(first.name)}. Keep one.")
            check_tensor(tensor)
            group.usable = was_usable
    names = sorted(quote(name, 40) for name in adapters if name)
    if len(names) > 1:
        findings.refuse(
            WEIGHTS_FILE, "SEVERAL_ADAPTERS", f"it holds the adapters {some(names, 4)}. Save each to its own file."
        )
    return {site: group for site, group in groups.items() if group.usable}


def split_key(key: str) -> tuple[str, str, str | None]:
    """Returns the module's path, the part, and the adapter's name if the key has one."""
    if "lora_magnitude_vector" in key:
        raise Refusal(key, "DORA", NOT_DORA)
    if _DELTA_NET_PARAMETER.search(key):
        raise Refusal(
            key,
            "WHOLE_MODULE",
            "a DeltaNet's conv1d, A_log and dt_bias cannot be adapted. Train with conv1d in neither target_modules nor "
            'modules_to_save, and with a bias other than "all".',
        )
    if fixed := _FIXED_PARAMETER.search(key):
        raise Refusal(
            key,
            "WHOLE_MODULE",
            f"{fixed['name']} cannot be adapted. Train with it in neither target_modules nor modules_to_save, and with "
            'a bias other than "all".',
        )
    if _SAVED_HEAD_WITH_TOKENS.search(key):
        raise Refusal(key, "TIED_WEIGHTS", SAVED_TIED_HEAD)
    if len(key) <= _MAX_KEY_LENGTH:
        bare = without_wrappers(key)
        for part, pattern in _PARTS.items():
            if match := pattern.fullmatch(bare):
                return match["path"], part, match.groupdict().get("adapter")
    if key.endswith((".lora_a", ".lora_b")):
        message = f"this is an MLX factor, and the config is PEFT's. Use the {CONFIG_FILE} that mlx-lm wrote."
        raise Refusal(key, "UNKNOWN_TENSOR", message)
    raise Refusal(key, "UNKNOWN_TENSOR", "this is no part of a plain LoRA adapter. Save it with save_pretrained.")


def without_wrappers(key: str) -> str:
    return ".".join(piece for piece in key.split(".") if piece not in WRAPPERS)


def copied_name(key: str) -> str:
    """Returns the key of a saved copy as the base's own tensor has it."""
    return _COPY.sub("", without_wrappers(key))


def _locate(key: str, path: str, model: Model) -> Site:
    if (in_tower := vision_path(f"{path}.", model)) and (name := TOWER + in_tower[:-1]) in model.modules:
        return Site((name,))
    path = ROOT.sub("", path, count=1)
    path = _ALIASES.get(path, path)
    _check_layer(key, path, model)
    number = _EXPERT_NUMBER.search(path)
    target = model.targets.get(_EXPERT_NUMBER.sub(EXPERT, path))
    if target is None or EXPERT in path:
        raise Refusal(
            key,
            "UNKNOWN_MODULE",
            f"the base model ({model.model_type}) has no such module. If the trainer has names of its own, export the "
            "adapter with transformers' names. Otherwise it was trained on another base.",
        )
    modules = tuple(part.name for part in target.parts)
    if target.experts != "each":
        return Site(modules, target.experts)
    assert number
    expert = int(number[0])
    count = target.parts[0].experts
    if expert >= count:
        raise Refusal(key, "EXPERT_COUNT", f"the base model has only {count} experts. {OTHER_BASE}")
    return Site(modules, expert)


def _check_layer(key: str, path: str, model: Model) -> None:
    """Says more than that there is no such module, where the adapter's base was deeper or had experts."""
    match = _LAYER.match(path)
    if match is None:
        return
    index = int(match[1])
    if index >= len(model.layers):
        raise Refusal(key, "UNKNOWN_MODULE", f"the base model has only {len(model.layers)} layers. {OTHER_BASE}")
    if isinstance(model.layers[index].feed_forward, Dense) and _ANY_EXPERT.match(path, match.end()):
        raise Refusal(key, "NO_EXPERTS", f"layer {index} of the base model is dense, without experts. {OTHER_BASE}")


def _check_part(key: str, part: str, site: Site, model: Model) -> None:
    kind = model.modules[site.modules[0]].kind
    if kind == "tower" and part.startswith("lora_embedding"):
        message = "a tower's position embedding takes no LoRA here. Move it from target_modules to modules_to_save."
        raise Refusal(key, "UNKNOWN_TENSOR", message)
    if part == "bias" and site.modules[0] not in model.biases:
        message = "this module of the base model has no bias. Only a LoRA's own (lora_bias) can add one."
        raise Refusal(key, "BASE_BIAS", message)
    if part in WHOLE_PARTS and part not in _PARTS_BY_KIND[kind]:
        raise Refusal(
            key,
            "WHOLE_MODULE",
            "only the embedding, the head and norms can be replaced whole. Move this module from modules_to_save to "
            "target_modules.",
        )
    if part not in _PARTS_BY_KIND[kind] or (part == "lora_B.bias" and isinstance(site.expert, str)):
        raise Refusal(key, "UNKNOWN_TENSOR", "this module takes no such tensor. Save it with save_pretrained.")


def check_tensor(tensor: Tensor) -> None:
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

"""Reads adapter_config.json. It gives the scale, and says whether the adapter is plain LoRA at all."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adapter_store.reading import mlx
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.patterns import Patterns
from loradock.adapter_files import CONFIG_FILE
from loradock.names import quote
from loradock.settings import MIB, format_bytes

MAX_CONFIG_SIZE = 4 * MIB
EXPERT_LAYOUTS = ("rank_major", "grouped_by_expert")
TOKEN_INDICES = "trainable_token_indices"
INVOCATION_TOKENS = "alora_invocation_tokens"

_UNSLOTH_KEYS = ("unsloth_training_method", "unsloth_load_in_4bit")
# The tensors say which modules are adapted, and the rest matters only while training.
_NO_EFFECT = {
    *("task_type", "revision", "base_model_name_or_path", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "fan_in_fan_out", "lora_dropout", "inference_mode", "peft_version", "auto_mapping", "bias"),
    *("merge_weights", "megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config", "velora_config", "monteclora_config", "runtime_config"),
    *("label2id", "num_labels"),  # `id2label` and the head's shape say the same
    *_UNSLOTH_KEYS,
}
_OTHER_FORWARD_PASS = {
    "layer_replication": "layer replication",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "megatron_config": "Megatron's parallel LoRA",
    "enable_lora": "loralib's merged linear layer",
}
_KEEPS_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
NOT_DORA = "DoRA rescales the base weights, which adapters here share. Train with use_dora=False, or merge it."


@dataclass(frozen=True)
class AdapterConfig:
    task_type: str
    model_class: str  # of the model that was trained. PEFT records it only where there is no task_type
    id2label: dict[str, str]
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    use_rslora: bool
    lora_bias: bool
    ensure_weight_tying: bool
    modules_to_save: list[str]
    target_parameters: list[str]
    token_indices: dict[str, list[int]]  # by the end of a module's path
    invocation_tokens: tuple[int, ...]
    expert_layout: str
    targets_by_regex: bool
    base_hint: str
    peft_version: str
    from_unsloth: bool
    from_mlx: bool
    is_qlora: bool
    patterns: Patterns

    @property
    def peft_release(self) -> tuple[int, ...] | None:
        """Returns the three numbers of `peft_version`, if it has them."""
        match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?", self.peft_version)
        return tuple(map(int, match.groups("0"))) if match else None

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        """Returns the rank and the scale of the module or parameter that PEFT knew as `path`."""
        rank = int(self.patterns.look_up("rank_pattern", self.rank_pattern, path, self.rank))
        alpha = self.patterns.look_up("alpha_pattern", self.alpha_pattern, path, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(data: bytes, findings: Findings, regex_timeout: float, mlx_weights: bool = False) -> AdapterConfig:
    """Raises a Refusal for a file that is no LoRA config. Problems with single keys go to `findings`.

    Some programs write the keys of both PEFT and MLX. `mlx_weights` says that the weights' file is named as MLX's.
    """
    keys = _parse(data)
    from_mlx = mlx.is_mlx_config(keys) and (mlx_weights or "peft_type" not in keys)
    if from_mlx:
        keys = mlx.as_peft_config(keys)
    if keys.get("peft_type") != "LORA":
        raise Refusal("peft_type", "NOT_LORA", f"must be LORA, but {_looks_like(keys)}.")
    del keys["peft_type"]

    def take(key: str, default: Any, valid: Callable[[Any], bool], expected: str) -> Any:
        value = keys.pop(key, default)
        if not default and _is_unset(value):
            return default
        if not valid(value):
            findings.refuse(key, "BAD_CONFIG", f"must be {expected}, not {_show(value)}. Correct {CONFIG_FILE}.")
            return default
        return value

    flag = (False, lambda value: value is True, "true or false")
    names = (_list_of(lambda name: isinstance(name, str)), "a list of names")
    ids = _list_of(lambda token: type(token) is int and 0 <= token < 1 << 31)
    tokens = take(TOKEN_INDICES, {}, lambda v: ids(v) or _table_of(ids)(v), "a list of token ids")
    hint = str(keys.get("base_model_name_or_path") or "")
    mapping = keys.get("auto_mapping")
    config = AdapterConfig(
        task_type=str(keys.get("task_type") or ""),
        model_class=str(mapping.get("base_model_class") or "") if isinstance(mapping, dict) else "",
        id2label=take("id2label", {}, _table_of(lambda label: isinstance(label, str)), "a table of names"),
        rank=int(take("r", 8, _is_rank, "a positive integer")),
        alpha=take("lora_alpha", 8, _is_number, "a finite number"),
        rank_pattern=take("rank_pattern", {}, _table_of(_is_rank), "a table of positive integers"),
        alpha_pattern=take("alpha_pattern", {}, _table_of(_is_number), "a table of finite numbers"),
        use_rslora=take("use_rslora", *flag),
        lora_bias=take("lora_bias", *flag),
        ensure_weight_tying=take("ensure_weight_tying", *flag),
        modules_to_save=take("modules_to_save", [], *names),
        target_parameters=take("target_parameters", [], *names),
        token_indices={"embed_tokens": tokens} if isinstance(tokens, list) else tokens,
        invocation_tokens=tuple(take(INVOCATION_TOKENS, [], ids, "a list of token ids")),
        expert_layout=take("lora_B_layout", "", lambda value: value in EXPERT_LAYOUTS, " or ".join(EXPERT_LAYOUTS)),
        targets_by_regex=isinstance(keys.get("target_modules"), str),
        base_hint=hint,
        peft_version=str(keys.get("peft_version") or ""),
        from_unsloth=_is_from_unsloth(keys, hint),
        from_mlx=from_mlx,
        is_qlora=_is_qlora(keys, hint),
        patterns=Patterns(regex_timeout),
    )
    for key in sorted(keys.keys() - _NO_EFFECT):
        with findings:
            _check_plain_lora(key, keys[key])
    return config


def _is_from_unsloth(keys: dict[str, Any], hint: str) -> bool:
    return any(key in keys for key in _UNSLOTH_KEYS) or "unsloth" in f"{hint} {keys.get('auto_mapping')}".lower()


def _is_qlora(keys: dict[str, Any], hint: str) -> bool:
    in_4_bits = keys.get("unsloth_load_in_4bit")
    if in_4_bits is None:
        return keys.get("unsloth_training_method") == "qlora" or "bnb-4bit" in hint.lower()
    return bool(in_4_bits)


def _check_plain_lora(key: str, value: Any) -> None:
    if value is None or (_is_unset(value) and key != "enable_lora"):
        return
    if key == "use_dora":
        raise Refusal(key, "DORA", NOT_DORA)
    if key in _OTHER_FORWARD_PASS:
        raise Refusal(
            key, "LORA_VARIANT", f"{_OTHER_FORWARD_PASS[key]} needs another forward pass. Train plain LoRA instead."
        )
    if key != "init_lora_weights":
        raise Refusal(
            key,
            "UNKNOWN_KEY",
            f"this key is unknown and set to {_show(value)}, so it may change the maths. If it does not, remove it "
            f"from {CONFIG_FILE}.",
        )
    if value is not True and str(value).lower() not in _KEEPS_THE_BASE:
        raise Refusal(
            key,
            "CHANGED_BASE",
            f"{_show(value)} rewrites the base weights. Convert the adapter to plain LoRA with PEFT's "
            "save_pretrained(path_initial_model_for_weight_conversion=...).",
        )


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_SIZE:
        raise Refusal(CONFIG_FILE, "SIZE_LIMIT", f"it is over the limit of {format_bytes(MAX_CONFIG_SIZE)}.")
    if data.startswith(b"version https://git-lfs"):
        raise Refusal(CONFIG_FILE, "LFS_POINTER", "this is a Git LFS pointer, not the config. Run `git lfs pull`.")
    try:
        # A legacy code page can show only in the base model's path, which is no more than a hint.
        keys = json.loads(data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=_unambiguous)
    except (ValueError, RecursionError) as error:
        raise Refusal(CONFIG_FILE, "BAD_CONFIG", f"it is not valid JSON ({str(error)[:100]}). Correct it.") from None
    if not isinstance(keys, dict):
        raise Refusal(CONFIG_FILE, "BAD_CONFIG", "it must hold a JSON object. Use the file that PEFT wrote.")
    return keys


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in pairs:
        if keys.setdefault(key, value) is not value and keys[key] != value:
            raise Refusal(key, "BAD_CONFIG", f"{CONFIG_FILE} gives it two different values. Keep one.")
    return keys


def _looks_like(keys: dict[str, Any]) -> str:
    if str(keys.get("peft_type")).strip().upper() == "LORA":
        return f'it is {_show(keys["peft_type"])}. Write it exactly as "LORA"'
    if keys.get("peft_type") is not None:
        return f"it is {_show(keys['peft_type'])}. Only plain LoRA adapters are served"
    if isinstance(keys.get("config"), dict) and keys.keys() & {"model_class", "model_name"}:
        return "this looks like an AdapterHub adapter. Only PEFT's LoRA adapters are served"
    if keys.keys() & {"architectures", "num_hidden_layers"}:
        return "this looks like a base model's config.json. Use the file that PEFT's save_pretrained wrote"
    return 'it is missing, so this looks hand-written. If it describes a PEFT LoRA adapter, add "peft_type": "LORA"'


def _is_unset(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38  # what fp32 holds; false for NaN


def _is_rank(value: Any) -> bool:
    return _is_number(value) and 1 <= value < 1 << 31 and value == int(value)


def _list_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(valid, value))


def _table_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))


def _show(value: Any) -> str:
    return quote(value, 60) if isinstance(value, str) else re.sub(r"(?<=^.{60}).+", "...", json.dumps(value))

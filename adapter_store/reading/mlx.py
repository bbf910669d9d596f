"""Reads a LoRA as mlx-lm saves it, by turning its config and its tensors into PEFT's.

A linear layer computes y += scale * x @ lora_a @ lora_b, so both factors are the transposes of PEFT's. Those of
experts are stacks, [E, r, in] and [E, out, r]. The embedding's also serve a tied head.
"""

from dataclasses import replace
from typing import Any

from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.tensors import Tensor
from loradock.adapter_files import CONFIG_FILE
from loradock.model.description import Model
from loradock.names import quote

PARAMETERS = "lora_parameters"
_KNOWN_PARAMETERS = ("rank", "scale", "dropout", "keys", "alpha")
_FACTORS = {"lora_a": "A", "lora_b": "B"}


def is_mlx_config(keys: dict[str, Any]) -> bool:
    return not keys.keys().isdisjoint((PARAMETERS, "fine_tune_type"))


def as_peft_config(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns PEFT's keys for the same maths. The file's other keys are the settings of the training run."""
    kind = keys.get("fine_tune_type") or "lora"
    if kind not in ("lora", "dora"):
        raise Refusal(
            "fine_tune_type",
            "NOT_LORA",
            f"it is {quote(str(kind))}, and only LoRA adapters are served. Fuse it, and serve the result as a base.",
        )
    parameters: dict[str, Any] = keys[PARAMETERS] if isinstance(keys.get(PARAMETERS), dict) else {}
    rank = parameters.get("rank", 0)
    scale = parameters.get("scale", "")
    if not (type(rank) is int and 0 < rank < 1 << 31 and type(scale) in (int, float) and abs(scale) < 1e28):
        message = f"must give the rank and the scale of an MLX adapter. Use the {CONFIG_FILE} that mlx-lm wrote."
        raise Refusal(PARAMETERS, "BAD_CONFIG", message)
    if "fine_tune_type" not in keys and parameters.get("alpha", rank) != rank:
        raise Refusal(
            PARAMETERS,
            "BAD_CONFIG",
            "early releases of mlx-lm multiplied scale by alpha / rank, and later ones ignore alpha. Set scale to what "
            f"training applied, and remove alpha from {CONFIG_FILE}.",
        )
    # These reach PEFT's rules under names that it does not know, and so are refused if they are set.
    unknown = {f"{PARAMETERS}.{key}": value for key, value in parameters.items() if key not in _KNOWN_PARAMETERS}
    unknown |= {key: keys[key] for key in keys.keys() & {"unsloth_mlx_requires_unsloth_loader"}}
    return unknown | {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": scale * rank,
        "use_dora": kind == "dora" or keys.get("use_dora"),
        "ensure_weight_tying": True,
        "base_model_name_or_path": keys.get("model") or keys.get("base_model_name_or_path"),
    }


def as_peft_tensors(tensors: dict[str, Tensor], model: Model, findings: Findings) -> dict[str, Tensor]:
    """Returns the tensors under PEFT's keys, as views in its orientation."""
    found: dict[str, Tensor] = {}
    for stored in tensors.values():
        with findings:
            key, tensor = _as_peft(stored, model)
            if found.setdefault(key, tensor) is not tensor:
                raise Refusal(stored.name, "DUPLICATE", "the file has it under PEFT's name too. Keep one.")
    return found


def _as_peft(stored: Tensor, model: Model) -> tuple[str, Tensor]:
    path, _, ending = stored.name.rpartition(".")
    factor = _FACTORS.get(ending)
    if factor is None:
        return stored.name, stored
    is_embedding = path.endswith("embed_tokens")
    if is_embedding and model.embedding_scales_itself:
        raise Refusal(
            stored.name,
            "TIED_WEIGHTS",
            "an MLX folder does not say whether Gemma's head shared the embedding's factors. Train without them.",
        )
    key = f"{path}.lora_embedding_{factor}" if is_embedding else f"{path}.lora_{factor}.weight"
    if len(stored.shape) != 2:
        return key, stored
    return key, replace(stored, shape=stored.shape[::-1], values=stored.values.T)

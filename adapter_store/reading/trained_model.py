"""Compares the model that an adapter was trained on, as its config.json and args.json describe it, with the base."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.config import AdapterConfig
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.text.files import read_object, reading
from loradock.adapter_files import MODEL_CONFIG_FILE, SWIFT_ARGS_FILE
from loradock.ignoring import Unapplied
from loradock.model.comparing import ROPE_KEYS, differing_keys, text_settings
from loradock.names import quote
from loradock.settings import format_bytes
from loradock.text.swift import SwiftArgs
from loradock.unapplied import custom_code, unread_maths

_MAX_SIZE = 512 << 10  # many times that of any real one
_OTHER_MODEL = "The adapter was trained on a model with other settings. Serve a base that has them."
_QUANTIZED_NAME = re.compile(r"(?<!bnb)-([2-8]bit|gptq|awq)\b", re.IGNORECASE)


@dataclass(frozen=True)
class TrainedModel:
    """Holds what the folder says of the training run. Both parts are empty if it has no such file."""

    config: Mapping[str, Any] = field(default_factory=dict)
    swift: SwiftArgs = field(default_factory=lambda: SwiftArgs({}))


def read_trained_model(files: Mapping[str, Path], base: BaseModel, findings: Findings) -> TrainedModel:
    """Reads that model's settings, and reports to `findings` those that make it compute otherwise than the base."""
    trained = TrainedModel(
        _read(files, MODEL_CONFIG_FILE, findings), SwiftArgs(_read(files, SWIFT_ARGS_FILE, findings))
    )
    if not (trained.config or trained.swift.written):
        return trained
    ours = base.files.config()
    with findings, reading(MODEL_CONFIG_FILE):
        if trained.config and (keys := _differing(ours, trained.config)):
            findings.not_applied(Unapplied(MODEL_CONFIG_FILE, _OTHER_MODEL, keys))
    with findings, reading(SWIFT_ARGS_FILE):
        if keys := tuple(trained.swift.unapplied_in_model(ours)):
            findings.not_applied(Unapplied(SWIFT_ARGS_FILE, _OTHER_MODEL, keys))
    return trained


def _differing(base: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[str, ...]:
    keys = differing_keys(base, own)
    if "model_type" not in own or keys in (["model_type"], ["num_hidden_layers"]):
        return tuple(keys)  # without a model_type it is a script's own settings, most of which concern only training
    ours = text_settings(base)
    changed = {key: value for key, value in text_settings(own).items() if value != ours.get(key)}
    changed = {key: value for key, value in changed.items() if key not in ("model_type", *ROPE_KEYS)}
    with_changes = {"text_config": ours | changed} if "text_config" in base else changed
    if not keys:
        keys += [key for key in unread_maths({**base, **with_changes}) if key in changed]
    if custom_code(own) and own["auto_map"] != base.get("auto_map"):
        keys.append("auto_map")
    return tuple(keys)


def _read(files: Mapping[str, Path], name: str, findings: Findings) -> dict[str, Any]:
    try:
        if name not in files or files[name].stat().st_size <= _MAX_SIZE:
            return read_object(files, name)
    except Refusal:
        pass
    cause = f"it is damaged or over {format_bytes(_MAX_SIZE)}, so its settings are unknown. Save it again."
    findings.not_applied(Unapplied(name, cause))
    return {}


def base_warnings(config: AdapterConfig, trained: TrainedModel, base: BaseModel) -> Iterator[str]:
    """Yields the signs that the adapter was trained on another base, or on a quantised copy of this one."""
    hint = config.base_hint
    ours = {
        name.rpartition("/")[2].lower() for name in (base.id, base.files.hub_id or base.files.folder.resolve().name)
    }
    if hint and not ours & {*re.split(r"[/\\]|--", hint.lower()), hint.rpartition("/")[2].lower()}:
        yield f"The adapter was trained on {quote(hint)}, and will be served on {quote(base.id)}."
    yield from _quantization(config, trained, base)


def _quantization(config: AdapterConfig, trained: TrainedModel, base: BaseModel) -> Iterator[str]:
    in_training = trained.config.get("quantization_config")
    is_qlora = config.is_qlora or trained.swift.is_qlora or _is_nf4(in_training)
    by_name = _QUANTIZED_NAME.search(config.base_hint.rpartition("/")[2])
    if not (is_qlora or in_training or by_name or trained.swift.written.get("quant_method")):
        return
    served = base.files.config().get("quantization_config")
    if is_qlora and not served:
        yield (
            "Training used a 4-bit copy of the base model (QLoRA), so answers on the 16-bit base may differ a little. "
            "An executor that is started with --quantization nf4 serves that copy."
        )
    elif not (_is_nf4(served) if is_qlora else served and in_training in (None, served)):
        yield (
            "Training used a quantised copy of the base model, and the adapter is served on other weights, so its "
            "answers may differ a little. Serve that copy's checkpoint to get exactly those of training."
        )


def _is_nf4(settings: Any) -> bool:
    return (
        isinstance(settings, dict)
        and bool(settings.get("load_in_4bit"))
        and settings.get("bnb_4bit_quant_type") == "nf4"
    )

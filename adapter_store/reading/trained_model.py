"""Compares the model that an adapter was trained on, as its config.json and args.json describe it, with the base."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.text.files import read_object, reading
from loradock.adapter_files import MODEL_CONFIG_FILE, SWIFT_ARGS_FILE
from loradock.ignoring import Unapplied
from loradock.model.comparing import ROPE_KEYS, differing_keys, text_settings
from loradock.settings import format_bytes
from loradock.text.swift import SwiftArgs
from loradock.unapplied import custom_code, unread_maths

_MAX_SIZE = 512 << 10  # many times that of any real one
_OTHER_MODEL = "The adapter was trained on a model with other settings. Serve a base that has them."


@dataclass(frozen=True)
class TrainedModel:
    """What the folder says of the training run. Both parts are empty if it has no such file."""

    config: Mapping[str, Any] = field(default_factory=dict)
    swift: SwiftArgs = field(default_factory=lambda: SwiftArgs({}))


def read_trained_model(files: Mapping[str, Path], base: BaseModel, findings: Findings) -> TrainedModel:
    """Whatever makes that model compute something else than the base goes to `findings`."""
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

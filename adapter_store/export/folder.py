"""Writes the folder of a packed adapter. Works without a server."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from adapter_store.export.factors import FactorWriter
from adapter_store.export.peft_adapter import PeftAdapter, cannot_export
from adapter_store.export.replacements import ReplacementWriter
from adapter_store.export.task_head import task_head_files
from adapter_store.export.text import as_json, text_files
from adapter_store.export.tower import write_tower_tensors
from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.config import INVOCATION_TOKENS
from loradock.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from loradock.formats.packed import PackedAdapter
from loradock.formats.profile import TextProfile


def write_folder(
    packed: PackedAdapter, base: BaseModel, folder: Path, reserve: Callable[[int], None] = lambda size: None
) -> list[str]:
    """Returns what to know when loading it. `reserve` gets the files' size before they are written."""
    profile = TextProfile.decode(packed.profile) if packed.profile else TextProfile()
    head = profile.task_head
    model = base.with_tower if profile.tower_fingerprint else base.model
    model = model.with_vocab_size(profile.vocab_size or model.vocab_size)
    peft = PeftAdapter(model, head.task if head else "generate")
    for entry in packed.entries:
        if entry.kind not in ("dense", "tensor") and entry.module not in model.modules:
            raise cannot_export(f"the store's base model no longer has the module {entry.module}")
    if peft.is_nested and not head:
        peft.notes.append("Load the base model with AutoModelForImageTextToText.")
    FactorWriter(packed, base, peft).write()
    ReplacementWriter(packed, base, peft, profile.trained_token_ids).write()
    write_tower_tensors(packed, base, peft)
    head_files = task_head_files(head, packed, base, peft) if head else {}
    config = peft.config(base.files.hub_id or base.id)
    if profile.invocation_tokens:
        config[INVOCATION_TOKENS] = profile.invocation_tokens
    files = {CONFIG_FILE: as_json(config)} | text_files(profile, base) | head_files
    reserve(sum(map(len, files.values())) + sum(tensor.nbytes for tensor in peft.tensors.values()))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    tensors = {key: np.ascontiguousarray(tensor) for key, tensor in peft.tensors.items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    return peft.notes

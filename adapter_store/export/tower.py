"""Writes the tensors that an adapter replaces in the vision tower, in a form in which PEFT loads them."""

from adapter_store.export.peft_adapter import PeftAdapter, cannot_export
from adapter_store.reading.base_model import BaseModel
from loradock.formats.packed import PackedAdapter
from loradock.model.parts import TOWER


def write_tower_tensors(packed: PackedAdapter, base: BaseModel, peft: PeftAdapter) -> None:
    """Saves a module whole. One that has a LoRA on it or within it cannot be, so its tensors go over the base's."""
    replaced = {
        entry.module: packed.tensors[f"{entry.module}.values"] for entry in packed.entries if entry.kind == "tensor"
    }
    adapted = [f"{entry.module}." for entry in packed.entries if entry.kind == "lora"]
    saved: list[str] = []
    known = base.tower if replaced else {}
    for name in sorted(replaced, key=lambda name: name.count(".")):  # a module comes before those within it
        owner, _, own_name = name.rpartition(".")
        if name.removeprefix(TOWER) not in known:
            raise cannot_export(f"the store's base model no longer has the tensor {name}")
        if any(module.startswith(f"{owner}.") for module in adapted):
            wrapped = "base_layer." if f"{owner}." in adapted else ""
            peft.add(f"{peft.path(owner)}.{wrapped}{own_name}", replaced[name])
        elif not name.startswith(tuple(saved)):
            saved.append(f"{owner}.")
            peft.modules_to_save.append(peft.path(owner))
    for path in known:
        if (name := TOWER + path).startswith(tuple(saved)):
            peft.add(peft.path(name), replaced[name] if name in replaced else base.tower_values(path))

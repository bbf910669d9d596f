"""Sets aside what an adapter holds for modules that loradock does not run, and a tower's untrained factors."""

from collections import defaultdict

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.findings import Findings, Refusal, refused
from adapter_store.reading.keys import copied_name, without_wrappers
from adapter_store.reading.tensors import FLOATS, Tensor, TensorFile
from loradock.adapter_files import WEIGHTS_FILE
from loradock.model.description import Model
from loradock.names import quote
from loradock.tower_weights import tower_path, vision_path


def split_off_tower(
    tensors: dict[str, Tensor], file: TensorFile, base: BaseModel, text_only: bool, findings: Findings
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Returns the text model's tensors, and those that were trained in the vision tower unless `text_only` drops them.

    What was trained in a tower that is not served is refused, unless `text_only` drops that too.
    """
    model = base.model
    of_text = {}
    modules: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        if path := tower_path(without_wrappers(name), model):
            modules[path.partition(".lora_")[0]].append(tensor)
        else:
            of_text[name] = tensor
    of_tower = []
    for module, own in modules.items():
        trained = [tensor for tensor in own if _is_trained(file, tensor)]
        shown = quote(module, 160)[1:-1]
        tower = "tower for sound" if "audio" in module.partition(".")[0] else "vision tower"
        if not trained:
            findings.note(f"Dropped factors of the {tower} that are untrained, and change nothing", shown)
        elif text_only:
            findings.note(f"Dropped what was trained in the {tower}, as --text-only asks", shown)
        elif vision_path(without_wrappers(trained[0].name), model):
            of_tower += own
        elif all(base.equals_tower_tensor(tower_path(copied_name(one.name), model) or "", file, one) for one in own):
            findings.note("Dropped a copy that equals the base model's weight", shown)
        else:
            findings.refuse(
                trained[0].name,
                "VISION_TOWER",
                f"the adapter also trained the {tower}, which loradock does not run for this base "
                f"({model.model_type}). Upload with --text-only to drop all towers' tensors; answers to text do not "
                "depend on them.",
            )
    if modules and not (of_text or of_tower):
        message = "it changes only a tower, and nothing of that is kept. Train the language model's layers."
        raise refused([Refusal(WEIGHTS_FILE, "VISION_TOWER", message).problem])
    return of_text, of_tower


def used_tensors(tensors: dict[str, Tensor], file: TensorFile, model: Model, findings: Findings) -> dict[str, Tensor]:
    """Drops the tensors of `Model.unused`, which some releases of transformers build, and trainers then adapt."""
    kept = {}
    for name, tensor in tensors.items():
        module = next((path for path in model.unused if f".{path}." in name), None)
        if module is None:
            kept[name] = tensor
        elif _is_trained(file, tensor):
            findings.refuse(
                name,
                "UNUSED_MODULE",
                "this layer takes its keys and values from an earlier one, yet the module was trained, so training "
                "ran another model than this one. Train again with a newer transformers.",
            )
        else:
            findings.note("Dropped untrained factors of a layer that shares its keys and values", module)
    return kept


def _is_trained(file: TensorFile, tensor: Tensor) -> bool:
    """Returns whether the tensor has an effect.

    B starts as zeros and stays so where no image was seen, and A then has none.
    """
    pieces = tensor.name.split(".")
    if {"lora_A", "lora_a", "lora_embedding_B"} & set(pieces):  # in an embedding, the two swap their roles
        return False
    is_factor = bool({"lora_B", "lora_b", "lora_embedding_A"} & set(pieces))
    is_readable = tensor.dtype in FLOATS and 0 not in tensor.shape
    return not (is_factor and is_readable and file.absmax(tensor) == 0)

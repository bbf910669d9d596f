"""Sets aside what an adapter holds for modules that loradock never runs: a vision tower, and unused ones."""

from collections import defaultdict
from itertools import dropwhile

from adapter_store.reading.findings import Findings, Refusal, refused
from adapter_store.reading.keys import WRAPPERS
from adapter_store.reading.tensors import FLOATS, Tensor, TensorFile
from loradock.adapter_files import WEIGHTS_FILE
from loradock.model.description import Model
from loradock.names import quote

_ABOVE_A_TOWER = ("module", "base_model", "model", *WRAPPERS)


def text_tensors(
    tensors: dict[str, Tensor], file: TensorFile, model: Model, text_only: bool, findings: Findings
) -> dict[str, Tensor]:
    """Returns the text model's tensors. The others must be untrained, unless `text_only` lets them go."""
    kept = {}
    modules: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        path = list(dropwhile(_ABOVE_A_TOWER.__contains__, name.split(".")))
        if path and path[0] in model.towers:
            modules[".".join(path).partition(".lora_")[0]].append(tensor)
        else:
            kept[name] = tensor
    if modules and not kept:
        message = "it changes only the vision tower, and loradock serves text. Train the language model's layers."
        raise refused([Refusal(WEIGHTS_FILE, "VISION_TOWER", message).problem])
    for module, own in modules.items():
        trained = [tensor for tensor in own if _is_trained(file, tensor)]
        shown = quote(module, 160)[1:-1]
        if not trained:
            findings.note("Dropped factors of the vision tower that are untrained, and change nothing", shown)
        elif text_only:
            findings.note("Dropped what was trained in the vision tower, as --text-only asks", shown)
        else:
            findings.refuse(
                trained[0].name,
                "VISION_TOWER",
                "the adapter also trained the vision tower, and loradock serves only text. Upload with --text-only to "
                "drop those tensors; answers to text do not depend on them.",
            )
    return kept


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

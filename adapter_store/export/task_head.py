"""Writes a task head: a classifier's as PEFT saves it, and the rest as sentence-transformers does."""

from typing import Any

from safetensors.numpy import save

from adapter_store.export.peft_adapter import PeftAdapter
from adapter_store.export.text import as_json
from adapter_store.heads.sentence_transformers import ACTIVATIONS, POOLING_MODES
from adapter_store.reading.base_model import BaseModel
from loradock.adapter_files import ENCODER_FILE, MODEL_CONFIG_FILE, MODULES_FILE, SENTENCE_FILE
from loradock.formats.packed import PackedAdapter
from loradock.formats.task_head import MODULE, TaskHead
from loradock.model.description import Model

_POOLING_NAMES = {ours: theirs for theirs, ours in POOLING_MODES.items()}
_ACTIVATION_NAMES: dict[str, str] = {ours: theirs for theirs, ours in ACTIVATIONS.items()}
_PROBLEM_TYPES = {"sigmoid": "multi_label_classification", "identity": "regression"}


def task_head_files(head: TaskHead, packed: PackedAdapter, base: BaseModel, peft: PeftAdapter) -> dict[str, bytes]:
    """Returns the files' contents by name. A classifier's tensors are added to `peft`."""
    if head.task == "embed":
        peft.notes.append("Load it with sentence-transformers.")
        return _embedding_files(head, packed, base.model)
    for part, tensor in _layer_tensors(packed, 0).items():
        peft.add(f"score.{part}", tensor)
    peft.modules_to_save.append("score")
    kind = "Sequence" if head.task == "classify" else "Token"
    peft.notes.append(
        f"Load the base model with AutoModelFor{kind}Classification and this folder's {MODEL_CONFIG_FILE}."
    )
    files = {MODEL_CONFIG_FILE: as_json(_classifier_config(head, base))}
    if head.prompts or head.as_chat or head.add_generation_prompt or head.max_tokens:
        activation = {"activation_fn": _ACTIVATION_NAMES.get(head.probabilities)}
        files |= _sentence_files(head, base.model, [], {"model_type": "CrossEncoder"} | activation)
    return files


def _classifier_config(head: TaskHead, base: BaseModel) -> dict[str, Any]:
    config: dict[str, Any] = base.files.config() | {
        "id2label": dict(enumerate(head.labels)),
        "label2id": {label: index for index, label in enumerate(head.labels)},
        "problem_type": _PROBLEM_TYPES.get(head.probabilities),
    }
    config.pop("architectures", None)
    if head.task == "classify_tokens":
        return config | {"token_classification_bias": head.layers[0].bias}
    pad = {"pad_token_id": head.pad_token_id}
    return config | ({"text_config": config["text_config"] | pad} if "text_config" in config else pad)


def _embedding_files(head: TaskHead, packed: PackedAdapter, model: Model) -> dict[str, bytes]:
    width = model.hidden_size
    pooling = {"embedding_dimension": width, "pooling_mode": _POOLING_NAMES[head.pooling]}
    files = {"1_Pooling/config.json": as_json(pooling | {"include_prompt": head.pools_prompt})}
    kinds = ["Pooling"]
    for index, layer in enumerate(head.layers):
        kinds.append("Dense")
        config = {"in_features": width, "out_features": layer.outputs, "bias": layer.bias}
        files[f"{len(kinds)}_Dense/config.json"] = as_json(
            config | {"activation_function": _ACTIVATION_NAMES[layer.activation]}
        )
        tensors = {f"linear.{part}": tensor for part, tensor in _layer_tensors(packed, index).items()}
        files[f"{len(kinds)}_Dense/model.safetensors"] = save(tensors)
        width = layer.outputs
    kinds += ["Normalize"] if head.normalize else []
    settings = {"model_type": "SentenceTransformer", "truncate_dim": head.dimensions}
    return files | _sentence_files(head, model, kinds, settings)


def _sentence_files(head: TaskHead, model: Model, kinds: list[str], settings: dict[str, Any]) -> dict[str, bytes]:
    """Returns the files that list the modules after the decoder, and that say how a text is prepared."""
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", *kinds])
    ]
    output, name = ("last_hidden_state", "token_embeddings") if head.task == "embed" else ("logits", "scores")
    modalities = ("text", "message") if head.as_chat else ("text",)
    encoder = {
        "transformer_task": "feature-extraction" if head.task == "embed" else "sequence-classification",
        "modality_config": {modality: {"method": "forward", "method_output_name": output} for modality in modalities},
        "module_output_name": name,
        "max_seq_length": head.max_tokens or model.attentions[0].rotary.max_positions,
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}} if head.add_generation_prompt else {},
    }
    prompts = {"prompts": head.prompts, "default_prompt_name": head.default_prompt}
    return {MODULES_FILE: as_json(modules), ENCODER_FILE: as_json(encoder), SENTENCE_FILE: as_json(settings | prompts)}


def _layer_tensors(packed: PackedAdapter, index: int) -> dict[str, Any]:
    names = {part: f"{MODULE}.{index}.{part}" for part in ("weight", "bias")}
    return {part: packed.tensors[name] for part, name in names.items() if name in packed.tensors}

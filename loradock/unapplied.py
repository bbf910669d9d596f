"""Refuses a base model whose folder holds something that changes answers and is not applied, unless it is ignored."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from loradock.adapter_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    MODEL_CONFIG_FILE,
    NON_LORA_FILE,
    SWIFT_ARGS_FILE,
    TOKENIZER_CONFIG_FILE,
    WEIGHTS_FILE,
)
from loradock.errors import FailedPrecondition
from loradock.ignoring import Unapplied, listing
from loradock.model.families import unread_keys
from loradock.model_files import CUSTOM_GENERATE, ModelFiles
from loradock.text.generation import unapplied_keys
from loradock.text.swift import SwiftArgs

# Keys of config.json that the description of a model has no use for, and that change no answer.
_READ_ELSEWHERE = {"architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "transformers_weights"}
_TOKEN_IDS = {"bos_token_id", "eos_token_id", "pad_token_id"}
_FOR_TRAINING = {
    *("attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "gradient_checkpointing"),
    *("pretraining_tp", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}
_NO_EFFECT = {
    *("transformers_version", "use_cache", "return_dict", "output_attentions", "output_hidden_states", "id2label"),
    *("label2id", "chunk_size_feed_forward", "attn_implementation", "tokenizer_class", "transformers.js_config"),
    *("is_llama_config", "unsloth_fixed", "unsloth_version"),
    "max_window_layers",  # Qwen3-MoE's configs have it, and transformers does not read it there either
    *("cache_implementation", "full_attn_mod", "interpolate_factor"),
    *("experts_per_token", "initial_context_length"),  # gpt-oss has both under transformers' names too
    "mamba_ssm_dtype",  # a recurrent state is always fp32, here and in transformers
}
# They concern images, sound, or the draft model for speculative decoding.
_NOT_FOR_TEXT = {
    *("vision_config", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
    *("audio_config", "audio_token_id", "boa_token_id", "eoa_token_id", "eoa_token_index", "boi_token_id"),
    *("eoi_token_id", "boi_token_index", "eoi_token_index", "image_token_index", "mm_tokens_per_image"),
    *("vision_soft_tokens_per_image", "vision_feature_layer", "spatial_merge_size", "projector_hidden_act"),
    *("scale_factor", "pixel_shuffle_factor", "perceiver_config", "use_resampler"),
    *("language_model_only", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
}
_KNOWN = _READ_ELSEWHERE | _TOKEN_IDS | _FOR_TRAINING | _NO_EFFECT | _NOT_FOR_TEXT
# transformers' caches, masks and RoPE read such keys for any family, and other servers read more of them. Any other
# unknown key is a leftover that only custom code could read, and that is refused by itself.
_NAMES_MATHS = re.compile(
    r"window|chunk|softcap|rope|rotary|scal(e|ing)|multiplier|qk_norm|clip|alibi|layer_types|kv_shar"
)
# Microsoft's checkpoints name their own copy of the code that transformers has too.
_COPIES_OF_TRANSFORMERS = ("modeling_phi3.Phi3ForCausalLM", "configuration_phi3.Phi3Config")
_CUSTOM_CODE = "It names custom code, which loradock never runs."


def unapplied(files: ModelFiles, ignore: Collection[str] = ()) -> list[str]:
    """Raises FailedPrecondition for whatever `ignore` does not name. Returns warnings for the operator."""
    found = [*_in_config(files), *_in_text_files(files), *_beside_the_weights(files)]
    if left := [part for item in found if (part := item.left_by(ignore))]:
        causes = " ".join(f"{item.file}: {item.message}" for item in left)
        flags = " ".join(item.flag for item in left)
        raise FailedPrecondition(
            f"The folder of {files} holds what changes answers and is not applied. {causes} To serve the model "
            f"without that, start with {flags}.",
            "NOT_APPLIED",
        )
    return [*(f"Ignored as asked: {item.file}: {item.message}" for item in found), *_leftovers(files)]


def unread_maths(written: Mapping[str, Any]) -> list[str]:
    """Returns the keys of a config.json that set maths which loradock does not have for that family."""
    return [key for key in _unknown_keys(written) if _NAMES_MATHS.search(key)]


def _unknown_keys(written: Mapping[str, Any]) -> list[str]:
    return [key for key in unread_keys(written) if key not in _KNOWN and not key.startswith("_")]


def custom_code(written: Mapping[str, Any]) -> bool:
    """Whether a config.json has the language model computed by code of its own."""
    named = written.get("auto_map") or {}
    if not isinstance(named, dict):
        return True
    classes = [str(named[key]) for key in ("AutoConfig", "AutoModelForCausalLM") if key in named]
    return any(name.rpartition("--")[2] not in _COPIES_OF_TRANSFORMERS for name in classes)


def _in_config(files: ModelFiles) -> Iterator[Unapplied]:
    written = files.config()
    if unknown := unread_maths(written):
        cause = f"loradock does not read that for a {written['model_type']} model."
        yield Unapplied(MODEL_CONFIG_FILE, cause, tuple(unknown))
    if custom_code(written):
        yield Unapplied(MODEL_CONFIG_FILE, _CUSTOM_CODE, ("auto_map",))


def _in_text_files(files: ModelFiles) -> Iterator[Unapplied]:
    if keys := unapplied_keys(files.read_json(GENERATION_FILE)):
        yield Unapplied(GENERATION_FILE, "transformers would generate other text.", keys)
    tokenizer = files.read_json(TOKENIZER_CONFIG_FILE)
    if tokenizer.get("auto_map"):
        yield Unapplied(TOKENIZER_CONFIG_FILE, _CUSTOM_CODE, ("auto_map",))
    if tokenizer.get("split_special_tokens"):
        yield Unapplied(TOKENIZER_CONFIG_FILE, "transformers would give other tokens.", ("split_special_tokens",))
    swift = SwiftArgs(files.read_json(SWIFT_ARGS_FILE))
    in_prompts = [key for key in ("system", "response_prefix") if swift.written.get(key)]
    if keys := (*in_prompts, *swift.unapplied_in_model(files.config())):
        yield Unapplied(SWIFT_ARGS_FILE, "ms-swift would apply that to every request.", keys)


def _beside_the_weights(files: ModelFiles) -> Iterator[Unapplied]:
    causes = {
        CUSTOM_GENERATE: "it is custom code, which loradock never runs.",
        NON_LORA_FILE: "it holds trained weights, which are not applied.",
        CONFIG_FILE: (
            "transformers would apply this adapter, and loradock does not. Unless it is merged into the weights "
            "already, move it to a folder of its own and upload it."
        ),
    }
    return (Unapplied(name, cause) for name, cause in causes.items() if (files.folder / name).is_file())


def _leftovers(files: ModelFiles) -> Iterator[str]:
    """Names what transformers does not read either, and what therefore changes no answer."""
    written = files.config()
    if keys := {*_unknown_keys(written)} - {*unread_maths(written)}:
        yield f"{MODEL_CONFIG_FILE} sets {listing(keys)}, which a {written['model_type']} model has no use for."
    used = files.weight_names()
    others = {path.name for path in files.folder.glob("*.safetensors")} - {*used, WEIGHTS_FILE}
    # Mistral's repositories hold the same weights again, for its own library.
    others = {name for name in others if not name.startswith("consolidated")}
    if others:
        yield f"The weights are read from {listing(used)}, as transformers reads them, and not from {listing(others)}."

"""Names what a base model's folder holds that may change answers, and that loradock neither applies nor refuses."""

from collections.abc import Iterator, Sequence

from loradock.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from loradock.model.families import unread_keys
from loradock.model_files import CUSTOM_GENERATE, ModelFiles
from loradock.names import quote

# Keys of config.json that the description of a model has no use for, and that need no warning.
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
    *("language_model_only", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
}
_KNOWN = _READ_ELSEWHERE | _TOKEN_IDS | _FOR_TRAINING | _NO_EFFECT | _NOT_FOR_TEXT
_SHOWN = 8


def unapplied(files: ModelFiles) -> list[str]:
    """Warnings for the operator. The tokenizer's files and generation_config.json are not looked at."""
    return [*_in_config(files), *_beside_the_weights(files)]


def _in_config(files: ModelFiles) -> Iterator[str]:
    written = files.config()
    unknown = [key for key in unread_keys(written) if key not in _KNOWN and not key.startswith("_")]
    if unknown:
        yield (
            f"config.json sets {_show(unknown)}, which loradock does not read for a {written['model_type']} model. "
            "Answers may differ from those of a program that does."
        )
    if written.get("auto_map"):
        yield (
            "config.json names custom code in auto_map, which loradock never runs. The model is computed as "
            f"transformers' own {written['model_type']}, as it is without trust_remote_code."
        )


def _beside_the_weights(files: ModelFiles) -> Iterator[str]:
    if (files.folder / CUSTOM_GENERATE).is_file():
        yield f"{CUSTOM_GENERATE} is custom code, which loradock never runs."
    if (files.folder / CONFIG_FILE).is_file():
        yield (
            f"The base model's folder holds an adapter ({CONFIG_FILE}). transformers would apply it, and loradock "
            "does not. Unless it is merged into the weights already, upload it with `loradock upload`."
        )
    used = files.weight_names()
    others = sorted({path.name for path in files.folder.glob("*.safetensors")} - {*used, WEIGHTS_FILE})
    # Mistral's repositories hold the same weights again, for its own library.
    others = [name for name in others if not name.startswith("consolidated")]
    if others:
        yield f"The weights are read from {_show(used)}, as transformers reads them, and not from {_show(others)}."


def _show(names: Sequence[str]) -> str:
    shown = ", ".join(quote(name, 60) for name in names[:_SHOWN])
    return f"{shown} and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown

"""Reads a generation_config.json, the base's or an adapter's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

RANGES = {
    "temperature": (0.0, 100.0),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.01, 100.0),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
}
_TOP_K_RANGE = (-1, 2**32)  # some models write -1 for off
_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty")
_READ = (*_SAMPLING, "temperature", "do_sample", "eos_token_id")
# They concern padding, speed or what `generate` returns.
_NO_EFFECT = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "use_cache"),
    *("cache_implementation", "cache_config", "compile_config", "disable_compile", "low_memory", "chat_format"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "trust_remote_code"),
    *("length_penalty", "early_stopping", "diversity_penalty"),  # only beam search reads them
    *("max_length", "max_new_tokens", "max_time"),  # they only cut an answer short, which is up to each request
}
# Values at which a setting does nothing, besides null, false, 0 and empty.
_NEUTRAL = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
}


@dataclass(frozen=True)
class GenerationConfig:
    # Defaults for a request's fields. It has a temperature only if the file says how to sample.
    sampling: dict[str, Any]
    end_token_ids: tuple[int, ...]  # ascending
    unapplied: tuple[str, ...]  # keys that change transformers' answers and not ours

    @classmethod
    def read(cls, written: Mapping[str, Any]) -> "GenerationConfig":
        """Reads it as transformers does, except that an absent top_k is off rather than 50. Raises ValueError."""
        config = {key: value for key, value in written.items() if value is not None}
        sampling = {name: config[name] for name in _SAMPLING if name in config}
        if config.get("do_sample"):
            sampling["temperature"] = config.get("temperature", 1.0)
        elif "do_sample" in config or "temperature" in config:
            sampling["temperature"] = 0.0
        for name, value in sampling.items():
            low, high = RANGES.get(name, _TOP_K_RANGE)
            if not isinstance(value, int | float) or not low <= value <= high:
                raise ValueError(f"{name} must be from {low:g} to {high:g}, not {repr(value)[:60]}")
        return cls(sampling, end_token_ids(config), unapplied_keys(config))


def unapplied_keys(written: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the keys that change transformers' answers and not ours."""
    return tuple(sorted(key for key, value in written.items() if _is_unapplied(key, value)))


def end_token_ids(config: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the end tokens of a generation_config.json or a config.json, or else those of its text model."""
    listed = config.get("eos_token_id")
    if listed is None and isinstance(config.get("text_config"), dict):
        return end_token_ids(config["text_config"])
    ends = listed if isinstance(listed, list) else [listed]
    return tuple(sorted({end for end in ends if isinstance(end, int) and end >= 0}))


def _is_unapplied(key: str, value: Any) -> bool:
    if key.startswith("_") or key in _READ or key in _NO_EFFECT:
        return False
    return bool(value) and value != _NEUTRAL.get(key)

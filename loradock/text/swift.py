"""Reads the args.json of an ms-swift run. ms-swift reads it back for inference, so it is part of the fine-tune."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loradock.model.comparing import ROPE_SCALING, differing_keys
from loradock.model.families import describe

_SWIFT_KEYS = ("swift_version", "tuner_type", "train_type")
# ms-swift has templates of its own. By the start of such a template's name, a marker that the same format has in Jinja.
_TEMPLATE_MARKERS = {
    "chatml": ("<|im_start|>",),
    "qwen": ("<|im_start|>",),
    "qwq": ("<|im_start|>",),
    "llama3": ("<|start_header_id|>",),
    "llama": ("[INST]",),
    "mistral": ("[INST]",),
    "gemma": ("<start_of_turn>", "<|turn>"),
    "phi": ("<|end|>", "<|im_sep|>"),
    "gpt_oss": ("<|channel|>",),
    "deepseek": ("Assistant",),
    "default": ("### Human:",),
}


@dataclass(frozen=True)
class SwiftArgs:
    written: Mapping[str, Any]

    @property
    def is_from_swift(self) -> bool:
        """Says whether ms-swift wrote the file. Other training scripts use its name too."""
        return any(key in self.written for key in _SWIFT_KEYS)

    @property
    def system_prompt(self) -> str | None:
        """Returns the system prompt that a chat gets if it has none of its own."""
        system = self.written.get("system")
        return system if self.is_from_swift and isinstance(system, str) and system else None

    @property
    def is_qlora(self) -> bool:
        """Returns whether the run's base was quantised to NF4, which is ms-swift's default for four bits."""
        is_4_bit = self.written.get("quant_method") == "bnb" and self.written.get("quant_bits") == 4
        return is_4_bit and self.written.get("bnb_4bit_quant_type") in (None, "nf4")

    def unapplied_in_model(self, config: Mapping[str, Any]) -> Iterator[str]:
        """Yields the keys that make the run's model another than the one that `config` describes."""
        if self.is_from_swift and self.written.get("task_type") not in (None, "causal_lm"):
            yield "task_type"
        if scaling := self.written.get(ROPE_SCALING):
            theta = max(attention.rotary.theta for attention in describe(config).attentions)
            if ROPE_SCALING in differing_keys(config, {ROPE_SCALING: scaling, "rope_theta": theta}):
                yield ROPE_SCALING

    def unapplied_in_text(self, template: str, added_tokens: Collection[str]) -> Iterator[str]:
        """Yields the keys by which the run's prompts differ from those of this chat template and these tokens."""
        written = self.written
        if written.get("system") is not None and self.system_prompt is None:  # "" takes a template's own away
            yield "system"
        if not self.is_from_swift:
            return
        if written.get("response_prefix"):
            yield "response_prefix"
        if any(token not in added_tokens for token in written.get("new_special_tokens") or ()):
            yield "new_special_tokens"
        if not template:  # chats are refused, and a prompt is the caller's to format
            return
        if written.get("use_chat_template") is False:
            yield "use_chat_template"
        elif not self._has_format_of(template):
            yield "template"
        agent_template = written.get("agent_template")
        if agent_template and not (agent_template == "hermes" and "<tool_call>" in template):
            yield "agent_template"

    def _has_format_of(self, template: str) -> bool:
        name = str(self.written.get("template") or "")
        for start, markers in _TEMPLATE_MARKERS.items():
            if name.startswith(start):
                return any(marker in template for marker in markers)
        return name in ("", self.written.get("model_type"))  # ms-swift's own choice for that model

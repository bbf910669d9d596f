"""From a conversation to its template's variables, and from what the template wrote to the prompt."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpu_executor.text.control_tokens import MarkBudget, unguessable
from gpu_executor.text.dialects import in_dialect
from gpu_executor.text.handling import ROLES, TextHandling
from loradock.errors import InvalidArgument

# Follows the message that is to be continued. Its space shows whether the template trims the message.
_CONTINUE_HERE = f"{unguessable()} "


@dataclass(frozen=True)
class Conversation:
    """In the form that transformers gives to templates."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def variables(self, text: TextHandling, max_size: int = 0) -> dict[str, Any]:
        """All that came from the caller is marked, except the usual roles, which templates compare."""
        mark = partial(text.control_tokens.mark, budget=MarkBudget(max_size))
        messages = [
            {key: value if key == "role" and value in ROLES else mark(value) for key, value in message.items()}
            for message in self._with_system_prompt(text.profile.system_prompt)
        ]
        if self.continue_final_message:
            messages[-1]["content"] += _CONTINUE_HERE
        messages, tools = in_dialect(text.chat_template(bool(self.tools)), messages, mark(self.tools))
        return {
            "documents": None,
            **text.named_tokens,
            **mark(self.template_kwargs),
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": self.add_generation_prompt,
        }

    def _with_system_prompt(self, system_prompt: str | None) -> list[dict[str, Any]]:
        """Puts the system prompt that the adapter was trained with before a chat that has none."""
        if system_prompt is None or any(message["role"] in ("system", "developer") for message in self.messages):
            return self.messages
        return [{"role": "system", "content": system_prompt}, *self.messages]

    def prompt(self, rendered: str) -> str:
        if not self.continue_final_message:
            return rendered
        before, found, after = rendered.rpartition(_CONTINUE_HERE.strip())
        if not found:
            raise InvalidArgument(
                "The chat template leaves the last message out, so it cannot be continued.", "BAD_CHAT"
            )
        return before if after.startswith(" ") else before.rstrip()

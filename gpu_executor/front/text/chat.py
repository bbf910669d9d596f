"""A request's chat, and the marked form in which it goes to its template."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpu_executor.front.text.control_tokens import GAP_MARK, MarkBudget
from gpu_executor.front.text.handling import ROLES, TextHandling


@dataclass(frozen=True)
class Conversation:
    """In the form that transformers gives to templates."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def marked(self, text: TextHandling, max_size: int = 0) -> dict[str, Any]:
        """Returns the argument of `render_chat`. All the caller's texts are marked, except the usual roles."""
        mark = partial(text.control_tokens.mark, budget=MarkBudget(max_size))
        messages = [
            {key: value if key == "role" and value in ROLES else mark(value) for key, value in message.items()}
            for message in self._with_system_prompt(text.profile.system_prompt)
        ]
        variables = {name: mark(value) for name, value in self.template_kwargs.items()}
        return {
            "template": text.chat_template(bool(self.tools)),
            "named_tokens": text.named_tokens,
            "fallback_format": text.fallback_format,
            "messages": messages,
            "tools": mark(self.tools),
            "variables": variables | {"add_generation_prompt": self.add_generation_prompt},
            "continued": self.continue_final_message,
            "gap": GAP_MARK,
        }

    def _with_system_prompt(self, system_prompt: str | None) -> list[dict[str, Any]]:
        """Puts the system prompt that the adapter was trained with before a chat that has none."""
        if system_prompt is None or any(message["role"] in ("system", "developer") for message in self.messages):
            return self.messages
        return [{"role": "system", "content": system_prompt}, *self.messages]

"""Says what a grammar is to allow, in a form that crosses to the sandbox as JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GrammarPlan:
    """Allows reasoning, and then an answer under the constraint or calls.

    With `strict`, it allows any text and calls.
    """

    kind: str | None = None  # of the constraint, if there may be an answer
    value: Any = None
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)  # of each tool that may be called
    strict: list[str] | None = None  # if the answer is free: the tools whose calls are held to their schemas
    call_format: str | None = None
    parallel: bool = True
    thinking_opening: str | None = None  # if the model may begin to think
    thinking_closing: str | None = None  # if it has thinking to close
    harmony_stage: str | None = None  # where the prompt leaves off, if answers are in that format
    may_think: bool = False
    spells_token: bool = False  # the constraint or a tool's schema holds the text of an added token
    token_ids: dict[str, int] = field(default_factory=dict)  # of the markers that are tokens

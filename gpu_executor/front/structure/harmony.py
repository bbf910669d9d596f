"""Describes gpt-oss's format, in which an answer is several messages and each one's header says what it is.

<|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
<|start|>assistant<|channel|>final<|message|>TEXT<|return|>
"""

import re
from dataclasses import dataclass
from enum import StrEnum, auto

from gpu_executor.front.structure.tools import NAME

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"

ENDINGS = (END, CALL, RETURN)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDINGS)
NEW_MESSAGE = START + "assistant"
FUNCTIONS = "functions."
EFFORTS = ("low", "medium", "high")  # the template prints any word, but the model was trained on these

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(rf"\bto=({NAME})")


@dataclass(frozen=True)
class Header:
    channel: str | None = None
    recipient: str = ""

    @classmethod
    def read(cls, text: str) -> "Header":
        """Reads a header. The model sometimes writes a part twice, and then the last one counts."""
        channels = _CHANNEL.findall(text)
        recipients = _RECIPIENT.findall(text)
        return cls(channels[-1] if channels else None, recipients[-1] if recipients else "")

    @property
    def is_reasoning(self) -> bool:
        """Says whether the message is not meant for the user, as on a channel that the model made up."""
        return self.channel not in (None, "final", "commentary")


class Stage(StrEnum):
    """Says where a prompt leaves off."""

    BETWEEN_MESSAGES = auto()
    HEADER = auto()
    REASONING = auto()
    TEXT = auto()


def stage_after(prompt: str) -> Stage:
    _, start, message = prompt.rpartition(START)
    if not start or message.rstrip().endswith(ENDINGS):
        return Stage.BETWEEN_MESSAGES
    header, has_body, _ = message.partition(MESSAGE)
    if not has_body:
        return Stage.HEADER
    return Stage.REASONING if Header.read(header).is_reasoning else Stage.TEXT

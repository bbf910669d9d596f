"""Turns a prompt's text into token ids, in whichever process has the tokenizer."""

from dataclasses import dataclass

from gpu_executor.front.text.control_tokens import ControlTokens
from gpu_executor.front.text.counting import has_more_tokens
from gpu_executor.front.text.rehearsal import Rehearse
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.errors import InvalidArgument


@dataclass(frozen=True)
class PromptText:
    text: str  # a chat's has its marks
    add_special_tokens: bool
    context: int | None = None  # if set, the text is first counted in pieces, and refused if it has more tokens
    second: str | None = None  # of a pair, which the tokenizer's own rules join


def encode_prompt(
    prompt: PromptText, tokenizer: Tokenizer, chat: ControlTokens | None, rehearse: Rehearse
) -> list[int]:
    """Returns the prompt's token ids. `chat` is given for a rendered chat, and not for a raw prompt."""
    texts = [prompt.text] if prompt.second is None else [prompt.text, prompt.second]
    context = prompt.context
    if context is not None and any(_has_more_tokens(text, context, tokenizer, chat, rehearse) for text in texts):
        raise InvalidArgument(
            f"The prompt has more tokens than the context of {prompt.context} tokens, which must hold the "
            "answer too. Shorten it.",
            "TOO_LONG",
        )
    if chat:
        return chat.encode(prompt.text, prompt.add_special_tokens, rehearse)
    for text in texts:
        rehearse(tokenizer.backend, text)
    return tokenizer.encode(prompt.text, prompt.add_special_tokens, prompt.second)


def _has_more_tokens(
    text: str, limit: int, tokenizer: Tokenizer, chat: ControlTokens | None, rehearse: Rehearse
) -> bool:
    if chat:
        return chat.has_more_tokens(text, limit, rehearse)
    return has_more_tokens(tokenizer.backend, text, limit, rehearse)

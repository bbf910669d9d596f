"""Where in a prompt an Activated LoRA takes over from the base."""

from collections.abc import Sequence

from gpu_executor.front.text.handling import TextHandling
from loradock.errors import InvalidArgument
from loradock.names import quote


def find_invocation(prompt: Sequence[int], text: TextHandling) -> int:
    """The position at which it last starts. PEFT would answer a prompt without one from the base, and we refuse it."""
    invocation = text.profile.invocation_tokens
    position = _as_text(prompt).rfind(_as_text(invocation))
    if position < 0:
        spelt = f" ({quote(text.tokenizer.decode(invocation, True), 200)})" if text.tokenizer else ""
        raise InvalidArgument(
            f"This is an Activated LoRA, and the prompt lacks its invocation, the token ids {list(invocation)}{spelt}. "
            "Add it, so that it is not tokenised together with its neighbours, or ask the base model.",
            "NO_INVOCATION",
        )
    return position


def _as_text(ids: Sequence[int]) -> str:
    """One character for each token, which lets `str` do the search."""
    return "".join(map(chr, ids))

"""Finds where each token begins in a text, for a completion's `text_offset`."""

from collections.abc import Sequence

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SEARCH_BYTES = 64  # how far ahead a token is looked for, after tokens that the tokenizer has rewritten


class TextOffsets:
    """Follows one choice's text and tokens, which may come in parts.

    A character may take several tokens, each of which gets the character's offset. A token may also be missing from
    the text, as a special one is, and the text may lag behind the tokens while a stop string is being matched.
    """

    def __init__(self) -> None:
        self._characters = 0  # that begin before `_text`
        self._text = b""  # what has come and is not matched to a token yet
        self._ahead: list[bytes] = []  # the tokens whose text has not come yet
        self._is_lost = False  # the last token was not in the text

    def add(self, text: str, tokens: Sequence[bytes]) -> list[int]:
        """Returns the offset of each of `tokens`, in characters from the start of the whole text."""
        data = self._text + text.encode()
        waiting = [*self._ahead, *tokens]
        offsets: list[int] = []
        at = 0
        for token in waiting:
            if len(data) - at < len(token) and token.startswith(data[at:]):
                break
            start, end = self._locate(token, data, at)
            self._characters += _count(data[at:start])
            offsets.append(self._characters - _continues(data[start:end]))
            self._characters += _count(data[start:end])
            at = end
        self._text = data[at:]
        self._ahead = waiting[len(offsets) :]
        characters = self._characters
        for token in self._ahead:
            offsets.append(max(characters - _continues(token), 0))
            characters += _count(token)
        return offsets[len(waiting) - len(tokens) :]

    def end_prompt(self) -> None:
        """Makes the next token begin after all the text so far, whatever is left of the prompt's tokens."""
        self._characters += _count(self._text)
        self._text = b""
        self._ahead = []
        self._is_lost = False

    def _locate(self, token: bytes, data: bytes, at: int) -> tuple[int, int]:
        was_lost, self._is_lost = self._is_lost, False
        # SentencePiece puts a space before a text, and bytes that are no character are shown as U+FFFD.
        for spelling in (token, token.decode(errors="replace").encode(), token[1:] if token[:1] == b" " else token):
            if data.startswith(spelling, at):
                return at, at + len(spelling)
        start = data.find(token, at, at + _SEARCH_BYTES + len(token)) if was_lost else -1
        if start >= 0:
            return start, start + len(token)
        self._is_lost = True
        return at, at


def _count(data: bytes) -> int:
    """Returns how many characters begin in `data`."""
    return len(data.translate(None, _CONTINUATION_BYTES))


def _continues(data: bytes) -> bool:
    return bool(data) and data[0] in _CONTINUATION_BYTES

"""Keeps a caller's text from forging a chat's control tokens.

Before the template runs, a mark goes in front of each control token that the caller's texts spell. In the rendered
chat, those with a mark are then tokenised as ordinary text. A text that could complete a token that the template
begins is divided by a mark. A chat without any marks is tokenised as it is.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import tokenizers
from tokenizers.models import WordLevel

from gpu_executor.front.text.counting import has_more_tokens
from gpu_executor.front.text.joints import Joints, begins_token
from gpu_executor.front.text.rehearsal import Rehearse, no_rehearsal
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.errors import InvalidArgument
from loradock.formats.profile import AddedToken
from loradock.text.tokenizer_change import add_tokens, with_rules


def unguessable() -> str:
    """Digits, which come through any filter of a template unchanged."""
    return str(10**24 + secrets.randbelow(10**24))


MARK_START = unguessable()
MARK_PATTERN = rf"{MARK_START}\d{{7}}"
_MARK = re.compile(MARK_PATTERN)
_GAP = f"<{unguessable()}>"  # stands for one of the template's control tokens
_MIN_MARKS = 262_144  # that a chat may have; they are 8 MiB of text
_SEARCH_WINDOW = 65_536  # characters; a search takes over 50 times their size


def _mark(number: int) -> str:
    """Returns a token's mark. It names the token: a template that cuts a text there leaves the mark before another."""
    return f"{MARK_START}{number:07}"


_ANY_TOKEN_MARK = _mark(0)
GAP_MARK = _mark(9_999_999)  # it only divides a text, and says nothing about a token that follows it


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def _stripped(text: str, left: bool, right: bool) -> str:
    text = text.lstrip() if left else text
    return text.rstrip() if right else text


class MarkBudget:
    """Bounds one chat's marks. A mark is far longer than what it marks, so a small chat could otherwise fill memory."""

    def __init__(self, max_size: int = 0) -> None:
        """Takes the rendered chat's `max_size`. A template may leave texts out, so that only raises the limit."""
        self._limit = max(_MIN_MARKS, max_size // len(_ANY_TOKEN_MARK))
        self._spent = 0

    def spend(self) -> None:
        self._spent += 1
        if self._spent > self._limit:
            raise InvalidArgument(
                f"The chat spells over {self._limit} of the model's control tokens, or their beginnings. Shorten it.",
                "TOO_LONG",
            )


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, ids: Iterable[int], templates: str) -> None:
        self._tokenizer = tokenizer
        self.ids = sorted(ids)
        self._tokens = {id: tokenizer.added_tokens[id] for id in self.ids}
        self._texts = sorted(token.content for token in self._tokens.values())
        self._marks = [_mark(number) for number in range(1, len(self._texts) + 1)]
        self._first_characters = {text[0] for text in self._texts}
        self._joints = Joints(templates, self._texts)
        self._signs = (*self._first_characters, *self._joints.cuts, *self._joints.removed)  # most texts have none
        self._longest = max(map(len, self._texts), default=0)
        # A normaliser can make such a token out of other characters, as NFKC does with full-width ones.
        normalized = any(token.normalized for token in self._tokens.values())
        self._has_lookalikes = normalized and tokenizer.rules.normalizer is not None

    def __contains__(self, id: int) -> bool:
        return id in self._tokens

    def mark(self, value: Any, budget: MarkBudget) -> Any:
        """Returns a copy of a JSON value, with all of its strings marked."""
        match value:
            case str():
                return self._mark_text(value, budget)
            case list():
                return [self.mark(item, budget) for item in value]
            case dict():
                return {self.mark(key, budget): self.mark(item, budget) for key, item in value.items()}
        return value

    def encode(self, chat: str, add_special_tokens: bool, rehearse: Rehearse = no_rehearsal) -> list[int]:
        """Returns the ids of a chat that was rendered from marked values."""
        rehearse(self._tokenizer.backend, chat)
        if MARK_START not in chat and not self._has_lookalikes:
            return self._tokenizer.encode(chat, add_special_tokens)
        (encoding,) = self._tokenizer.backend.encode_batch([chat], add_special_tokens=False)
        found = [(id, span) for id, span in zip(encoding.ids, encoding.offsets, strict=True) if id in self._tokens]
        genuine = [(id, span) for id, span in found if self._is_from_template(chat, id, *span)]
        if MARK_START not in chat and genuine == found:
            return self._tokenizer.encode(chat, add_special_tokens)
        between = []
        position = 0
        for _, (start, end) in genuine:
            between.append(unmarked(chat[position:start]))
            position = end
        between.append(unmarked(chat[position:]))
        joined = _GAP.join(between)  # one text, since some rules treat the start of a text specially
        plain, _ = self._plain
        rehearse(plain, joined)
        return self._encode_plain(joined, [id for id, _ in genuine], add_special_tokens)

    def has_more_tokens(self, chat: str, limit: int, rehearse: Rehearse) -> bool:
        """Returns whether `encode` is sure to give more than `limit`."""
        if MARK_START not in chat:
            return has_more_tokens(self._tokenizer.backend, chat, limit, rehearse)
        between = []
        position = 0
        strip_next = False
        for number, start, end in self._find(chat):
            id = self._tokenizer.added_ids[self._texts[number - 1]]
            if self._is_from_template(chat, id, start, end):
                between.append(_stripped(chat[position:start], strip_next, self._tokens[id].lstrip))
                position = end
                strip_next = self._tokens[id].rstrip
        between.append(_stripped(chat[position:], strip_next, False))
        plain, _ = self._plain
        return has_more_tokens(plain, unmarked(_GAP.join(between)), limit, rehearse)

    def _find(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yields the number, start and end of each control token that the text spells."""
        position = 0
        while position < len(text):
            origin = position
            position += _SEARCH_WINDOW
            (encoding,) = self._finder.encode_batch([text[origin : position + self._longest]])
            for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if number and start < _SEARCH_WINDOW:
                    yield number, origin + start, origin + end
                    position = max(position, origin + end)

    def _mark_text(self, text: str, budget: MarkBudget) -> str:
        if not any(map(text.__contains__, self._signs)) and self._joints.gap_in(text) is None:
            return text
        marks = {}
        for start, mark in self._marks_for(text, budget):
            if start not in marks:
                budget.spend()
            marks[start] = mark
        if not marks:
            return text
        bounds = pairwise([0, *sorted(marks)])
        return "".join(text[start:end] + marks[end] for start, end in bounds) + text[max(marks) :]

    def _marks_for(self, text: str, budget: MarkBudget) -> Iterator[tuple[int, str]]:
        """Yields positions with their marks. Of two for one position, the later counts."""
        pieces = [(0, text), *self._pieces_after_cutting(text, budget)]
        for offset, piece in pieces:
            if (gap := self._joints.gap_in(piece)) is not None:
                yield offset + gap, GAP_MARK
        if not any(character in text for character in self._first_characters):
            return
        yield from ((start, self._marks[number - 1]) for number, start, _ in self._find(text))
        unfinished = (offset + start for offset, piece in pieces for start in self._unfinished_at_end(piece))
        yield from ((start, _ANY_TOKEN_MARK) for start in chain(unfinished, self._changeable_into_token(text)))

    def _pieces_after_cutting(self, text: str, budget: MarkBudget) -> Iterator[tuple[int, str]]:
        """Yields the pieces that a template could make, and then join, by cutting at `</think>` or dropping a word."""
        for cut in (*self._joints.cuts, *self._joints.removed):
            if len(cut) > 1 and cut in text:
                offset = 0
                for piece in text.split(cut):
                    if piece:
                        budget.spend()
                        yield offset, piece
                    offset += len(piece) + len(cut)

    def _unfinished_at_end(self, text: str) -> Iterator[int]:
        """Yields where the text's end begins a control token, which another of the caller's texts could complete."""
        trimmed = text.rstrip()
        for start in range(max(len(trimmed) - self._longest, 0), len(trimmed)):
            if trimmed[start] in self._first_characters:
                end = trimmed[start:]
                # Templates look for words such as `type` and `string`.
                if begins_token(end, self._texts) and not end.isidentifier():
                    yield start

    def _changeable_into_token(self, text: str) -> Iterator[int]:
        """Yields where a template could make a control token by changing the text.

        It could take `/think` out of `<|im_/thinkend|>`, or write `[inst]` in capitals.
        """
        removed = self._joints.removed
        if any(word in text for word in removed) or self._has_token_in_other_case(text):
            for start, character in enumerate(text):
                if character in self._first_characters and not text.startswith(removed, start):
                    yield start

    def _has_token_in_other_case(self, text: str) -> bool:
        for change in self._joints.cases:
            changed = change(text)
            if any(changed[start:end] != text[start:end] for _, start, end in self._find(changed)):
                return True
            if any(changed[start:] != text[start:] for start in self._unfinished_at_end(changed)):
                return True
        return False

    def _is_from_template(self, chat: str, id: int, start: int, end: int) -> bool:
        content = self._tokens[id].content
        if content not in chat[start:end]:  # the normaliser made it
            return False
        mark = _MARK.fullmatch(chat, max(start - len(_ANY_TOKEN_MARK), 0), start)
        if mark is None or mark[0] == GAP_MARK:
            return True
        number = int(mark[0].removeprefix(MARK_START))
        return 0 < number <= len(self._texts) and not self._texts[number - 1].startswith(content)

    def _encode_plain(self, joined: str, control_ids: list[int], add_special_tokens: bool) -> list[int]:
        """Encodes the text without control tokens, and fills its gaps with `control_ids`."""
        plain, real_ids = self._plain
        (encoding,) = plain.encode_batch_fast([joined], add_special_tokens=add_special_tokens)
        gap = plain.token_to_id(_GAP)
        next_control_ids = iter(control_ids)
        ids = []
        for id, is_from_rules in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_from_rules:
                ids.append(id)
            elif id == gap:
                ids.append(next(next_control_ids))
            elif id in real_ids:
                ids.append(real_ids[id])
            elif id in self._tokens:  # the vocabulary has it as an ordinary token too
                text = self._tokens[id].content
                ids += [token.id for character in text for token in plain.model.tokenize(character)]
            else:
                ids.append(id)
        return ids

    @cached_property
    def _finder(self) -> tokenizers.Tokenizer:
        """Returns a tokenizer that numbers `_texts` from 1, and all else 0. Unlike a regex, it lets threads run."""
        finder = tokenizers.Tokenizer(WordLevel({_GAP: 0}, _GAP))
        add_tokens(finder, [AddedToken(0, text) for text in self._texts])
        return finder

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Returns the tokenizer without its control tokens, and what the ids of its other added tokens stand for."""
        backend = self._tokenizer.backend
        others = [token for id, token in self._tokenizer.added_tokens.items() if id not in self._tokens]
        plain = with_rules(backend.model, backend)
        add_tokens(plain, [*others, AddedToken(0, _GAP)])
        real_ids = self._tokenizer.added_ids
        added = plain.get_added_tokens_decoder().items()
        return plain, {id: real_ids[token.content] for id, token in added if token.content != _GAP}

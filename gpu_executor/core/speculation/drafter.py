"""Guesses one request's next tokens, each with the chance that it and all before it are right.

Each source gives a token and the kind of evidence that it has. The habits know how often each kind has been right for
this adapter, and the likelier token wins. Every guess is measured, whether or not a step has checked it, so an adapter
that gets no drafts can still earn them. A further source, such as a draft head, needs only kinds of its own.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from gpu_executor.core.speculation.habits import MATCH_LENGTHS, NO_GUESS, Guess, Habits

_TAIL = MATCH_LENGTHS[-1]
_KIND_OF_LENGTH = [bisect_right(MATCH_LENGTHS, length) - 1 for length in range(_TAIL + 1)]


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # they never rise


def as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class Drafter:
    def __init__(self, habits: Habits, prompt: Sequence[int]) -> None:
        self.habits = habits
        self._text = as_text(prompt)
        # The text's longest suffix that also stands earlier in it: where that ends, and its length up to _TAIL.
        self._match = (0, 0)
        self._guesses: list[
            tuple[str, Guess, Guess]
        ] = []  # for the next positions: the chosen token, and each source's

    def draft(self, tokens: list[int], forced: Sequence[int], least_chance: float, limit: int) -> Draft:
        """Returns at most `limit` tokens to follow the request's `tokens`, starting with those that are `forced`."""
        if len(tokens) > len(self._text):
            self._take(as_text(tokens[len(self._text) :]))
        text, habits = self._text, self.habits
        rates = habits.rates
        tail, (end, length), chance = text[-_TAIL:], self._match, 1.0
        drafted: list[str] = []
        chances = []
        guesses = self._guesses = []
        for index in range(limit):
            own = NO_GUESS
            if length:  # a match may run on into the draft, as it does in a loop
                own = text[end] if end < len(text) else drafted[end - len(text)], _KIND_OF_LENGTH[length]
            usual = habits.guess(tail)
            token, kind = own if rates[own[1]] > rates[usual[1]] else usual
            if index < len(forced):  # the sources are not measured where they are not needed
                token = chr(forced[index])
                guesses.append((token, NO_GUESS, NO_GUESS))
            else:
                chance *= rates[kind]
                guesses.append((token, own, usual))
            if chance < least_chance or not token:
                break
            drafted.append(token)
            chances.append(chance)
            tail = tail[1 - _TAIL :] + token
            end, length = (end + 1, length + (length < _TAIL)) if token == own[0] else self._search(tail)
        return Draft([*map(ord, drafted)], chances)

    def _take(self, new: str) -> None:
        """Measures the last guesses by the tokens that came, and moves the match on."""
        record = self.habits.record
        for token, (chosen, own, usual) in zip(new, self._guesses, strict=False):
            if own[0]:
                record(own[1], own[0] == token)
            if usual[0]:
                record(usual[1], usual[0] == token)
            if chosen != token:
                break
        self._text += new
        end, length = self._match
        if length and self._text.startswith(new, end):
            self._match = end + len(new), min(length + len(new), _TAIL)
        else:
            self._match = self._search(self._text[-_TAIL:])

    def _search(self, tail: str) -> tuple[int, int]:
        """Returns the last of the longest matches. It reads the text at most once, as a longer match is no later."""
        text = self._text
        match = len(text) - 1, 0
        for length in MATCH_LENGTHS:
            if length > len(tail) or (start := text.rfind(tail[-length:], 0, match[0])) < 0:
                break
            match = start + length, length
        return match

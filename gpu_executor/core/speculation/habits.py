"""Keeps what an adapter's earlier answers have shown: which token follows which, and how often guesses were right.

Each tenant, version and cache salt has habits of its own, since the time that an answer takes would reveal their text.
"""

from collections import OrderedDict, deque
from typing import NamedTuple

from gpu_executor.protocol import AdapterKey

LONGEST_CONTEXT = 8
MAX_CONTEXTS = 16_384  # of one `Habits`. Each takes about 200 bytes
MAX_TOTAL_CONTEXTS = 262_144
_EMPTY_SIZE = 16  # what `Habits` without a context take, in contexts
_MAX_UNLEARNT_TOKENS = 65_536  # further answers are not learnt
_TOKENS_AT_ONCE = 64  # that are learnt between two steps, in about 0.05 ms

# The lengths that a match in the request's own text is tried at. Each is a kind of guess.
MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16)
_MOST_VOTES = 8
# How often each kind of guess is taken to be right before any is measured. The kinds after those of the matches are
# for contexts: by their votes, first of those that have always had the same token, and then of the others.
_FIRST_RATES = (
    *(0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9),
    *(0.2, 0.5, 0.7, 0.8, 0.85, 0.9, 0.9, 0.95),
    *(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8),
)
_FIRST_TRIALS = 4  # that those rates count as
_MOST_TRIALS = 128  # that a rate remembers

Guess = tuple[str, int]  # a token, and the kind of evidence for it
NO_GUESS: Guess = ("", -1)


class Habits:
    def __init__(self) -> None:
        self.rates = [*_FIRST_RATES, 0.0]  # by kind; the last is that of NO_GUESS
        self._trials = [_FIRST_TRIALS] * len(_FIRST_RATES)
        # By the last few tokens: the one that mostly came next, its lead in votes, and whether another has ever come.
        # A context is known only if the one that is a token shorter has been wrong, so most searches end soon.
        self._contexts: dict[str, tuple[str, int, bool]] = {}

    def __len__(self) -> int:
        return _EMPTY_SIZE + len(self._contexts)

    def guess(self, tail: str) -> Guess:
        """Returns the likeliest token after `tail`."""
        best, rates = NO_GUESS, self.rates
        for length in range(1, LONGEST_CONTEXT + 1):
            if (entry := self._contexts.get(tail[-length:])) is None:
                break
            token, votes, is_mixed = entry
            kind = len(MATCH_LENGTHS) + is_mixed * _MOST_VOTES + votes - 1
            if rates[kind] >= rates[best[1]]:
                best = token, kind
        return best

    def record(self, kind: int, was_right: bool) -> None:
        """Takes a guess into the measured rate of its kind."""
        trials = self._trials[kind]
        if trials < _MOST_TRIALS:
            self._trials[kind] = trials + 1
        self.rates[kind] += (was_right - self.rates[kind]) / (trials + 1)

    def learn(self, text: str, start: int, end: int) -> None:
        """Counts each of these tokens of the text as a vote for what follows the tokens before it."""
        contexts = self._contexts
        for at in range(start, end):
            token = text[at]
            is_known = False
            for first in range(at - 1, max(at - LONGEST_CONTEXT, 0) - 1, -1):
                context = text[first:at]
                if (entry := contexts.get(context)) is None:
                    if not is_known:
                        contexts[context] = token, 1, False
                    break
                expected, votes, is_mixed = entry
                if is_known := expected == token:
                    contexts[context] = token, min(votes + 1, _MOST_VOTES), is_mixed
                else:
                    contexts[context] = (expected, votes // 2, True) if votes > 1 else (token, 1, True)
        if len(contexts) > MAX_CONTEXTS:
            repeated = {context: entry for context, entry in contexts.items() if entry[1] > 1}
            self._contexts = repeated if len(repeated) <= MAX_CONTEXTS // 2 else {}


class Owner(NamedTuple):
    tenant: str
    adapter: AdapterKey | None
    cache_salt: str


class _Answer(NamedTuple):
    owner: Owner
    habits: Habits
    text: str
    start: int  # of what is not learnt yet


class HabitStore:
    """Holds all habits within one bound, and forgets those that were used longest ago."""

    def __init__(self) -> None:
        self.size = 0  # in contexts
        self._habits: OrderedDict[Owner, Habits] = OrderedDict()
        self._answers: deque[_Answer] = deque()
        self._num_unlearnt = 0

    def of(self, owner: Owner) -> Habits:
        if (habits := self._habits.get(owner)) is None:
            habits = self._habits[owner] = Habits()
            self._grow(len(habits))
        self._habits.move_to_end(owner)
        return habits

    def drop(self, adapter: AdapterKey) -> None:
        for owner in [owner for owner in self._habits if owner.adapter == adapter]:
            self.size -= len(self._habits.pop(owner))

    def add_answer(self, owner: Owner, habits: Habits, text: str, start: int) -> None:
        """Queues the answer that begins at `start`, for `learn_some`."""
        if start < len(text) and self._num_unlearnt < _MAX_UNLEARNT_TOKENS:
            self._answers.append(_Answer(owner, habits, text, start))
            self._num_unlearnt += len(text) - start

    def learn_some(self) -> None:
        """Learns a few tokens, so that a long answer holds up no step."""
        room = _TOKENS_AT_ONCE
        while room and self._answers:
            owner, habits, text, start = answer = self._answers.popleft()
            end = len(text)
            if self._habits.get(owner) is habits:  # otherwise they were dropped
                end = min(end, start + room)
                room -= end - start
                before = len(habits)
                habits.learn(text, start, end)
                self._grow(len(habits) - before)
            self._num_unlearnt -= end - start
            if end < len(text):
                self._answers.appendleft(answer._replace(start=end))

    def _grow(self, count: int) -> None:
        self.size += count
        while self.size > MAX_TOTAL_CONTEXTS:
            self.size -= len(self._habits.popitem(last=False)[1])

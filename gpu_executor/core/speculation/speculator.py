"""Decides which requests of a step get how many drafts: each token whose chance is worth more than it costs.

A draft needs its request's last token, so on a GPU the host must wait for each step before it plans the next. That
wait is paid for out of what drafts have lately been expected to gain. When nothing is left, steps overlap again, and
a few requests of each step are looked at with the tokens that they had a step earlier, to see whether that changes.
"""

import math
from collections.abc import Sequence
from itertools import takewhile

from gpu_executor.core.scheduler.request import Request
from gpu_executor.core.speculation.costs import StepCosts
from gpu_executor.core.speculation.drafter import Draft, Drafter, as_text
from gpu_executor.core.speculation.habits import LONGEST_CONTEXT, HabitStore, Owner
from gpu_executor.protocol import AdapterKey

MAX_DRAFTS = 15  # of one request in one step
_LARGEST_SHARE = 1.5  # of the room for drafts, in even shares; longer drafts would mostly be made for nothing
_LEAST_CHANCE = 0.1  # below it, a draft is not worth the host's own time
_HOST_SECONDS = 0.001  # by which a step gets longer if the host waits for it: the target of the `host` benchmark
_MOST_CREDIT = 0.5  # in steps
_SCOUTED_REQUESTS = 16  # in each step, while drafts do not pay
_PLAIN_EVERY = 48  # steps, so that there is a time to compare with


class Speculator:
    def __init__(self, rope_switch: int, reruns_drafts: bool) -> None:
        """With `reruns_drafts`, accepted tokens run again in the next step, as a recurrent state needs."""
        self.habits = HabitStore()
        self._costs = StepCosts()
        self._rope_switch = rope_switch
        self._reruns_drafts = reruns_drafts
        self._credit = 0.0
        self._next_scouted = 0
        self._steps_with_drafts = 0  # in a row
        self._collected: tuple[int, int] | None = None  # the requests and further tokens of the last turn's step
        self._collected_at = 0.0

    @property
    def pays(self) -> bool:
        """Returns whether drafts have lately gained more than waiting for each step costs."""
        return self._credit > 0

    # Requests

    def open(self, request: Request) -> None:
        if request.sampling.max_tokens > 1:
            request.habits = self.habits.of(_owner(request))

    def learn(self, request: Request, answer_length: int) -> None:
        """Takes the first tokens of a request's answer into its adapter's habits."""
        if request.habits is not None:
            first = max(request.prompt_length - LONGEST_CONTEXT, 0)
            text = as_text(request.tokens[first : request.prompt_length + answer_length])
            self.habits.add_answer(_owner(request), request.habits, text, request.prompt_length - first)

    def drop(self, adapter: AdapterKey) -> None:
        self.habits.drop(adapter)

    # Timing steps

    def on_collected(self, requests: int, further_tokens: int) -> None:
        """Notes the step that this turn has collected. For one with a prefill, `requests` is 0."""
        self._collected = requests, further_tokens

    def on_turn(self, now: float) -> None:
        if self._collected:
            requests, further_tokens = self._collected
            self._collected = None
            if requests:
                self._costs.observe(requests, further_tokens, now - self._collected_at)
            self._collected_at = now
            self.habits.learn_some()

    # Planning a step

    def plan(self, decoding: Sequence[Request], room: int, narrow_room: int) -> dict[Request, list[int]]:
        """Returns at most `room` drafts in all, or `narrow_room` if a request's logits take much memory."""
        fixed, per_token = self._costs.at(len(decoding))
        if self._reruns_drafts:
            per_token /= max(1 - per_token, 0.01)
        least_chance = max(per_token, _LEAST_CHANCE)
        longest = min(MAX_DRAFTS, room, math.ceil(_LARGEST_SHARE * room / len(decoding)))
        drafts = {
            request: draft
            for request in self._looked_at(decoding)
            if (draft := self._draft(request, least_chance, longest)).tokens
        }
        if any(request.sampling.copies_logits for request in drafts):
            room = narrow_room
        ranked = sorted([chance for draft in drafts.values() for chance in draft.chances], reverse=True)[:room]
        gain = (sum(ranked) - per_token * len(ranked)) / len(decoding) - fixed
        wait = _HOST_SECONDS / max(self._costs.plain_seconds, _HOST_SECONDS * 4)
        self._credit = min(max(self._credit + max(gain, 0) - wait, 0), _MOST_CREDIT)

        are_tokens_known = all(request.has_last_token for request in drafts)
        if gain <= 0 or not are_tokens_known or self._steps_with_drafts == _PLAIN_EVERY:
            self._steps_with_drafts = 0
            return {}
        self._steps_with_drafts += 1
        chosen = {}
        for request, (tokens, chances) in drafts.items():
            if count := min(sum(chance >= ranked[-1] for chance in chances), room):
                chosen[request] = tokens[:count]
                room -= count
        return chosen

    def _looked_at(self, decoding: Sequence[Request]) -> Sequence[Request]:
        if self.pays or len(decoding) <= _SCOUTED_REQUESTS:
            return decoding
        first = self._next_scouted if self._next_scouted < len(decoding) else 0
        self._next_scouted = first + _SCOUTED_REQUESTS
        return decoding[first : self._next_scouted]

    def _draft(self, request: Request, least_chance: float, longest: int) -> Draft:
        """Returns a draft after each of whose tokens the request could still sample one."""
        tokens, matcher = request.tokens, request.matcher
        limit = min(longest, request.max_length - len(tokens) - 1)
        if self._rope_switch and not request.rope_offset:
            limit = min(limit, self._rope_switch - len(tokens))
        if request.habits is None or limit <= 0 or (matcher and matcher.is_slow):
            return Draft([], [])
        if request.drafter is None:
            request.drafter = Drafter(request.habits, tokens)
        draft = request.drafter.draft(tokens, matcher.forced_tokens() if matcher else (), least_chance, limit)
        stops = request.sampling.stop_token_ids
        if not draft.tokens or (matcher is None and stops.isdisjoint(draft.tokens)):
            return draft
        kept = list(takewhile(lambda token: token not in stops, draft.tokens))
        count = matcher.count_allowed(kept) if matcher else len(kept)
        return Draft(kept[:count], draft.chances[:count])


def _owner(request: Request) -> Owner:
    return Owner(request.tenant.name, request.adapter, request.cache_salt)

"""Finds the turn that a chat's prompt leaves open, which is where the parser and the grammar start from."""

import re
from collections.abc import Sequence
from itertools import groupby

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.regions import MARKER, THINKING
from gpu_executor.front.text.chat import Conversation
from gpu_executor.front.text.handling import TextHandling

_THINKING_MARKERS = [marker for each in THINKING for marker in MARKER.findall(each.opening + each.closing)]
_WITHIN_TURN = frozenset((*_THINKING_MARKERS, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE))
_ANY_MARKER = re.compile("|".join(map(re.escape, (*_THINKING_MARKERS, *harmony.MARKERS))))


def last_turn(ids: Sequence[int], conversation: Conversation, text: TextHandling) -> str:
    """Decodes the prompt from its last control token on, not counting those that divide a turn.

    Where the tokenizer has a token for a marker, text that only spells that marker is left out.
    """
    tokenizer = text.need_tokenizer("chat")
    added = tokenizer.added_tokens
    controls = (index for index in reversed(range(len(ids))) if ids[index] in text.control_tokens)
    start = next((index for index in controls if added[ids[index]].content not in _WITHIN_TURN), 0)
    parts = []
    for is_added, run in groupby(ids[start:], added.__contains__):
        if is_added:
            parts += [added[id].content for id in run]
        else:
            spelt = tokenizer.decode(list(run))
            parts.append(_ANY_MARKER.sub(lambda marker: "_" if marker[0] in tokenizer.added_ids else marker[0], spelt))
    return _after_finished_messages("".join(parts), conversation, text.chat_template(bool(conversation.tools)))


def _after_finished_messages(turn: str, conversation: Conversation, template: str) -> str:
    """A template that divides turns by ordinary text leaves earlier messages behind the last control token."""
    finished = conversation.messages[:-1] if conversation.continue_final_message else conversation.messages
    for message in reversed(finished):
        content = message["content"].strip()
        if len(content) <= len(turn) and _ANY_MARKER.search(content) and content not in template:
            return turn.rpartition(content)[2]
    return turn

"""Turns the inputs of a classifier or an embedding adapter into tokens, as its trainer did, and says what to pool."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from gpu_executor.front.service.prompts import PromptReader, TokenizedPrompt
from gpu_executor.front.service.requests import check_may_be_cut, check_prompt_ids
from gpu_executor.front.service.scorings import ScoredSequence
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.protocol import Pooling
from loradock.errors import InvalidArgument
from loradock.formats.task_head import TaskHead
from loradock.ignoring import listing
from loradock.names import quote
from loradock.v1 import executor_pb2 as pb

MAX_INPUTS = 2048  # as in OpenAI's embeddings
MAX_CALL_TOKENS = 1 << 20


def count_inputs(inputs: Sequence[object]) -> int:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise InvalidArgument(f"A call takes from 1 to {MAX_INPUTS:,} inputs, not {len(inputs):,}.", "OUT_OF_RANGE")
    return len(inputs)


@dataclass
class HeadInputReader:
    """Reads the inputs of one call."""

    prompts: PromptReader
    tenant: str
    handling: TextHandling
    head: TaskHead
    options: pb.InputOptions
    _num_tokens: int = 0

    def chosen_prompt(self, *preferred_names: str) -> str:
        """Returns the request's prompt. Without one, it is the first of these that the adapter has, or its default."""
        if self.options.HasField("instruction"):
            return self.options.instruction
        if not self.options.HasField("prompt_name"):
            return self.own_prompt(*preferred_names)
        if self.options.prompt_name not in self.head.prompts:
            known = f"Its prompts are {listing(self.head.prompts)}." if self.head.prompts else "It has none."
            raise InvalidArgument(f"The adapter has no prompt {quote(self.options.prompt_name)}. {known}", "BAD_PROMPT")
        return self.head.prompts[self.options.prompt_name]

    def own_prompt(self, *preferred_names: str) -> str:
        prompts = self.head.prompts
        return next((prompts[name] for name in (*preferred_names, self.head.default_prompt) if name in prompts), "")

    async def read(self, inputs: Sequence[pb.Input], prompt: str, noun: str = "Input") -> list[ScoredSequence]:
        """Returns all inputs as sequences, so that none runs unless all can. `noun` names one in a refusal."""
        longest = self._longest()
        skipped = await self._num_unpooled_tokens(prompt)
        sequences = []
        for index, one in enumerate(inputs):
            try:
                tokenized = await self._tokenized(one, prompt)
                ids = await self._fitted(tokenized, one, prompt, longest)
                sequence = self._sequence(ids, skipped if one.WhichOneof("kind") == "text" else 0)
                sequences.append(replace(sequence, images=tokenized.images))
            except InvalidArgument as error:
                raise InvalidArgument(f"{noun} {index}: {error.message}", error.reason) from None
            self._num_tokens += len(ids)
            if self._num_tokens > MAX_CALL_TOKENS:
                message = f"The inputs have over {MAX_CALL_TOKENS:,} tokens together. Send them in several calls."
                raise InvalidArgument(message, "TOO_LONG")
            await asyncio.sleep(0)  # streams go first
        return sequences

    def _longest(self) -> int:
        limit = min(self.head.max_tokens or self.prompts.max_model_len, self.prompts.max_model_len)
        asked = self.options.truncate_prompt_tokens
        if not -1 <= asked <= limit:
            raise InvalidArgument(f"truncate_prompt_tokens must be from -1 to {limit}, not {asked}.", "OUT_OF_RANGE")
        return asked if asked > 0 else limit

    async def _fitted(self, tokenized: TokenizedPrompt, one: pb.Input, prompt: str, longest: int) -> list[int]:
        ids = tokenized.token_ids
        if not ids:
            raise InvalidArgument("It is empty. Send text, token ids or chat messages.", "EMPTY_PROMPT")
        check_prompt_ids(ids, self.handling)
        if len(ids) <= longest:
            return ids
        check_may_be_cut(tokenized, longest)
        if not self.options.truncate_prompt_tokens:
            owner = "the adapter was trained for" if longest == self.head.max_tokens else "the context holds"
            raise InvalidArgument(
                f"It has {len(ids)} tokens, and {owner} {longest}. Shorten it, or set truncate_prompt_tokens to -1.",
                "TOO_LONG",
            )
        opening, closing = await self._around_last_text(one, prompt)
        if one.HasField("pair") and not self.head.as_chat:
            return await self._cut_pair(one.pair, prompt, ids, closing, longest)
        if opening + closing >= longest:
            raise InvalidArgument(
                f"{opening + closing} tokens come before and after its last text, so nothing would be left of that in "
                f"{longest}. Shorten what comes before it.",
                "TOO_LONG",
            )
        return ids[: longest - closing] + ids[len(ids) - closing :]

    async def _cut_pair(self, pair: pb.TextPair, prompt: str, ids: list[int], closing: int, longest: int) -> list[int]:
        """Cuts the longer text first, as the tokenizers library does."""
        query, document = [
            await self.prompts.read_text(text, self.tenant, self.handling, False, False)
            for text in (prompt + pair.query, pair.document)
        ]
        special = len(ids) - len(query) - len(document)
        room = longest - special
        if room < 2:
            raise InvalidArgument(
                f"Its {special} special tokens leave no room for both texts in {longest}.", "TOO_LONG"
            )
        shorter = min(len(query), len(document), room // 2)
        of_query = shorter if len(query) <= len(document) else room - shorter
        first = next(start for start in range(special + 1) if ids[start : start + len(query)] == query)
        end = len(ids) - closing
        return ids[: first + of_query] + ids[first + len(query) : end - len(document) + room - of_query] + ids[end:]

    async def _tokens(self, one: pb.Input, prompt: str) -> list[int]:
        return (await self._tokenized(one, prompt)).token_ids

    async def _tokenized(self, one: pb.Input, prompt: str) -> TokenizedPrompt:
        kind = one.WhichOneof("kind")
        if kind is None or (kind == "text" and not one.text) or (kind == "chat" and not one.chat.messages):
            return TokenizedPrompt()
        if kind == "ids":
            if self.options.instruction or self.options.prompt_name:
                raise InvalidArgument("A prompt cannot go before token ids. Send text.", "BAD_PROMPT")
            return TokenizedPrompt(list(one.ids.ids))
        special = self.options.add_special_tokens if self.options.HasField("add_special_tokens") else None
        must_fit = not self.options.truncate_prompt_tokens
        if kind == "chat" or self.head.as_chat:
            chat = self._as_chat(one, prompt)
            salt = self.options.cache_salt
            return await self.prompts.read_chat(chat, self.tenant, self.handling, bool(special), must_fit, salt)
        text, second = (one.text, None) if kind == "text" else (one.pair.query, one.pair.document)
        ids = await self.prompts.read_text(prompt + text, self.tenant, self.handling, special, must_fit, second)
        return TokenizedPrompt(ids)

    def _as_chat(self, one: pb.Input, prompt: str) -> pb.Chat:
        """Returns the messages that sentence-transformers makes of an input."""
        chat = pb.Chat(messages=[pb.ChatMessage(role="system", content=prompt)] if prompt else [])
        if one.HasField("chat"):
            chat.MergeFrom(one.chat)
        elif one.HasField("pair"):
            chat.messages.add(role="query", content=one.pair.query)
            chat.messages.add(role="document", content=one.pair.document)
        else:
            chat.messages.add(role="user", content=one.text)
        if not (chat.HasField("add_generation_prompt") or chat.continue_final_message):
            chat.add_generation_prompt = self.head.add_generation_prompt
        return chat

    async def _around_last_text(self, one: pb.Input, prompt: str) -> tuple[int, int]:
        """Counts the tokens before an input's last text, and those after it, which a head often reads."""
        if one.HasField("ids"):
            return 0, 0
        probed = []
        for text in ("a", "0"):
            probe = pb.Input()
            probe.CopyFrom(one)
            if probe.HasField("chat"):
                probe.chat.messages[-1].ClearField("parts")
                probe.chat.messages[-1].content = text
            elif probe.HasField("pair"):
                probe.pair.document = text
            else:
                probe.text = text
            probed.append(await self._tokens(probe, prompt))
        return num_common(*probed), num_common(*map(reversed, probed))

    async def _num_unpooled_tokens(self, prompt: str) -> int:
        """Counts the prompt's tokens as sentence-transformers does: alone, less a special token at their end."""
        if self.head.pools_prompt or self.head.as_chat or not prompt:
            return 0
        ids = await self._tokens(pb.Input(text=prompt), "")
        return len(ids) - (bool(ids) and ids[-1] in self.handling.need_tokenizer("text").special_ids)

    def _sequence(self, ids: list[int], skipped: int) -> ScoredSequence:
        head = self.head
        while len(ids) > 1 and ids[-1] == head.pad_token_id:  # attention is causal, so they change nothing before them
            ids.pop()
        if skipped >= len(ids):
            raise InvalidArgument("It has no tokens beyond the prompt's, which are not pooled.", "EMPTY_PROMPT")
        first = len(ids) - 1 if head.pooling == "last" else skipped
        return ScoredSequence(ids, Pooling(head.pooling, head.layers, range(first, len(ids))))


def num_common(first: Iterable[int], second: Iterable[int]) -> int:
    """Returns how many of their first tokens are the same."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))

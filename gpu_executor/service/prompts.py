"""Turns a request's input into token ids, with its adapter's template and tokenizer."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gpu_executor.service.conversations import read_conversation
from gpu_executor.text.chat import Conversation
from gpu_executor.text.control_tokens import unmarked
from gpu_executor.text.counting import has_more_tokens
from gpu_executor.text.handling import TextHandling
from gpu_executor.text.rehearsal import Rehearse, no_rehearsal, rehearse_in
from gpu_executor.text.sandboxes import Sandboxes
from gpu_executor.text.tokenizer import Tokenizer
from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.sandbox import LimitReached
from loradock.serving.lanes import Lane
from loradock.serving.shares import UNSHARED, FairShares
from loradock.text import templates
from loradock.v1 import executor_pb2 as pb

Result = TypeVar("Result")
_Encode = Callable[[Rehearse], list[int]]
_Overflows = Callable[[int, Rehearse], bool]  # whether the text is sure to have more than so many tokens

PROMPT_BYTES_PER_TOKEN = 32  # ordinary text has about four
_INLINE_BYTES = 1024  # tokenising more would hold up the streams for longer than a hop to a thread takes
_LONG_BYTES = 256 << 10  # tokenising takes some 230 times a text's size, so longer ones go one at a time
_TEMPLATE_ROOM = 64 << 10  # for what a template adds to a chat that is as large as allowed


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int] = field(default_factory=list)
    text: str | None = None  # None if it came as token ids
    conversation: Conversation | None = None


class PromptReader:
    def __init__(
        self, max_model_len: int, max_prompt_size: int | None, sandboxes: Sandboxes, shares: FairShares = UNSHARED
    ) -> None:
        self.max_model_len = max_model_len
        self._max_size = max_prompt_size or PROMPT_BYTES_PER_TOKEN * max_model_len
        self._sandboxes = sandboxes
        # Threads of its own, so that prompts never delay a pull, and long ones no short ones.
        self._short = Lane("tokenise", 2, shares)
        self._long = Lane("tokenise-long", 1)
        self._tokenizing_long = threading.Lock()  # the sandboxes' threads take it too

    async def read(
        self, request: pb.GenerateRequest | pb.TokenizeRequest, tenant: str, text: TextHandling, must_fit: bool = True
    ) -> Prompt:
        """The prompt may be empty, or longer than the context: `must_fit` only refuses a long text early."""
        add_special_tokens = request.add_special_tokens if request.HasField("add_special_tokens") else None
        if isinstance(request, pb.GenerateRequest) and request.prompt_ids.ids:
            self.check_length(len(request.prompt_ids.ids))
            return Prompt(list(request.prompt_ids.ids))
        if prompt := request.prompt:
            tokenizer = text.need_tokenizer("text")
            size = self._checked_size(len(prompt.encode()))
            encode = partial(_encode_raw, tokenizer, prompt, add_special_tokens is not False)
            overflows = partial(has_more_tokens, tokenizer.backend, prompt) if must_fit else None
            return Prompt(await self._tokenize(tenant, text, size, encode, overflows), prompt)
        if request.chat.messages:
            return await self._read_chat(request.chat, tenant, text, bool(add_special_tokens), must_fit)
        return Prompt()

    def check_length(self, length: int) -> None:
        if length >= self.max_model_len:
            raise InvalidArgument(
                f"The prompt has {length} tokens, and the context of {self.max_model_len} tokens must hold the "
                "answer too. Shorten it.",
                "TOO_LONG",
            )

    async def run(self, size: int, work: Callable[..., Result], *arguments: object) -> Result:
        """On the event loop if it concerns few bytes, and otherwise beside it."""
        if size <= _INLINE_BYTES:
            return work(*arguments)
        lane = self._long if size > _LONG_BYTES else self._short
        return await lane.start(work, *arguments)

    async def _read_chat(
        self, chat: pb.Chat, tenant: str, text: TextHandling, add_special_tokens: bool, must_fit: bool
    ) -> Prompt:
        text.need_tokenizer("chat")
        conversation = await self.run(chat.ByteSize(), read_conversation, chat)
        size = self._checked_size(_size_of(chat))
        template = text.chat_template(has_tools=bool(conversation.tools))
        variables = await self.run(size, conversation.variables, text, self._max_size)
        arguments = (template, variables, self._max_size + _TEMPLATE_ROOM)
        try:
            if text.profile.chat_templates:
                rendered = await self._sandboxes.call(tenant, templates.render, *arguments)
            else:
                rendered = await self.run(size, templates.render, *arguments)
        except LimitReached as error:
            raise InvalidArgument(f"On these messages, the adapter's chat template {error}.", "BAD_TEMPLATE") from error
        except Exception as error:  # a template is a program, and may raise anything
            cause = quote(unmarked(str(error)), 300)
            raise InvalidArgument(f"The model's chat template refuses these messages: {cause}.", "BAD_CHAT") from error
        if rendered is None:
            raise self._too_long(f"over {self._max_size} bytes once the chat template has run")
        marked = conversation.prompt(rendered)
        try:
            size = len(marked.encode())
        except UnicodeError as error:
            raise InvalidArgument("The chat holds half of a surrogate pair, which is no text.", "BAD_CHAT") from error
        encode = partial(text.control_tokens.encode, marked, add_special_tokens)
        overflows = partial(text.control_tokens.has_more_tokens, marked) if must_fit else None
        return Prompt(await self._tokenize(tenant, text, size, encode, overflows), unmarked(marked), conversation)

    async def _tokenize(
        self, tenant: str, text: TextHandling, size: int, encode: _Encode, overflows: _Overflows | None
    ) -> list[int]:
        if size > _LONG_BYTES:
            encode = partial(self._encode_long, encode, overflows if text.can_count_in_pieces else None)
        rules = text.unbounded_rules
        if rules is None:
            return await self.run(size, encode, no_rehearsal)
        # Rules that pass may still take seconds, so they use the tenant's turn and not the loop or a shared thread.
        return await self._sandboxes.run(tenant, lambda sandbox: encode(partial(rehearse_in, sandbox, rules)))

    def _encode_long(self, encode: _Encode, overflows: _Overflows | None, rehearse: Rehearse) -> list[int]:
        if overflows and overflows(self.max_model_len, rehearse):
            raise InvalidArgument(
                f"The prompt has more tokens than the context of {self.max_model_len} tokens, which must hold the "
                "answer too. Shorten it.",
                "TOO_LONG",
            )
        with self._tokenizing_long:
            return encode(rehearse)

    def _checked_size(self, size: int) -> int:
        if size > self._max_size:
            raise self._too_long(f"{size} bytes")
        return size

    def _too_long(self, amount: str) -> InvalidArgument:
        return InvalidArgument(
            f"The prompt has {amount}, and the limit is {self._max_size} (--max-prompt-size) for a context of "
            f"{self.max_model_len} tokens. Shorten it.",
            "TOO_LONG",
        )


def _encode_raw(tokenizer: Tokenizer, prompt: str, add_special_tokens: bool, rehearse: Rehearse) -> list[int]:
    rehearse(tokenizer.backend, prompt)
    return tokenizer.encode(prompt, add_special_tokens)


def _size_of(chat: pb.Chat) -> int:
    """Of its texts, without what the wire adds to each message."""
    texts = [*chat.tools, chat.template_kwargs]
    for message in chat.messages:
        texts += (message.role, message.content, message.name, message.reasoning, message.tool_call_id)
    calls = sum(call.ByteSize() for message in chat.messages for call in message.tool_calls)
    return calls + sum(len(text.encode()) for text in texts)

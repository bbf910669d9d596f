"""Turns a request's input into token ids, with its adapter's template and tokenizer."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import tokenizers

from gpu_executor.front.images.prepared import PreparedImage
from gpu_executor.front.images.reader import ImageReader
from gpu_executor.front.service.conversations import read_conversation
from gpu_executor.front.text.chat import Conversation, image_mark, image_marks, last_turn
from gpu_executor.front.text.control_tokens import ControlTokens, MarkBudget, unmarked
from gpu_executor.front.text.efforts import LEVELS
from gpu_executor.front.text.encoding import PromptText, encode_prompt
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.rehearsal import Rehearse, no_rehearsal, rehearse_in
from gpu_executor.front.text.remote_tokenizers import RemoteTokenizer
from gpu_executor.front.text.rendering import render_chat
from gpu_executor.front.text.sandboxes import Sandboxes
from gpu_executor.protocol import Image
from loradock.errors import Cancelled, InvalidArgument
from loradock.names import quote
from loradock.sandbox import MAX_SECONDS, LimitReached, Sandbox
from loradock.serving.fairness import NO_TENANTS, Tenants
from loradock.serving.lanes import Lane
from loradock.v1 import executor_pb2 as pb

Result = TypeVar("Result")

PROMPT_BYTES_PER_TOKEN = 32  # ordinary text has about four
_INLINE_BYTES = 1024  # tokenising more would hold up the streams for longer than a hop to a thread takes
_LONG_BYTES = 256 << 10  # tokenising takes some 230 times a text's size, so only a few longer ones go at once
_TEMPLATE_ROOM = 64 << 10  # for what a template adds to a chat that is as large as allowed
_BYTES_PER_MESSAGE = 32  # reading a message takes as long as tokenising so many
_SIMPLE_MESSAGES = 16
_SIMPLE_BYTES = 16 << 10
_SECONDS_PER_MESSAGE = 0.01  # four times what gpt-oss's template, which is quadratic, takes with 4,096 messages


@dataclass(frozen=True)
class TokenizedPrompt:
    token_ids: list[int] = field(default_factory=list)
    text: str | None = None  # None if it came as token ids
    conversation: Conversation | None = None
    last_turn: str = ""  # of a chat: where the parser and the grammar start from
    images: tuple[Image, ...] = ()


class PromptReader:
    def __init__(
        self,
        max_model_len: int,
        max_prompt_size: int | None,
        sandboxes: Sandboxes,
        tenants: Tenants = NO_TENANTS,
        images: ImageReader | str = "This model reads no images.",
    ) -> None:
        """Takes as `images` their reader, or else why they are refused."""
        self._images = images
        self.max_model_len = max_model_len
        self._max_size = max_prompt_size or PROMPT_BYTES_PER_TOKEN * max_model_len
        self._sandboxes = sandboxes
        # Threads of its own, so that prompts never delay a pull, and long ones no short ones.
        self._short = Lane("tokenise", 8, tenants, max_per_tenant=2)
        self._long = Lane("tokenise-long", 3, max_per_tenant=1)

    async def read(
        self,
        request: pb.GenerateRequest | pb.TokenizeRequest,
        tenant: str,
        handling: TextHandling,
        must_fit: bool = True,
    ) -> TokenizedPrompt:
        """Returns the input as tokens. It may be empty or too long: `must_fit` only refuses a long text early."""
        add_special_tokens = request.add_special_tokens if request.HasField("add_special_tokens") else None
        if isinstance(request, pb.GenerateRequest) and request.prompt_ids.ids:
            if must_fit:
                self.check_length(len(request.prompt_ids.ids))
            elif len(request.prompt_ids.ids) > self._max_size:
                raise self._too_long(f"{len(request.prompt_ids.ids)} token ids")
            return TokenizedPrompt(list(request.prompt_ids.ids))
        if prompt := request.prompt:
            return TokenizedPrompt(await self.read_text(prompt, tenant, handling, add_special_tokens, must_fit), prompt)
        if request.chat.messages:
            salt = request.cache_salt if isinstance(request, pb.GenerateRequest) else ""
            return await self.read_chat(request.chat, tenant, handling, bool(add_special_tokens), must_fit, salt)
        return TokenizedPrompt()

    async def read_text(
        self,
        text: str,
        tenant: str,
        handling: TextHandling,
        add_special_tokens: bool | None,
        must_fit: bool,
        second: str | None = None,
    ) -> list[int]:
        """Returns the tokens of a text as it is, or of a pair of texts. By default it adds special tokens."""
        handling.need_tokenizer("text")
        size = self._checked_size(len(text.encode()) + len((second or "").encode()))
        raw = PromptText(text, add_special_tokens is not False, self._count_up_to(size, handling, must_fit), second)
        return await self._tokenize(tenant, handling, size, raw, None)

    async def encode_answer(self, text: str, tenant: str, handling: TextHandling) -> list[int]:
        """Returns the tokens with which a chat's answer would spell a short text. None of them is a control token."""
        await asyncio.sleep(0)
        control = handling.control_tokens
        # SentencePiece puts a space before a text, so this one is encoded as a second line.
        line_feed, both = [
            await self._tokenize(tenant, handling, len(marked.encode()), PromptText(marked, False), control)
            for marked in ("\n", "\n" + control.mark(text, MarkBudget()))
        ]
        if both[: len(line_feed)] == line_feed:
            return both[len(line_feed) :]
        alone = control.mark(text, MarkBudget())  # the line feed has merged with the text's start
        return await self._tokenize(tenant, handling, len(alone.encode()), PromptText(alone, False), control)

    async def encode_word(self, word: str, tenant: str, handling: TextHandling) -> list[int]:
        """Returns a short text's tokens, with none added. Streams go first, since such texts come in lists."""
        await asyncio.sleep(0)
        return await self._tokenize(tenant, handling, len(word.encode()), PromptText(word, False), None)

    def check_length(self, length: int) -> None:
        if length >= self.max_model_len:
            raise InvalidArgument(
                f"The prompt has {length} tokens, and the context of {self.max_model_len} tokens must hold the "
                "answer too. Shorten it.",
                "TOO_LONG",
            )

    async def run_by_size(self, size: int, work: Callable[..., Result], *arguments: object) -> Result:
        """Runs the work on the event loop if it concerns few bytes, and otherwise in a thread."""
        if size <= _INLINE_BYTES:
            return work(*arguments)
        lane = self._long if size > _LONG_BYTES else self._short
        return await lane.start(work, *arguments)

    async def run_in_thread(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Runs work of unknown length in a thread, in the tenant's turn."""
        return await self._short.start(work, *arguments)

    async def read_chat(
        self,
        chat: pb.Chat,
        tenant: str,
        handling: TextHandling,
        add_special_tokens: bool,
        must_fit: bool,
        cache_salt: str = "",
    ) -> TokenizedPrompt:
        handling.need_tokenizer("chat")
        # Reading a chat takes little memory, so even a long one need not wait for other long texts.
        effort = chat.ByteSize() + _BYTES_PER_MESSAGE * len(chat.messages) + len(handling.profile.system_prompt or "")
        conversation, marked_chat = await self.run_by_size(min(effort, _LONG_BYTES), self._prepare_chat, chat, handling)
        if conversation.images:
            marked_chat["images"] = image_marks(self._image_reader.check(conversation.images, handling))
        marked, effort_level = await self._render(marked_chat, chat, tenant, handling)
        if effort_level in LEVELS:
            mapped = conversation.template_kwargs | {"reasoning_effort": effort_level}
            conversation = replace(conversation, template_kwargs=mapped)
        in_order: list[PreparedImage] = []
        if contents := conversation.images:
            prepared = await self._image_reader.prepare(contents, tenant, cache_salt, handling, self.max_model_len)
            marked, in_order = _with_images(marked, prepared)
        try:
            size = len(marked.encode())
        except UnicodeError as error:
            raise InvalidArgument("The chat holds half of a surrogate pair, which is no text.", "BAD_CHAT") from error
        prompt = PromptText(marked, add_special_tokens, self._count_up_to(size, handling, must_fit))
        ids = await self._tokenize(tenant, handling, size, prompt, handling.control_tokens)
        turn = await self.run_by_size(min(size, _LONG_BYTES), last_turn, ids, conversation, handling)
        images = self._image_reader.placed(in_order, ids, handling) if in_order else ()
        return TokenizedPrompt(ids, unmarked(marked), conversation, turn, images)

    @property
    def _image_reader(self) -> ImageReader:
        if isinstance(self._images, str):
            raise InvalidArgument(f"The chat has an image. {self._images}", "NO_IMAGES")
        return self._images

    async def _render(
        self, marked_chat: dict[str, Any], chat: pb.Chat, tenant: str, handling: TextHandling
    ) -> tuple[str, Any]:
        """Returns the marked prompt, and the reasoning effort that the template was given."""
        arguments = (marked_chat, self._max_size + _TEMPLATE_ROOM)
        try:
            if handling.profile.chat_templates or not _is_simple(chat):
                seconds = MAX_SECONDS + _SECONDS_PER_MESSAGE * (len(chat.messages) - 1)
                rendered = await self._sandboxes.run(
                    tenant, lambda sandbox: sandbox.call(render_chat, *arguments, seconds=seconds)
                )
            else:
                rendered = await self.run_by_size(chat.ByteSize(), render_chat, *arguments)
        except LimitReached as error:
            owner = "adapter" if handling.profile.chat_templates else "model"
            raise InvalidArgument(f"On these messages, the {owner}'s chat template {error}.", "BAD_TEMPLATE") from error
        except Exception as error:  # a template is a program, and may raise anything
            cause = quote(unmarked(str(error)), 300)
            raise InvalidArgument(f"The model's chat template refuses these messages: {cause}.", "BAD_CHAT") from error
        if rendered is None:
            raise self._too_long(f"over {self._max_size} bytes once the chat template has run")
        if "unshown" in rendered:
            raise InvalidArgument(
                f"The model's chat template leaves out all or part of {quote(unmarked(rendered['unshown']), 200)}, "
                "however the chat is recast. Leave that out, or use a model or an adapter whose template shows it.",
                "BAD_CHAT",
            )
        return rendered["prompt"], rendered["effort"]

    def _prepare_chat(self, chat: pb.Chat, handling: TextHandling) -> tuple[Conversation, dict[str, Any]]:
        conversation = read_conversation(chat)
        self._checked_size(_size_of(chat))
        return conversation, conversation.marked(handling, self._max_size)

    def _count_up_to(self, size: int, handling: TextHandling, must_fit: bool) -> int | None:
        return self.max_model_len if must_fit and size > _LONG_BYTES and handling.can_count_in_pieces else None

    async def _tokenize(
        self, tenant: str, handling: TextHandling, size: int, prompt: PromptText, chat: ControlTokens | None
    ) -> list[int]:
        tokenizer = handling.need_tokenizer("text")
        rules = handling.unbounded_rules
        if isinstance(tokenizer, RemoteTokenizer):
            return await tokenizer.workers.encode(tokenizer, prompt, chat, rehearses=rules is not None)
        encode = partial(encode_prompt, prompt, tokenizer, chat)
        if size > _LONG_BYTES:
            return await self._tokenize_long(encode, rules)
        if rules is None:
            return await self.run_by_size(size, encode, no_rehearsal)
        # Rules that pass may still take seconds, so they use the tenant's turn and not the loop or a shared thread.
        return await self._sandboxes.run(tenant, lambda sandbox: encode(partial(rehearse_in, sandbox, rules)))

    async def _tokenize_long(self, encode: Callable[[Rehearse], list[int]], rules: dict[str, Any] | None) -> list[int]:
        """Tokenises a long text in the lane for those. If the caller leaves, the work stops before its next piece."""
        has_left = threading.Event()

        def rehearse(sandbox: Sandbox, tokenizer: tokenizers.Tokenizer, piece: str) -> None:
            if has_left.is_set():
                raise Cancelled("The caller has left.")
            if rules is not None:
                rehearse_in(sandbox, rules, tokenizer, piece)

        def work() -> list[int]:
            with Sandbox() as sandbox:
                return encode(partial(rehearse, sandbox))

        try:
            return await self._long.start(work)
        finally:
            has_left.set()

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


def _with_images(prompt: str, images: list[PreparedImage]) -> tuple[str, list[PreparedImage]]:
    """Returns the prompt with each image's tokens in place of its mark, and the images in that order."""
    places = []
    for index, image in enumerate(images):
        before, *after = prompt.split(image_mark(index))
        if len(after) != 1:
            raise InvalidArgument(f"The model's chat template does not show image {index + 1} once.", "BAD_CHAT")
        places.append((len(before), image))
    for index, image in enumerate(images):
        prompt = prompt.replace(image_mark(index), image.text)
    return prompt, [image for _, image in sorted(places, key=itemgetter(0))]


def _is_simple(chat: pb.Chat) -> bool:
    """Returns whether any published template renders the chat in about a millisecond. Some are quadratic."""
    if len(chat.messages) > _SIMPLE_MESSAGES or chat.ByteSize() > _SIMPLE_BYTES:
        return False
    return not chat.tools and not any(message.tool_calls for message in chat.messages)


def _size_of(chat: pb.Chat) -> int:
    """Returns the bytes of the chat's texts, without what the wire adds to each message."""
    texts = [*chat.tools, chat.template_kwargs]
    for message in chat.messages:
        texts += (message.role, message.content, message.name, message.reasoning, message.tool_call_id)
        texts += (part.text for part in message.parts)
    calls = sum(call.ByteSize() for message in chat.messages for call in message.tool_calls)
    return calls + sum(len(text.encode()) for text in texts)

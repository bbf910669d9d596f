"""Works out what structure a request's answers must have, and how they are taken apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpu_executor.engine.messages import Constraint
from gpu_executor.service.prompts import Prompt, PromptReader
from gpu_executor.structure import formats, grammar
from gpu_executor.structure.formats import ResponseFormat
from gpu_executor.structure.parsers import Parser, new_parser
from gpu_executor.text.handling import TextHandling
from gpu_executor.text.sandboxes import Sandboxes
from loradock.errors import FailedPrecondition
from loradock.v1 import executor_pb2 as pb

MAX_OWN_TOKENS = 1024  # each is tried against the grammar in every step


@dataclass(frozen=True)
class Structure:
    constraint: Constraint | None = None
    new_parser: Callable[[], Parser] | None = None
    markers: frozenset[str] = frozenset()  # the tokens that the parser must see


class StructureReader:
    def __init__(self, prompts: PromptReader, sandboxes: Sandboxes) -> None:
        self._prompts = prompts
        self._sandboxes = sandboxes

    async def read(self, request: pb.GenerateRequest, prompt: Prompt, tenant: str, text: TextHandling) -> Structure:
        chat = request.chat
        tools = prompt.conversation.tools if prompt.conversation else []
        needs_grammar = _requires_call(chat) or _constraint_kind(request) is not None
        has_channels = prompt.conversation is not None and text.has_channels(bool(tools))
        parses = bool(tools) or chat.separate_reasoning or has_channels
        effort = prompt.conversation.template_kwargs.get("reasoning_effort") if prompt.conversation else None
        if not (needs_grammar or parses or effort):
            return Structure()
        format = await self._response_format(text, bool(tools)) if prompt.conversation else None
        if format and tools:
            formats.check_tools(format)
        if format and effort:
            formats.check_effort(format, effort, prompt.last_turn)

        constraint = None
        if needs_grammar:
            plan = await self._prompts.run(request.ByteSize(), _grammar, request, prompt, format, text)
            checked = await self._sandboxes.run(tenant, partial(grammar.check, plan))
            constraint = Constraint(checked, text.own_tokens)
        if format is None or not (tools or format.has_reasoning):
            return Structure(constraint)
        # A grammar closes the thinking that the prompt has opened, and that marker is no part of the answer.
        closes_thinking = needs_grammar and format.is_thinking(prompt.last_turn)
        if not (parses or closes_thinking):
            return Structure(constraint)
        parser = partial(
            new_parser,
            format,
            prompt.last_turn,
            tools,
            parallel=_allows_parallel(chat),
            requires_call=_requires_call(chat),
            is_constrained=needs_grammar,
        )
        return Structure(constraint, parser, format.markers)

    async def _response_format(self, text: TextHandling, has_tools: bool) -> ResponseFormat:
        if text.profile.chat_templates or text.profile.response_template:  # a tenant's may take long to read
            return await self._prompts.run_beside(text.response_format, has_tools)
        return text.response_format(has_tools)


def _grammar(request: pb.GenerateRequest, prompt: Prompt, format: ResponseFormat | None, text: TextHandling) -> str:
    tokenizer = text.need_tokenizer("constraints")
    if len(tokenizer.own_ids) > MAX_OWN_TOKENS:
        raise FailedPrecondition(
            f"The adapter adds or changes {len(tokenizer.own_ids)} tokens, and answers can be constrained with up "
            f"to {MAX_OWN_TOKENS}. Serve its merged model as a base.",
            "VOCABULARY_LIMIT",
        )
    chat = request.chat
    tools = prompt.conversation.tools if prompt.conversation else []
    token_id = tokenizer.added_ids.get
    parallel = _allows_parallel(chat)
    if _requires_call(chat):  # then no answer is left for a constraint to hold
        assert format
        return grammar.for_calls(tools, chat.required_tool, parallel, format, prompt.last_turn, token_id)
    kind = _constraint_kind(request)
    assert kind
    value: Any = list(request.constraint.choices.texts) if kind == "choices" else getattr(request.constraint, kind)
    return grammar.for_constraint(
        kind,
        value,
        format,
        prompt.last_turn,
        token_id,
        separate_reasoning=chat.separate_reasoning,
        tools=tools,
        parallel=parallel,
    )


def ends_by_itself(request: pb.GenerateRequest) -> bool:
    """Whether the answer is over as soon as it is valid, so that a stop string could only break it."""
    return _requires_call(request.chat) or _constraint_kind(request) in ("json_schema", "json_object", "choices")


def _constraint_kind(request: pb.GenerateRequest) -> str | None:
    kind = request.constraint.WhichOneof("kind")
    return None if kind == "json_object" and not request.constraint.json_object else kind


def _requires_call(chat: pb.Chat) -> bool:
    return bool(chat.required_tool) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED


def _allows_parallel(chat: pb.Chat) -> bool:
    return chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")

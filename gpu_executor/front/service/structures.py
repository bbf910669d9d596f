"""Works out what structure a request's answers must have, and how they are taken apart."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpu_executor.front.service.prompts import PromptReader, TokenizedPrompt
from gpu_executor.front.structure import formats, grammar
from gpu_executor.front.structure.call_formats import arguments_region
from gpu_executor.front.structure.formats import ResponseFormat
from gpu_executor.front.structure.locations import SchemaLocation, root_location
from gpu_executor.front.structure.parsers import Parser, new_parser
from gpu_executor.front.structure.regions import RegionKind
from gpu_executor.front.structure.sets import has_sets
from gpu_executor.front.structure.tools import Tool, read_tools, strict_names
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.sandboxes import Sandboxes
from gpu_executor.protocol import Constraint
from loradock.errors import FailedPrecondition
from loradock.v1 import executor_pb2 as pb

MAX_OWN_TOKENS = 1024  # each is tried against the grammar in every step


@dataclass(frozen=True)
class Structure:
    constraint: Constraint | None = None
    new_parser: Callable[[], Parser] | None = None
    markers: frozenset[str] = frozenset()  # the tokens that the parser must see
    holds_text: bool = False  # the constraint applies to the whole answer, and not only to its calls
    sets: SchemaLocation | None = None  # the root of the answer's schema, if that has `uniqueItems`


class StructureReader:
    def __init__(self, prompts: PromptReader, sandboxes: Sandboxes) -> None:
        self._prompts = prompts
        self._sandboxes = sandboxes

    async def tool_to_describe(self, request: pb.GenerateRequest, handling: TextHandling) -> Tool | None:
        """Returns the one tool that the request forces, if the model has no way of its own to be shown or call it."""
        if not (request.chat.tools and _requires_call(request.chat)):
            return None
        handling.need_tokenizer("chat")
        format = await self._response_format(handling, has_tools=True)
        if format.is_harmony or (format.shows_tools and format.calls is not None):
            return None
        return await self._prompts.run_by_size(request.ByteSize(), _only_tool, request.chat)

    async def read_forced_tool(
        self, tool: Tool, prompt: TokenizedPrompt, tenant: str, handling: TextHandling
    ) -> Structure:
        """Returns the structure of an answer that is the arguments of `tool_to_describe`."""
        format = await self._response_format(handling, has_tools=False)
        if effort := _effort(prompt):
            formats.check_effort(format, effort, prompt.last_turn)
        plan = await self._prompts.run_in_thread(
            grammar.for_arguments, tool, format, prompt.last_turn, _token_id(handling)
        )
        checked = await self._sandboxes.run(tenant, partial(grammar.check, plan))
        others = (region for region in format.regions if region.kind is not RegionKind.CALLS)
        format = replace(format, regions=(arguments_region(tool["function"]["name"]), *others))
        parser = partial(new_parser, format, prompt.last_turn, [tool], requires_call=True, is_constrained=True)
        return Structure(Constraint(checked, handling.own_tokens), parser, format.markers, holds_text=True)

    async def read(
        self, request: pb.GenerateRequest, prompt: TokenizedPrompt, tenant: str, handling: TextHandling
    ) -> Structure:
        chat = request.chat
        tools = prompt.conversation.tools if prompt.conversation else []
        needs_grammar = _requires_call(chat) or _constraint_kind(request) is not None
        has_channels = prompt.conversation is not None and handling.has_channels(bool(tools))
        parses = bool(tools) or chat.separate_reasoning or has_channels
        effort = _effort(prompt)
        if not (needs_grammar or parses or effort):
            return Structure()
        format = await self._response_format(handling, bool(tools)) if prompt.conversation else None
        if format and tools:
            formats.check_tools(format)
        if format and effort:
            formats.check_effort(format, effort, prompt.last_turn)

        structure = Structure()
        if needs_grammar or strict_names(tools):
            plan = await self._prompts.run_by_size(request.ByteSize(), _grammar, request, prompt, format, handling)
            checked = await self._sandboxes.run(tenant, partial(grammar.check, plan))
            sets = await self._prompts.run_by_size(request.constraint.ByteSize(), _sets, request)
            structure = Structure(Constraint(checked, handling.own_tokens), holds_text=needs_grammar, sets=sets)
        if format is None or not (tools or format.has_reasoning):
            return structure
        # A grammar closes the thinking that the prompt has opened, and that marker is no part of the answer.
        closes_thinking = needs_grammar and format.is_thinking(prompt.last_turn)
        if not (parses or closes_thinking):
            return structure
        parser = partial(
            new_parser,
            format,
            prompt.last_turn,
            tools,
            parallel=_allows_parallel(chat),
            requires_call=_requires_call(chat),
            is_constrained=needs_grammar,
        )
        return replace(structure, new_parser=parser, markers=format.markers)

    async def _response_format(self, handling: TextHandling, has_tools: bool) -> ResponseFormat:
        if handling.profile.chat_templates or handling.profile.response_template:  # a tenant's may take long to read
            return await self._prompts.run_in_thread(handling.response_format, has_tools)
        return handling.response_format(has_tools)


def _effort(prompt: TokenizedPrompt) -> Any:
    return prompt.conversation.template_kwargs.get("reasoning_effort") if prompt.conversation else None


def _token_id(handling: TextHandling) -> grammar.TokenId:
    tokenizer = handling.need_tokenizer("constraints")
    if len(tokenizer.own_ids) > MAX_OWN_TOKENS:
        raise FailedPrecondition(
            f"The adapter adds or changes {len(tokenizer.own_ids)} tokens, and answers can be constrained with up "
            f"to {MAX_OWN_TOKENS}. Serve its merged model as a base.",
            "VOCABULARY_LIMIT",
        )
    return tokenizer.added_ids.get


def _sets(request: pb.GenerateRequest) -> SchemaLocation | None:
    if _requires_call(request.chat) or _constraint_kind(request) != "json_schema":
        return None
    schema = json.loads(request.constraint.json_schema)
    return root_location(schema) if has_sets(schema) else None


def _grammar(
    request: pb.GenerateRequest, prompt: TokenizedPrompt, format: ResponseFormat | None, handling: TextHandling
) -> str:
    chat = request.chat
    tools = prompt.conversation.tools if prompt.conversation else []
    token_id = _token_id(handling)
    parallel = _allows_parallel(chat)
    if _requires_call(chat):  # then no answer is left for a constraint to hold
        assert format
        return grammar.for_calls(tools, chat.required_tool, parallel, format, prompt.last_turn, token_id)
    kind = _constraint_kind(request)
    if kind is None:
        assert format
        return grammar.for_strict_tools(tools, parallel, format, prompt.last_turn, token_id)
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
    """Returns whether the answer is over as soon as it is valid, so that a stop string could only break it."""
    return _requires_call(request.chat) or _constraint_kind(request) in ("json_schema", "json_object", "choices")


def _constraint_kind(request: pb.GenerateRequest) -> str | None:
    kind = request.constraint.WhichOneof("kind")
    return None if kind == "json_object" and not request.constraint.json_object else kind


def _requires_call(chat: pb.Chat) -> bool:
    return bool(chat.required_tool) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED


def _allows_parallel(chat: pb.Chat) -> bool:
    return chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")


def _only_tool(chat: pb.Chat) -> Tool | None:
    """Returns the tool that the answer must call, if the request leaves the model no other."""
    if chat.tool_choice == pb.TOOL_CHOICE_NONE or chat.continue_final_message or not chat.messages:
        return None
    tools = read_tools(chat.tools)
    if chat.required_tool:
        return next((tool for tool in tools if tool["function"]["name"] == chat.required_tool), None)
    return tools[0] if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and len(tools) == 1 else None


def with_tool_as_text(request: pb.GenerateRequest, tool: Tool) -> pb.GenerateRequest:
    """Returns a copy without tools, whose last user message describes this one, for a model that knows no tools."""
    function = tool["function"]
    schema = json.dumps(function.get("parameters") or {"type": "object", "properties": {}}, ensure_ascii=False)
    lines = [
        f"Answer with the arguments of the function {function['name']}, as one JSON object.",
        *([f"What it does: {function['description']}"] if function.get("description") else []),
        f"The JSON schema of its arguments: {schema}",
    ]
    changed = pb.GenerateRequest()
    changed.CopyFrom(request)
    del changed.chat.tools[:]
    messages = changed.chat.messages
    question = next((each for each in reversed(messages) if each.role == "user"), None) or messages.add(role="user")
    if question.parts:
        question.parts.add(text="\n\n" + "\n".join(lines))
    else:
        question.content = "\n\n".join(filter(None, [question.content, "\n".join(lines)]))
    return changed

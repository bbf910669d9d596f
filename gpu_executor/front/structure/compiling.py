"""Makes a plan's grammar and compiles it. On a caller's input that may be slow or crash, so it runs in a sandbox."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from gpu_executor.front.structure import schemas
from gpu_executor.front.structure.call_formats import CALL_FORMATS, LLAMA
from gpu_executor.front.structure.call_grammar import CallRules, arguments_schema
from gpu_executor.front.structure.harmony_grammar import write_messages
from gpu_executor.front.structure.lark import Writer, literal, sequence
from gpu_executor.front.structure.plan import GrammarPlan
from gpu_executor.front.structure.regions import MARKER
from gpu_executor.front.structure.rewriting import simplified
from gpu_executor.front.structure.schemas import Schema

_JSON_KINDS = ("json_schema", "json_object", "arguments")
_LINE_BREAKS = r"/\n{1,2}/?"
_MAX_MESSAGE_LENGTH = 600
_UNCHECKED_TOKENS = "no tokenizer"  # begins llguidance's warning that the grammar names tokens
_ABOUT_PATTERN = re.compile("regex parse error|lookarounds|if regex is empty|patternProperty")
_ONE_OF_ADVICE = "Enable 'coerce_one_of' option to approximate oneOf with anyOf"


def make_grammar(plan_json: str) -> str:
    """Raises with the cause where the plan cannot be enforced."""
    plan = GrammarPlan(**json.loads(plan_json))
    writer = Writer(plan.token_ids)
    if plan.harmony_stage is not None:
        start = write_messages(writer, plan, _constrained(writer, plan))
    elif plan.strict is not None:
        start = _free_answer(writer, plan)
    else:
        start = _thinking_and_answer(writer, plan)
    grammar = writer.grammar(start, plan.spells_token)
    _compile(grammar, is_schema=plan.kind not in ("regex", "grammar"))
    return grammar


def _compile(grammar: str, is_schema: bool) -> None:
    limits = LLParserLimits(verbose_errors=False)
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    for message in messages:  # warnings too, which say that a rule would not be enforced
        if not message.startswith(_UNCHECKED_TOKENS):
            message = message.replace(_ONE_OF_ADVICE, "Use anyOf, or give each branch a required constant.")
            if is_schema and _ABOUT_PATTERN.search(message):
                message = f"a `pattern`, or one of `patternProperties`, is not supported: {message}"
            raise ValueError(message.strip()[:_MAX_MESSAGE_LENGTH])
    names_tokens = bool(messages)
    if not names_tokens:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(f"no answer can begin under it ({matcher.get_error().splitlines()[0]}).")


def _thinking_and_answer(writer: Writer, plan: GrammarPlan) -> str:
    calls = None
    if plan.call_format is not None:
        calls = CallRules(writer, CALL_FORMATS[plan.call_format], plan.parameters, plan.parallel)
    answer = _answer(writer, plan, calls)
    closing = plan.thinking_closing
    if closing is None:
        return answer
    if not plan.may_think:
        thought = sequence(writer.marked(closing), _LINE_BREAKS, answer)
    elif calls is None or plan.call_format is None:
        thought = sequence(writer.text_through(closing), _LINE_BREAKS, answer)
    else:
        # The model may also go from its reasoning straight into calls, and close the reasoning after them or never.
        without = [closing, CALL_FORMATS[plan.call_format].markers[0]]
        early = " | ".join(calls.after(writer.text_without(without)))
        closed = sequence(writer.text_through(closing, without), _LINE_BREAKS, answer)
        thought = writer.rule(f'{closed} | ({early}) ("\\n"? {writer.marked(closing)})?')
    if plan.thinking_opening is None:
        return thought
    return f"{writer.marked(plan.thinking_opening)} {thought} | {answer}"


def _answer(writer: Writer, plan: GrammarPlan, calls: CallRules | None) -> str:
    if plan.kind in _JSON_KINDS and plan.call_format == LLAMA.name:
        return writer.json(_bare_call_or(_schema(plan), plan.parameters))
    return writer.rule(" | ".join(filter(None, [_constrained(writer, plan), calls.whole if calls else None])))


def _constrained(writer: Writer, plan: GrammarPlan) -> str | None:
    """Returns the expression for an answer under the constraint, or None where only calls are allowed."""
    if plan.kind in _JSON_KINDS:
        return writer.json(_schema(plan))
    if plan.kind == "choices":
        return writer.terminal(" | ".join(literal(text) or '""' for text in plan.value))
    if plan.kind == "regex":
        return f"/{regex_to_lark(plan.value, use_ascii='d')}/"
    if plan.kind == "grammar":
        return writer.lark(_lark(plan.value))
    return None


def _schema(plan: GrammarPlan) -> Schema:
    if plan.kind == "json_object":
        return {"type": "object"}
    if plan.kind == "arguments":
        return arguments_schema(plan.value)
    return simplified(schemas.read_object(plan.value, "json_schema", "BAD_CONSTRAINT"))


def _bare_call_or(answer: Schema, parameters: dict[str, Schema]) -> Schema:
    """Returns one schema for the answer or a call. Both begin with a brace, and llguidance's lexer never goes back."""
    alternatives = [schemas.moved(answer, "#/anyOf/0")]
    for name, schema in parameters.items():
        arguments = schemas.moved(arguments_schema(schema), f"#/anyOf/{len(alternatives)}/properties/parameters")
        properties = {"name": {"const": name}, "parameters": arguments}
        alternatives.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": alternatives}


def _lark(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if is_lark_syntax(text):
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:
        raise ValueError(f"it has no Lark rule `start`, and is not valid GBNF: {error}") from error


def _free_answer(writer: Writer, plan: GrammarPlan) -> str:
    """Returns the expression for an answer that is free until the model opens a call, for `strict` tools.

    Reasoning is text like any other here, so a call is held to its schema wherever the parser would read it.
    """
    assert plan.call_format is not None
    format = CALL_FORMATS[plan.call_format]
    # Where each call has markers of its own, more text may follow it, and the next call is opened anew.
    stands_alone = not format.end and format.separator is not None
    calls = CallRules(writer, format, plan.parameters, plan.parallel and not stands_alone, plan.strict)
    closing = plan.thinking_closing
    spelled_closing = closing if closing and not writer.is_token(closing) else None
    text = calls.free_text(bare_after=spelled_closing)
    call = writer.rule(" | ".join([*calls.after(text), *calls.bare(spelled_closing)]))
    markers = MARKER.findall((plan.thinking_opening or "") + (closing or ""))
    pieces = [sequence(text, writer.marked(marker)) for marker in markers if writer.is_token(marker)]
    if stands_alone:
        return f"({' | '.join([*pieces, call])})* {text}"
    return sequence(f"({' | '.join(pieces)})*" if pieces else "", f"({text} | {call})")

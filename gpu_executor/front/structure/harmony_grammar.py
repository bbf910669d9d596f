"""Writes the grammar of an answer in the harmony format: reasoning, and then one call or the final message."""

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.call_formats import HARMONY
from gpu_executor.front.structure.call_grammar import arguments_schema
from gpu_executor.front.structure.harmony import CHANNEL, MESSAGE, NEW_MESSAGE, Stage
from gpu_executor.front.structure.lark import Writer, literal, sequence
from gpu_executor.front.structure.plan import GrammarPlan


def write_messages(writer: Writer, plan: GrammarPlan, text: str | None) -> str:
    """Returns the whole answer's expression. `text` is that of the final message, if there may be one."""
    if plan.strict is not None:
        text = writer.text_without(harmony.MARKERS)
    if plan.harmony_stage == Stage.TEXT and text is not None:
        return text
    alternatives = _calls(writer, plan)
    if text is not None:
        alternatives.append(sequence(writer.marked(f"{CHANNEL}final{MESSAGE}"), text))
    return sequence(_lead(writer, plan), writer.rule(" | ".join(alternatives)))


def _lead(writer: Writer, plan: GrammarPlan) -> str:
    """Returns the expression from the end of the prompt to the header of the last message."""
    if plan.harmony_stage == Stage.TEXT:
        return writer.marked(harmony.END + NEW_MESSAGE)
    thought = sequence(writer.text_through(harmony.END, without=harmony.MARKERS), writer.marked(NEW_MESSAGE))
    further = ""
    if plan.strict is not None:  # a free answer may have more messages before its last one
        headers = " | ".join(writer.marked(CHANNEL + channel + MESSAGE) for channel in ("analysis", "commentary"))
        further = f"(({headers}) {thought})*"
    if plan.harmony_stage == Stage.REASONING:
        return sequence(thought, further)
    opening = writer.marked(NEW_MESSAGE) if plan.harmony_stage == Stage.BETWEEN_MESSAGES else ""
    return sequence(opening, further or f"({writer.marked(f'{CHANNEL}analysis{MESSAGE}')} {thought})?")


def _calls(writer: Writer, plan: GrammarPlan) -> list[str]:
    """Returns an expression for each tool. The model puts the recipient after the channel, its template before it."""
    channel = f"{CHANNEL}commentary"
    content_type = f"({writer.marked(f' {harmony.CONSTRAIN}json')} | {literal(' json')})?"
    calls = []
    for name, schema in plan.parameters.items():
        recipient = HARMONY.before_name + name
        address = f"({writer.marked(channel + recipient)} | {writer.marked(recipient + channel)})"
        is_held = plan.strict is None or name in plan.strict
        arguments = writer.json(arguments_schema(schema) if is_held else {"type": "object"})
        calls.append(sequence(address, content_type, writer.marked(MESSAGE), arguments))
    return calls

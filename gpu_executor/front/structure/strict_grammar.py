"""The grammar of an answer that is free until the model opens a call, for tools that are `strict`."""

from gpu_executor.front.structure.call_formats import CALL_FORMATS
from gpu_executor.front.structure.call_grammar import CallRules
from gpu_executor.front.structure.lark import Writer, sequence
from gpu_executor.front.structure.plan import Plan
from gpu_executor.front.structure.regions import MARKER


def write_free_answer(writer: Writer, plan: Plan) -> str:
    """Reasoning is text like any other here, so a call is held to its schema wherever the parser would read it."""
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

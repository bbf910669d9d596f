"""Streams of reasoning, text and tool calls, as an executor may send them."""

from hypothesis import strategies as st

from loradock.client import Choice, Generation, ToolCall, ToolCallDelta, Usage

_ARGUMENTS = ('{"city": "', "Oslo", '"}')


@st.composite
def answers(draw):
    """Returns a function from whether the answer is cut off to its parts and its whole."""
    steps = []
    for number, kind in enumerate(draw(st.lists(st.sampled_from(["reasoning", "text", "call", "broken"]), max_size=4))):
        if kind in ("reasoning", "text"):
            steps.append({kind: draw(st.text(max_size=2))})
            continue
        id = f"call_{number}"
        steps += [{"deltas": [ToolCallDelta(id, "weather", piece)]} for piece in _ARGUMENTS[:-1]]
        if kind == "call":
            whole = ToolCall(id, "weather", "".join(_ARGUMENTS))
            steps.append({"deltas": [ToolCallDelta(id, "weather", _ARGUMENTS[-1])], "calls": [whole]})
        else:
            steps.append({"deltas": [ToolCallDelta(id, "weather", '"]', abandoned=True)], "text": "<call>"})
    cuts = sorted(draw(st.sets(st.integers(0, len(steps)))))
    messages = [steps[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    def answer(is_cut):
        parts = [*map(_part, messages[:-1]), _part(messages[-1], "length" if is_cut else "stop")]
        return parts, Generation.join(parts)

    return answer


def _part(steps, finish_reason=None):
    text, reasoning = ("".join(step.get(name, "") for step in steps) for name in ("text", "reasoning"))
    calls, deltas = (tuple(each for step in steps for each in step.get(name, ())) for name in ("calls", "deltas"))
    fields = {"reasoning": reasoning, "tool_calls": calls, "tool_call_deltas": deltas}
    choice = Choice(0, text, (), (), (), finish_reason, (), **fields)
    return Generation((choice,), Usage(3, 2, 1) if finish_reason else None, "", 0, ())

"""Reading gpt-oss's answers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.parsers import new_parser
from tests.support.structure import TOOLS, format_of, parse, prompt_of, written_by

quick = settings(derandomize=True, deadline=None, database=None, max_examples=100)

FORMAT = format_of("gptoss")
PROMPT = "<|start|>assistant"
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = '{"city": "Oslo"}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"
OSLO = ("weather", {"city": "Oslo"})
FRAGMENTS = [
    *(*harmony.MARKERS, NEXT, THOUGHT, FINAL, CALL, CALL[:-5], ARGUMENTS, "x" * 250),
    *("assistant", "analysis", "final", " to=functions.weather", " to=python", " json", *' \n{}"\\<'),
]
answers = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)


@quick
@given(
    answer=answers,
    cuts=st.sets(st.integers(0, 300)),
    prompt=st.sampled_from(["", PROMPT, PROMPT + FINAL, PROMPT + "<|channel|>analysis<|message|>"]),
    options=st.fixed_dictionaries(dict.fromkeys(["is_cut", "parallel", "is_constrained"], st.booleans())),
)
def test_any_cutting_reads_like_the_whole(answer, cuts, prompt, options):
    pieces = [answer[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parse(FORMAT, answer, prompt, **options)
    assert parse(FORMAT, pieces, prompt, **options) == whole
    assert parse(FORMAT, list(answer), prompt, **options) == whole


@quick
@given(answer=answers)
def test_no_marker_reaches_the_reader(answer):
    text, reasoning, _ = parse(FORMAT, answer, PROMPT)
    assert [marker for marker in harmony.MARKERS if marker in text or marker in reasoning] == []


@settings(quick, max_examples=20)
@given(city=st.text() | st.sampled_from(["<|end|>", FINAL, '"}']), days=st.integers())
def test_calls_that_the_template_writes_are_read_back(city, days):
    calls = [("weather", {"city": city, "days": days})]
    prompt, answer = written_by("gptoss", calls, "Let me see.")
    assert parse(FORMAT, list(answer), prompt) == ("", "Let me see.", calls)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", (" Yes.\n", "Hm.", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}A{NEXT}{FINAL}B<|return|>", ("A\n\nB", "Hm.\n\nHm.", [])),
        (f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}<|call|>", ("Wait.", "Hm.", [OSLO])),
        (f"{CALL}{NEXT}{CALL}", ("", "", [OSLO, OSLO])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("{}", "", [])),
        # Slips that the model is known for.
        (f"<|channel|>analysis to=functions.weather code<|message|>{ARGUMENTS}", ("", "", [OSLO])),
        (f"<|channel|>commentary to=weather<|channel|>commentary<|message|>{ARGUMENTS}", ("", "", [OSLO])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", ("Yes.", "Hm.", [])),
        (f"<|channel|>comment??<|message|>Hm.{NEXT}<|channel|>final Yes.", ("Yes.", "Hm.", [])),
        ("No header.", ("No header.", "", [])),
        (CALL.replace("weather", "other"), ("", "", [("other", {"city": "Oslo"})])),
        # No calls of functions.
        ("<|channel|>analysis to=python code<|message|>print(1)", ("", "print(1)", [])),
        (CALL.replace('"Oslo"', "NaN"), ('{"city": NaN}', "", [])),
        (CALL.replace(ARGUMENTS, "[1]<|call|>"), ("[1]", "", [])),
    ],
)
def test_each_message_goes_where_its_header_says(answer, expected):
    assert parse(FORMAT, answer, PROMPT) == expected


def test_required_call_that_is_cut_anywhere_gives_no_text():
    for length in range(len(CALL)):
        assert parse(FORMAT, THOUGHT + CALL[:length], PROMPT, is_cut=True, requires_call=True) == ("", "Hm.", [])


def test_header_that_is_cut_anywhere_gives_no_text():
    header = "<|start|>assistant" + CALL.removesuffix(ARGUMENTS)
    for length in range(len(header)):
        assert parse(FORMAT, header[:length], is_cut=True) == ("", "", [])


def test_continued_message_has_no_header():
    prompt = prompt_of("gptoss", {"role": "assistant", "content": "It is"}).removesuffix("<|return|>")
    assert new_parser(FORMAT, prompt, []).feed(" so").text == " so"


def test_constrained_answer_may_spell_a_marker():
    answer = '{"tag": "<|end|>"}'
    assert parse(FORMAT, THOUGHT + FINAL + answer, PROMPT, is_constrained=True) == (answer, "Hm.", [])


def test_first_call_ends_the_answer_without_parallel_calls():
    parser = new_parser(FORMAT, PROMPT, TOOLS, parallel=False)
    assert not parser.feed(CALL[:-1]).tool_calls
    assert len(parser.feed("}" + NEXT + CALL).tool_calls) == 1
    assert parser.done

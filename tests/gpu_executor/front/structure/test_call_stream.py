"""A call's arguments, as they stream. `parse` checks for every answer that a call's pieces add up to it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import chat_template_utils as trl

from gpu_executor.front.structure.formats import find_format
from gpu_executor.front.structure.parsers import new_parser
from tests.support.structure import TOOLS, format_of, parse, written_by

quick = settings(derandomize=True, deadline=None, database=None, max_examples=15)

FAMILIES = ["qwen3", "qwen3_coder_v2", "llama3_1", "mistral_medium_3_5", "gemma4_v5", "gptoss"]
LONG = 'A "long" line, {é} \\ 😀\n' * 4 + "THE END"
HEAD = '<tool_call>{"name": "weather", "arguments": '

texts = st.text(max_size=8) | st.sampled_from(["7", "null", " a\n", '"}', "</parameter>", "[1]"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
keys = st.sampled_from(["city", "days", "hourly", "fields", "Zip code"])
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)


def pieces_of(name, answer, prompt="", is_cut=None):
    parser = new_parser(format_of(name), prompt, TOOLS)
    deltas = [*map(parser.feed, answer), *([] if is_cut is None else [parser.finish(is_cut)])]
    return [piece for delta in deltas for piece in delta.call_deltas]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_string_is_sent_as_it_is_written(name):
    prompt, answer = written_by(name, [("weather", {"city": "Oslo", "days": 3, "note": [{"a": None}]})])
    answer = answer.replace("Oslo", "x" * 50 + "THE END")
    pieces = pieces_of(name, answer[: answer.index("THE END")], prompt)
    assert "".join(piece.arguments for piece in pieces) == '{"city": "' + "x" * 50
    assert len(pieces) > 40 and {piece.name for piece in pieces} == {"weather"}


@pytest.mark.parametrize("name", FAMILIES)
@quick
@given(arguments=st.dictionaries(keys, values))
def test_a_call_of_any_types_streams_as_what_it_becomes(name, arguments):
    prompt, answer = written_by(name, [("weather", arguments)])
    whole = parse(format_of(name), answer, prompt)
    assert parse(format_of(name), list(answer), prompt) == whole
    assert not whole[2] or not any(piece.abandoned for piece in pieces_of(name, answer, prompt, is_cut=False))


@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps({"city": LONG}),
        '{ "city" : "a\nb\\ud83d" , "days" : "3" }',
        '{"city": "Oslo", "hourly": True, "fields": ["a",]}',
        '{"city": "C:\\docs"}',
    ],
)
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_a_slip_that_the_parser_mends_completes_the_same_call(arguments):
    answer = HEAD + arguments + "}"
    assert len(parse(format_of("qwen3"), list(answer))[2]) == 1
    assert len({piece.id for piece in pieces_of("qwen3", answer)}) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_is_abandoned_and_comes_back_as_text(name):
    prompt, answer = written_by(name, [("weather", {"city": LONG})])
    answer = answer[: answer.index("THE END")]
    text, _, calls = parse(format_of(name), list(answer), prompt, is_cut=True)
    assert calls == [] and text.strip().endswith(answer.strip()[-60:])
    *_, last = pieces_of(name, answer, prompt, is_cut=True)
    assert (last.abandoned, last.arguments) == (True, '"]')


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3", HEAD + '{"city": "CITY", "days": 1.50}}</tool_call>'),
        ("qwen3_5", "<tool_call><function=weather><parameter=city> CITY\n</parameter></function></tool_call>"),
        ("glm4moe", "<tool_call>weather\n<arg_key>city</arg_key><arg_value>CITY </arg_value></tool_call>"),
    ],
)
def test_a_call_that_a_response_template_reads_streams_too(name, call):
    format = find_format("{{ tools }}", getattr(trl, f"{name}_template"), None, trusted=False)
    answer = call.replace("CITY", "a b " * 10 + "c")
    assert parse(format, list(answer)) == parse(format, answer)
    parser = new_parser(format, "", TOOLS)
    pieces = [piece for character in answer for piece in parser.feed(character).call_deltas]
    assert len(pieces) > 15 and not any(piece.abandoned for piece in pieces)


def test_a_call_whose_end_changes_its_start_is_abandoned_and_sent_anew():
    pieces = pieces_of("qwen3", HEAD + '{"city": "Oslo", "city": "Rome"}}')
    assert pieces[-2].abandoned and pieces[-1].id != pieces[-2].id
    assert pieces[-1].arguments == '{"city": "Rome"}'


def test_a_draft_in_the_reasoning_and_an_answer_in_json_do_not_stream():
    assert pieces_of("qwen3", HEAD + '{"city": "Oslo"}} No.</think>', "<think>\n", is_cut=False) == []
    assert pieces_of("llama3_1", '{"name": "Ada", "parameters": {"age": "3', is_cut=True) == []

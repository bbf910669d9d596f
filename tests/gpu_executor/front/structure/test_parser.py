import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response
from trl import chat_template_utils as trl

from gpu_executor.front.structure.formats import find_format
from gpu_executor.front.structure.parser import AnswerParser
from gpu_executor.front.structure.parsers import new_parser
from loradock.errors import InvalidArgument
from tests.support.structure import TOOLS, format_of, parse, prompt_of, template, tool, written_by

quick = settings(derandomize=True, deadline=None, database=None, max_examples=40)

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
BARE_CALL = CALL.replace("arguments", "parameters")
OSLO = ("weather", {"city": "Oslo"})
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
FAMILIES = ["qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "mistral_list", "granite", "phi4_mini"]
FRAGMENTS = [
    *(CALL, BARE_CALL, XML_CALL, f"<tool_call>\n{CALL}", f"[TOOL_CALLS][{CALL}", f"<|tool_call|>[{CALL}"),
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[THINK]", "[/THINK]", "<|python_tag|>", "<function=x>"),
    *("<|/tool_call|>", f"[{CALL}"),
    *("[TOOL_CALLS]weather[ARGS]", '{"city": "}\\""}', '{"name"', "</function>", "word", *' \n{}[],;"\\<'),
]
answers = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)


def own_format(name, trusted=False):
    return find_format("{{ tools }}", getattr(trl, f"{name}_template"), None, trusted)


@pytest.mark.parametrize(
    "format",
    [*map(format_of, FAMILIES), *map(own_format, ["qwen3", "qwen3_5", "llama3", "glm4moe"])],
)
@quick
@given(answer=answers, cuts=st.sets(st.integers(0, 300)), prompt=st.sampled_from(["", "<think>\n"]))
def test_any_cutting_reads_like_the_whole(format, answer, cuts, prompt):
    pieces = [answer[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parse(format, answer, prompt)
    assert parse(format, pieces, prompt) == whole
    assert parse(format, list(answer), prompt) == whole


@pytest.mark.parametrize("name", FAMILIES)
@quick
@given(answer=answers.filter(lambda text: not text.lstrip().startswith(("<think>", "[THINK]"))))
def test_answer_without_calls_comes_back_unchanged(name, answer):
    text, _, calls = parse(format_of(name), list(answer))
    assert calls or text == answer
    assert parse(format_of(name), answer, tools=[]) == (answer, "", [])


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder_v2", "qwen3_5_think", "llama3_1", "llama3_2", "mistral_medium_3_5"]
)
@settings(quick, max_examples=20)
@given(
    arguments=st.fixed_dictionaries(
        {"city": st.text() | st.sampled_from(["7", "null", " a\n", "</tool_call>", '"}'])},
        optional={"days": st.integers(), "hourly": st.booleans(), "fields": st.lists(st.text(), max_size=2)},
    )
)
def test_calls_that_real_templates_write_are_read_back(name, arguments):
    format = format_of(name)
    calls = [("weather", arguments)]
    if "llama" not in name:
        calls.append(("clock.now", {}))
    reasoning = "Let me see." if format.has_reasoning else ""
    prompt, answer = written_by(name, calls, reasoning)
    assert parse(format, list(answer), prompt) == ("", reasoning, calls)


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        (
            "qwen3",
            f"<think>\nA\n\nB\n</think>\n\nWait.\n<tool_call>\n{CALL}\n</tool_call>\n",
            ("Wait.", "A\n\nB", [OSLO]),
        ),
        ("qwen3", f"One\n<tool_call>{CALL}</tool_call>\nTwo", ("One\nTwo", "", [OSLO])),
        ("qwen3", "<think>\nCut off </thi", ("", "Cut off </thi", [])),
        ("qwen3", '<tool_call>{"name": "clock.now"}</tool_call>', ("", "", [("clock.now", {})])),
        ("llama3_1", f"<|python_tag|>{BARE_CALL}; {BARE_CALL}", ("", "", [OSLO, OSLO])),
        ("mistral_list", f"[TOOL_CALLS] [{CALL}, {CALL}]", ("", "", [OSLO, OSLO])),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', ("", "", [OSLO])),
        ("granite", f"<|tool_call|>[{CALL}]", ("", "", [OSLO])),
        ("phi4_mini", f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>", ("", "", [OSLO, OSLO])),
        ("phi4_mini", f"Wait.<|tool_call|>{CALL}\n<|/tool_call|>", ("Wait.", "", [OSLO])),
        ("phi4_mini", f"functools[{CALL}]", ("", "", [OSLO])),
        ("phi4_mini", f"[{CALL}]", ("", "", [OSLO])),
    ],
)
def test_answer_comes_apart_without_the_whitespace_between_its_parts(name, answer, expected):
    assert parse(format_of(name), answer) == expected


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen3", f"So:\n<tool_call>\n{CALL[:-3]}"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {city: 1}}\n</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("qwen3_coder", XML_CALL[:-25]),
        ("qwen3_coder", XML_CALL.replace("</parameter>", "")),
        ("llama3_1", '{"name": "weather"}'),
        ("llama3_1", f"Write {BARE_CALL} to call it."),
    ],
)
def test_what_is_no_whole_call_stays_text(name, answer):
    assert parse(format_of(name), answer) == (answer, "", [])


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"Hm.\n\n{XML_CALL}\n", ("", "Hm.", [OSLO])),
        (f"Hm.{XML_CALL}\n{XML_CALL}", ("", "Hm.", [OSLO, OSLO])),
        (f"Hm.{XML_CALL}\n</think>\n\nWait.", ("Wait.", "Hm.", [OSLO])),
        (f"Hm.{XML_CALL}</think>{XML_CALL}", ("", "Hm.", [OSLO])),
        (XML_CALL.replace("Oslo", "</think>"), ("", "", [("weather", {"city": "</think>"})])),
        (f"Maybe {XML_CALL} No.</think>Dry.", ("Dry.", f"Maybe {XML_CALL} No.", [])),
        (f"Like {XML_CALL[:30]}</think>{XML_CALL}", ("", f"Like {XML_CALL[:30]}".strip(), [OSLO])),
    ],
)
def test_calls_inside_reasoning_count_only_if_they_end_it(answer, expected):
    assert parse(format_of("qwen3_5_think"), list(answer), "<think>\n") == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "mistral_medium_3_5"])
@quick
@given(thought=answers.filter(lambda text: "</think>" not in text and "[/THINK]" not in text))
def test_reasoning_that_goes_on_after_its_drafts_loses_nothing(name, thought):
    thinking = format_of(name).thinking
    answer = f"{thinking.opening}{thought} No.{thinking.closing}Dry."
    assert parse(format_of(name), list(answer)) == ("Dry.", f"{thought} No.".strip(), [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gemma4_v5", "gptoss"])
def test_call_of_a_tool_that_was_not_offered_is_a_call(name):
    calls = [("other", {"path": "a.txt"})]
    prompt, answer = written_by(name, calls)
    assert parse(format_of(name), answer, prompt) == ("", "", calls)


@pytest.mark.parametrize("number", ["9e9999", "-9e-9999", "0.12345678901234567890123", "7" * 5000], ids=len)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder_v2", "llama3_1", "gemma4_v5", "gptoss"])
def test_numbers_come_back_as_they_were_written(name, number):
    prompt, answer = written_by(name, [("weather", {"days": 123})])
    (call,) = new_parser(format_of(name), prompt, TOOLS).feed(answer.replace("123", number)).tool_calls
    assert call.arguments_json == f'{{"days": {number}}}'


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder_v2", "llama3_1", "gemma4_v5", "gptoss"])
def test_values_get_the_types_of_their_schema(name):
    stop = {"type": "object", "properties": {"zip": {"type": "string"}, "at": {"type": ["number", "null"]}}}
    properties = {
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "first": {"allOf": [{"$ref": "#/$defs/stop"}]},
        "fast": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "days": {"type": "integer"},
        "either": {"type": ["string", "integer"]},
    }
    tools = [tool("trip", {"$defs": {"stop": stop}, "properties": properties})]
    written = {"stops": [{"zip": 150, "at": "1.5"}], "first": '{"zip": 7}', "fast": "True", "days": "a", "either": "7"}
    typed = {"stops": [{"zip": "150", "at": 1.5}], "first": {"zip": "7"}, "fast": True, "days": "a", "either": "7"}
    prompt, answer = written_by(name, [("trip", written)])
    assert parse(format_of(name), answer, prompt, tools)[2] == [("trip", typed)]


@pytest.mark.parametrize("body", [CALL.replace("Oslo", "Os\nlo"), CALL.replace("Oslo", r"Os\nlo").replace('"', "'")])
def test_call_may_have_a_bare_line_break_or_pythons_quotes(body):
    assert parse(format_of("qwen3"), f"<tool_call>{body}</tool_call>")[2] == [("weather", {"city": "Os\nlo"})]


def test_continued_reasoning_keeps_its_first_space():
    prompt = prompt_of("qwen3") + "<think>\nSo"
    assert parse(format_of("qwen3"), " far</think>Yes", prompt) == ("Yes", " far", [])


def test_call_is_given_with_its_last_character():
    parser = AnswerParser(format_of("mistral_list"), "", TOOLS, parallel=False)
    assert not parser.feed(f"[TOOL_CALLS][{CALL[:-1]}").tool_calls
    assert not parser.done
    (call,) = parser.feed(f"}}, {CALL}] more").tool_calls
    assert parser.done
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
    assert parser.finish().text == ""


def test_llamas_json_answer_streams():
    assert AnswerParser(format_of("llama3_1"), "", TOOLS).feed('{"city": "Os').text == '{"city": "Os'


def test_arguments_are_valid_unicode():
    answer = "<tool_call>" + CALL.replace("Oslo", r"\ud800é")
    (call,) = AnswerParser(format_of("qwen3"), "", TOOLS).feed(answer).tool_calls
    assert call.arguments_json == r'{"city": "\ud800é"}'


@pytest.mark.parametrize(
    ("chat", "own", "end"),
    [
        ("qwen3", "qwen3", ""),
        ("qwen3_5_think", "qwen3_5", ""),
        ("nemotron_3_nano", "nemotron_3", ""),
        ("glm4moe", "glm4moe", ""),
        ("llama3_1", "llama3", "<|eot_id|>"),
        ("gptoss", "gptoss", "<|call|>"),
        ("gemma4", "gemma4", ""),
    ],
)
def test_own_response_template_reads_what_transformers_reads(chat, own, end):
    calls = [("weather", {"city": "Oslo", "days": 3, "fields": ["wind"]})]
    prompt, answer = written_by(chat, calls, "Let me see.")
    reference = parse_response(answer + end, getattr(trl, f"{own}_template"), prefix=prompt, tools=TOOLS)
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in reference["tool_calls"]] == calls
    reasoning = reference.get("reasoning_content") or reference.get("thinking", "")
    assert parse(own_format(own), list(answer), prompt) == ("", reasoning, calls)


def test_own_response_template_wins_and_names_its_markers():
    format = find_format(template("llama3_1"), trl.gemma4_template, None, trusted=False)
    assert {"<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"} <= format.markers
    assert parse(format, BARE_CALL) == (BARE_CALL, "", [])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("gptoss", "<|channel|>commentary to=functions.clock.now <|constrain|>json<|message|>{}"),
        ("gemma4", "<|tool_call>call:clock.now{}<tool_call|>"),
    ],
)
def test_published_response_template_gives_way_where_it_would_miss_calls_and_no_other_does(name, answer):
    assert parse(own_format(name), answer)[2] == []
    published = find_format(template(name), getattr(trl, f"{name}_template"), None, trusted=False)
    assert parse(published, answer) == ("", "", [("clock.now", {})])
    other = find_format(template(name), trl.qwen3_template, None, trusted=False)
    assert parse(other, f"<tool_call>\n{CALL}\n</tool_call>") == ("", "", [OSLO])


def tenant_format(**field):
    return find_format("", {"start_anchor": "x", "fields": {"tool_calls": field, "content": {}}}, None, trusted=False)


SLOW = r"(?:a|aa|\w)+(?<!a)\d"


@pytest.mark.parametrize(
    "field",
    [
        {"open_pattern": SLOW},
        {"open": "<", "close": ">", "content": "xml-inline", "content_args": {"tag_pattern": SLOW}},
    ],
)
def test_tenants_slow_pattern_fails_its_own_answer(field):
    with pytest.raises(InvalidArgument, match="patterns take too long"):
        parse(tenant_format(**field), "<" + "a" * 60 + ">")


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"open_pattern": "(a{99}){99}"}, "repeats multiply"),
        ({"open_pattern": "(" * 8 + "a" + ")+b" * 8}, "repeats multiply"),
        ({"open_pattern": "(?R)"}, "recursive"),
        ({"open": "a" * 5000}, "limit is 4,096"),
        ({"open_pattern": "("}, "invalid open_pattern"),
        ({"open_pattern": 7}, "cannot be used"),
    ],
)
def test_bad_response_template_is_refused_by_name(field, message):
    with pytest.raises(InvalidArgument, match=message):
        tenant_format(**field)


def test_empty_delimiters_open_nothing():
    assert parse(tenant_format(open_pattern="x?", close_pattern="y?"), "abc") == ("abc", "", [])


def test_tenants_may_use_every_response_template_of_trl():
    templates = [value for value in vars(trl).values() if isinstance(value, dict) and "fields" in value]
    assert len(templates) > 10
    for own in templates:
        assert find_format("", own, None, trusted=False).has_tools == ("tool_calls" in own["fields"])


def test_call_is_left_as_it_is_where_the_schemas_unions_are_too_many_to_follow():
    union = {"anyOf": [{"minProperties": 0}, {"maxProperties": 9}]}
    parameters = {"properties": {"city": {"type": "array"}}, "allOf": json.loads(json.dumps([union] * 40))}
    assert parse(format_of("qwen3"), f"<tool_call>{CALL}", tools=[tool("weather", parameters)])[2] == [OSLO]

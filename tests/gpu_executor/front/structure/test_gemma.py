"""Reading Gemma 4's answers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.structure import format_of, parse, written_by

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)

FORMAT = format_of("gemma4_v5")
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
OSLO = ("weather", {"city": "Oslo"})


def call(arguments):
    return f"<|tool_call>call:weather{{{arguments}}}<tool_call|>"


CALL = call('city:<|"|>Oslo<|"|>')
FRAGMENTS = [CALL, CALL[:-20], THOUGHT, *sorted(FORMAT.markers), "thought", "call:weather", "word", *' \n{}[],:"<']
answers = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)
keys = st.sampled_from(["a", "Zip code", "größe", "x-y.z", "0", "None"])
texts = st.text() | st.sampled_from(["a,b:c}", '"\\n', " 7 ", "null"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)


@quick
@given(answer=answers, cuts=st.sets(st.integers(0, 300)), prompt=st.sampled_from(["", "<|channel>thought\n"]))
def test_any_cutting_reads_like_the_whole(answer, cuts, prompt):
    pieces = [answer[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parse(FORMAT, answer, prompt)
    assert parse(FORMAT, pieces, prompt) == whole
    assert parse(FORMAT, list(answer), prompt) == whole


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
@settings(quick, max_examples=30)
@given(arguments=st.dictionaries(keys, values))
def test_calls_that_the_template_writes_are_read_back(name, arguments):
    calls = [("weather", arguments), ("clock.now", {})]
    prompt, answer = written_by(name, calls, "Let me see.")
    assert parse(format_of(name), answer, prompt) == ("", "Let me see.", calls)


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("", f"{THOUGHT}Wait.{CALL}", ("Wait.", "Hm.", [OSLO])),
        ("", "<|channel>thought\n<channel|>Yes.", ("Yes.", "", [])),
        ("<tool_response|><|channel>thought\n", "Hm.<channel|>Yes.", ("Yes.", "Hm.", [])),
        ("<|turn>user\nIs <|channel>thought a tag?<turn|>\n<|turn>model\n", "Yes.", ("Yes.", "", [])),
        ("", f"{CALL}{THOUGHT}{CALL}", ("", "Hm.", [OSLO, OSLO])),
        ("", "<channel|>Yes.", ("Yes.", "", [])),
        ("", call(' "city": "Oslo" '), ("", "", [OSLO])),
        ("", call('<|"|>city<|"|>:<|"|>Oslo<|"|>'), ("", "", [OSLO])),
    ],
)
def test_answer_comes_apart(prompt, answer, expected):
    assert parse(FORMAT, answer, prompt) == expected


@pytest.mark.parametrize(
    "answer",
    [
        CALL[:-20],
        *map(call, ["city:Oslo", 'city:<|"|>Oslo', "days:NaN", "days:1,", "days:1}{", ":1", "a:[1 2]"]),
        *map(call, ['a:<|"|>x,b:<|"|>y<|"|>', 'a:x,b:<|"|>y<|"|>']),
        pytest.param(call("a:" + "[" * 100 + "]" * 100), id="too deep"),
    ],
)
def test_what_is_no_whole_call_stays_text(answer):
    assert parse(FORMAT, answer) == (answer, "", [])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (r"""fields:['a, b}', 'it\'s "so"\n']""", {"fields": ["a, b}", 'it\'s "so"\n']}),
        ("'city': 'Os\nlo', hourly: True", {"city": "Os\nlo", "hourly": True}),
        ('city:Paris, France<|"|>,days:5', {"city": "Paris, France", "days": 5}),
        ('city:1066 and all that<|"|>', {"city": "1066 and all that"}),
        ("city='Oslo',days=2", {"city": "Oslo", "days": 2}),
        ('city:<|"|>Oslo<|"|>days:2', {"city": "Oslo", "days": 2}),
        ('city:<|"|>f(<|"|>a<|"|>, <|"|><|"|>)<|"|>,days:2', {"city": 'f("a", "")', "days": 2}),
        ('city:1.50,days:<|"|>2<|"|>', {"city": "1.50", "days": 2}),
    ],
)
def test_known_slips_of_the_model_are_read(written, arguments):
    assert parse(FORMAT, call(written)) == ("", "", [("weather", arguments)])

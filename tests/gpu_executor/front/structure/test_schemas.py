"""Schemas from the grammar to the answer, through the engine's masks. jsonschema and pydantic judge the answers."""

import datetime
import decimal
import enum
import itertools
import json
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gpu_executor.core.constraints.compiler import GrammarCompiler
from gpu_executor.front.structure import grammar
from gpu_executor.front.structure.compiling import make_grammar
from gpu_executor.front.structure.lark import _JSON_OPTIONS
from gpu_executor.front.structure.lifting import MAX_COUNTED_LENGTH
from gpu_executor.front.structure.locations import root_location
from gpu_executor.front.structure.sets import SetFilter, without_repeats
from gpu_executor.front.structure.values import DECODER, write_value
from gpu_executor.protocol import Constraint
from tests.support.structure import format_of, parse, tool

WORDS = [
    " word",
    "ab",
    "abc",
    "é雪",
    '"abcd',
    '":"abc',
    '","',
    '"}',
    'ab"',
    'abc",',
    '["abcd',
    '{"',
    "\\n",
    '\\"a',
    '":',
]
SPLITTER = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def make_tokenizer():
    texts = [*sorted(SPLITTER.alphabet()), *(SPLITTER.pre_tokenize_str(word)[0][0] for word in WORDS)]
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = SPLITTER
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


TOKENIZER = make_tokenizer()
END = TOKENIZER.token_to_id("<end>")
WORD = 256
CLOSERS = TOKENIZER.encode('"]},').ids
CONSTRAINTS = GrammarCompiler(TOKENIZER.to_str(), END + 2)


def start(schema, **own):
    checked = make_grammar(grammar.for_constraint("json_schema", json.dumps(schema), None, "", {}.get))
    return CONSTRAINTS.matcher(Constraint(checked, **own), frozenset({END}))


def allowed(matcher):
    bits = CONSTRAINTS.masks([0], [matcher]).bits
    assert matcher.error is None
    return np.unpackbits(bits.view(np.uint8), bitorder="little").nonzero()[0].tolist()


def write(matcher, text):
    """Whether the masks allow each byte of the text in turn."""
    for token in TOKENIZER.encode(text).ids:
        if token not in allowed(matcher):
            return False
        matcher.consume(token)
    return True


def accepts(schema, text):
    matcher = start(schema)
    return write(matcher, text) and END in allowed(matcher)


def walk(matcher, seed, closing_chance=0.3):
    """Returns a random answer."""
    chance = random.Random(seed)
    tokens = []
    while len(tokens) < 3000:
        choices = allowed(matcher)
        favourites = CLOSERS if chance.random() < closing_chance else chance.choice([range(WORD, END), choices])
        token = END if END in choices else chance.choice([each for each in choices if each in favourites] or choices)
        if token == END:
            return TOKENIZER.decode(tokens)
        matcher.consume(token)
        tokens.append(token)
    raise AssertionError(f"No end to {TOKENIZER.decode(tokens)[:200]!r}")


def answers(schema, count=4):
    return [SetFilter(root_location(schema)).feed(walk(start(schema), seed)) for seed in range(count)]


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(most, **rules):
    return {"type": "string", "maxLength": most, **rules}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(pydantic.BaseModel, frozen=True, extra="forbid"):
    x: Literal[1, 2]


@pytest.mark.parametrize(
    "kind",
    [
        *(pydantic.UUID4, pydantic.UUID1, pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.IPvAnyAddress),
        *(set[str], set[bool], frozenset[Colour], set[Point], list[set[Literal["a"]]], set[frozenset[bool]] | None),
        *(dict[Literal["a", "b"], bool], dict[Colour, set[bool]], dict[uuid.UUID, bool], dict[datetime.date, bool]),
        *(dict[Annotated[str, pydantic.Field(max_length=3)], bool], datetime.date),
    ],
    ids=str,
)
def test_answers_for_pydantics_types_are_valid(kind):
    adapter = pydantic.TypeAdapter(kind)
    for answer in answers(adapter.json_schema()):
        jsonschema.validate(json.loads(answer), adapter.json_schema())
        adapter.validate_json(answer)


def zod(format, pattern):
    return {"type": "string", "format": format, "pattern": pattern}


ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
NUMBERS = {"type": "object", "additionalProperties": {"type": "number"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (zod("starts_with", r"^a\/.*"), ["a/b"], ["ba/"]),
        (text(4, format="ends_with", allOf=[{"pattern": "^a.*"}, {"pattern": ".*z$"}]), ["abz"], ["abcdz", "ab"]),
        (zod("base64", "^$|^(?:[0-9a-zA-Z+/]{4})*$") | {"contentEncoding": "base64"}, ["", "YWJj"], ["Y"]),
        ({"type": "string", "contentEncoding": "base64"}, ["YQ=="], ["YQ"]),
        (zod("duration", ZOD_DURATION), ["P2W", "P1Y2D", "PT1H0.5S"], ["P", "PT", "P1W1D", "P1DT"]),
        (zod("email", ZOD_EMAIL), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (zod("hostname", r"^(?=.{1,5}$)[a-z]+(?:\.[a-z]+)*$"), ["a.bc"], ["abc.de"]),
        ({"type": "string", "pattern": "^a[^]$"}, ["a\n"], ["a"]),
        ({"type": "string", "format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
        (NUMBERS | {"propertyNames": {"enum": ["a", "b"]}, "required": ["a"]}, [{"a": 1}], [{"a": 1, "c": 1}, {}]),
        (NUMBERS | {"propertyNames": {"type": "string", "pattern": r"^\d+$"}}, [{"12": 1}], [{"a": 1}]),
        ({"type": "object", "properties": {"a": {"not": {}}}}, [{"b": 1}], [{"a": 1}]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, [-1.5, 10**18], ["a"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62)], [2**63]),
        (
            pydantic.TypeAdapter(decimal.Decimal).json_schema() | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
            ["1.5"],
            ["."],
        ),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_what_zod_and_others_write_is_enforced(schema, good, bad):
    assert [accepts(schema, json.dumps(value)) for value in good + bad] == [True] * len(good) + [False] * len(bad)


SIZE = {"type": "object", "properties": {"size": {"enum": [5, "big"]}}, "additionalProperties": False}


@pytest.mark.parametrize("pattern", ["^size$", "^(size|sizes)$", "^s", "^(size)?$"])
def test_pattern_properties_never_lead_to_a_dead_end(pattern):
    schema = SIZE | {"patternProperties": {pattern: {"type": "integer"}}}
    assert not accepts(schema, '{"size":"big"}')
    assert write(start(schema), '{"size":5,') == (pattern != "^size$")
    for answer in answers(schema, 8):
        jsonschema.validate(json.loads(answer), schema)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"allOf": [SIZE, {"patternProperties": {"^size$": {}}}]}, "patternProperties"),
        ({"patternProperties": {"^a": {}, "b$": {}}}, "patternProperties"),
        ({"anyOf": [{"type": "array", "uniqueItems": True}, {"type": "array", "maxItems": 2}]}, "uniqueItems"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "object", "propertyNames": {"format": "email"}}, "propertyNames"),
        ({"type": "string", "pattern": "^(?!a)"}, "`pattern`"),
        (text(65535, pattern="x$"), "maxLength"),
        ({"anyOf": [closed(a=text(65535)), closed(a={"type": "string"}, b={})]}, "maxLength"),
        ({"type": "string", "minLength": 65535}, "minLength"),
        ({"type": "string", "pattern": "^.{0,65535}$"}, "`pattern`"),
        (closed(a=text(9000, pattern="a"), b=text(9000, pattern="b")), "maxLength"),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "optional `properties`"),
    ],
)
def test_what_could_fail_halfway_is_refused_by_keyword(schema, keyword):
    with pytest.raises(ValueError, match=keyword):
        start(schema)


LIMITED = [
    closed(a=text(3), b=text(5, minLength=2), c={"type": "string"}),
    {"type": "array", "prefixItems": [text(1), {"type": "string"}], "items": text(2), "minItems": 4, "maxItems": 4},
    {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": {"anyOf": [text(2), False]}},
    {"anyOf": [closed(a=text(2), k={"const": 1}), closed(a=text(6), k={"const": 2})]},
    closed(a=text(2), b={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
]


@pytest.mark.parametrize("schema", LIMITED)
def test_masks_allow_what_llguidance_allows_when_it_counts_the_characters_itself(schema):
    tokenizer = LLTokenizer(TOKENIZER.to_str(), eos_token=END)
    for seed in range(6):
        chance = random.Random(seed)
        matcher = start(schema)
        assert matcher._limits is not None
        reference = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(schema, _JSON_OPTIONS))
        written = ""
        for _ in range(80):
            ours = allowed(matcher)
            theirs = [token for token, bias in enumerate(reference.compute_logit_bias()) if bias]
            assert all(reference.validate_tokens([token]) for token in ours if token not in theirs), written
            # Within an escape, a token near the limit is judged by its bytes.
            assert "\\" in written[-11:] or not {*theirs} - {*ours}, written
            token = chance.choice([each for each in ours if each >= WORD or each in CLOSERS] * 20 + ours)
            if token == END:
                break
            matcher.consume(token)
            reference.consume_token(token)
            written += TOKENIZER.decode([token])


@pytest.mark.parametrize("value", ["abc", "é雪🦙", '\n"\\', "a\x01🦙"])
@pytest.mark.parametrize("is_ascii", [True, False])
def test_an_escape_or_a_long_character_counts_once(value, is_ascii):
    answer = json.dumps({"é": value}, ensure_ascii=False).replace("🦙", r"\ud83e\udd99" if is_ascii else "🦙")
    assert [accepts(closed(é=text(most)), answer) for most in (2, 3)] == [False, True]


def test_an_adapters_token_counts_by_its_own_text():
    matcher = start(closed(a=text(8)), own_tokens=((WORD + 1, b"abcdef"), (END + 1, b"xy")))
    assert write(matcher, '{"a":"')
    matcher.consume(WORD + 1)
    assert [token in allowed(matcher) for token in (WORD + 1, END + 1)] == [False, True]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gemma4_v5", "gptoss"])
def test_limits_and_sets_hold_in_each_call(name):
    flags = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}
    schemas = {"f": closed(a={"type": "array", "items": text(2)}, b=flags), "g": closed(a=closed(a=text(4)))}
    tools = [tool(*each) for each in schemas.items()]
    format = format_of(name)
    prompt = "<|start|>assistant" if name == "gptoss" else ""
    plan = json.loads(grammar.for_calls(tools, None, True, format, prompt, {}.get)) | {"thinking_closing": None}
    checked = Constraint(make_grammar(json.dumps(plan)))
    called = []
    for seed in range(10):
        matcher = CONSTRAINTS.matcher(checked, frozenset({END}))
        lead = "<|channel|>c" if name == "gptoss" else ""
        assert write(matcher, lead)
        called += parse(format, lead + walk(matcher, seed, 0.1), prompt, tools, is_constrained=True)[2]
    assert {each for each, _ in called} == {"f", "g"}
    for each, arguments in called:
        jsonschema.validate(arguments, schemas[each])


def fill(rule):
    """Writes words into a string for as long as the masks allow. Returns its length."""
    matcher = start(closed(a=rule))
    assert write(matcher, '{"a":"http:' if "format" in rule else '{"a":"start')
    length = 5
    steps = [(WORD + 2, 3), (TOKENIZER.token_to_id("a"), 1)]
    # Single characters make llguidance build the most states.
    for token, size in steps[rule["maxLength"] <= MAX_COUNTED_LENGTH :]:
        while CONSTRAINTS.masks([0], [matcher]).bits[0, token // 32] >> token % 32 & 1:
            assert matcher.error is None
            matcher.consume(token)
            length += size
    assert write(matcher, '"}')
    return length


@pytest.mark.parametrize(
    "rule",
    [
        text(20_000),
        pytest.param(text(65535), marks=pytest.mark.slow),
        text(2083, format="uri"),
        pytest.param(text(655350, pattern="^[a-z]+$"), marks=pytest.mark.slow),
        pytest.param(text(MAX_COUNTED_LENGTH, pattern="^start.*"), marks=pytest.mark.slow),
        pytest.param(text(MAX_COUNTED_LENGTH, format="uri"), marks=pytest.mark.slow),
        pytest.param(text(65535, minLength=MAX_COUNTED_LENGTH), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_long_string_runs_exactly_to_its_limit(rule):
    assert fill(rule) == rule["maxLength"]


NAMES = [f"name{number}" for number in range(1000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"type": "integer"}, "maxItems": 10_000}, list(range(10_000))),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 3000}, list(range(3000))),
        ({"type": "array", "items": {"enum": NAMES}}, NAMES),
        (closed(**{name: text(100 + n) for n, name in enumerate(NAMES)}), dict.fromkeys(NAMES, "a" * 20)),
        (closed(**dict.fromkeys(NAMES, True)) | {"required": []}, dict.fromkeys(NAMES[::40], 1)),
        (NUMBERS | {"propertyNames": {"enum": NAMES}}, dict.fromkeys(NAMES[::40], 1)),
    ],
    ids=["maxItems", "minItems", "enum", "required", "optional", "propertyNames"],
)
def test_large_schemas_finish(schema, value):
    assert accepts(schema, json.dumps(value))


SET = {"uniqueItems": True, "items": {"$ref": "#"}, "properties": {"list": True}, "additionalProperties": {"$ref": "#"}}
scalars = st.sampled_from([1, 1.0, True, None, "a", '",]\\', "1"])
keys = st.sampled_from(["list", "set", '"{'])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner), max_leaves=12)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(value=values, cuts=st.sets(st.integers(0, 200)), indent=st.sampled_from([None, 1]))
def test_a_stream_loses_its_repeats_and_nothing_else(value, cuts, indent):
    written = json.dumps(value, indent=indent)
    sets = SetFilter(root_location(SET))
    streamed = "".join(sets.feed(written[start:end]) for start, end in itertools.pairwise([0, *sorted(cuts), None]))
    assert sets.finish() == ""
    jsonschema.validate(json.loads(streamed), SET)
    assert json.dumps(json.loads(streamed)) == write_value(without_repeats(DECODER.decode(written), root_location(SET)))
    assert (streamed == written) == jsonschema.Draft202012Validator(SET).is_valid(value)

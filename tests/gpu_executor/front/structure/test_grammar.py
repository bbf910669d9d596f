import datetime
import enum
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gpu_executor.front.structure import grammar
from gpu_executor.front.structure.compiling import make_grammar
from gpu_executor.front.structure.lark import IS_OLD_LLGUIDANCE
from loradock.errors import InvalidArgument
from loradock.sandbox import Sandbox
from tests.support.structure import TOOLS, format_of, parse, prompt_of, tool, written_by

FAMILIES = [
    *("qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "mistral_list", "granite"),
    *("gptoss", "gemma4_v5", "phi4_mini"),
]
ENDINGS = ("</think>", "[/THINK]", "</parameter>", "<|end|>", "<channel|>", '<|"|>')
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Owner(BaseModel):
    name: str = Field(description="In full.")
    code: str = Field(pattern=r"^[0-9]{3}$")
    colour: Colour
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    born: datetime.date | None = None
    nickname: str | None = None
    key: uuid.UUID | None = None
    scores: list[int] = Field([], max_length=2)


OWNER = Owner.model_json_schema()


class Vocabulary:
    """Bytes, and some markers as special tokens."""

    def __init__(self, markers):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<end>", *markers])
        self.end = self.tokenizer.token_to_id("<end>")
        self.token_id = {marker: self.tokenizer.token_to_id(marker) for marker in markers}.get
        self.guided = LLTokenizer(self.tokenizer.to_str(), eos_token=self.end)

    def accepts(self, checked, text):
        matcher = LLMatcher(self.guided, checked, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def walk(self, checked, seed):
        """A random answer. It often takes the next step towards an ending, or free text would never end."""
        chance = random.Random(seed)
        matcher = LLMatcher(self.guided, checked)
        endings = [self.tokenizer.encode(text).ids for text in ENDINGS]
        closers = {*self.tokenizer.encode('"]},').ids, *range(self.end, self.guided.vocab_size)}
        tokens = []
        while True:
            assert len(tokens) < 5000
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            step = [chance.choice(allowed)]
            if chance.random() < 0.3:
                step = [chance.choice([token for token in allowed if token in closers] or allowed)]
            elif chance.random() < 0.1:
                ending = chance.choice(endings)
                step = ending[: matcher.validate_tokens(ending)] or step
            if step == [self.end]:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step


BYTES = Vocabulary([])
MARKED = Vocabulary(sorted({marker for name in FAMILIES for marker in format_of(name).markers}))


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as started:
        yield started


@pytest.fixture
def constrain(sandbox):
    def checked(kind, value, name=None, prompt="", **options):
        value = json.dumps(value) if isinstance(value, dict) else value
        format = name and format_of(name)
        return grammar.check(grammar.for_constraint(kind, value, format, prompt, MARKED.token_id, **options), sandbox)

    return checked


def test_answers_under_a_pydantic_schema_are_valid(constrain):
    checked = constrain("json_schema", OWNER)
    for seed in range(8):
        answer = MARKED.walk(checked, seed)
        jsonschema.validate(json.loads(answer), OWNER)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json_object", True, r"\{.*\}"),
        ("regex", r"^\d{2}/(a|b)\.$", r"[0-9]{2}/(a|b)\."),
        ("regex", 'a\n"|b', 'a\n"|b'),
        ("choices", ["yes", 'y"\\\n😀', "yes!", ""], 'yes|y"\\\\\n😀|yes!|'),
        ("grammar", 'start: "(" start ")" | "x"', r"\(*x\)*"),
        ("grammar", '\ufeffroot ::= "a" digit\r\ndigit ::= [0-9]\r\n', "a[0-9]"),
    ],
)
def test_answers_keep_to_each_kind_of_constraint(constrain, kind, value, pattern):
    checked = constrain(kind, value)
    answers = {MARKED.walk(checked, seed) for seed in range(12)}
    assert len(answers) > 1
    assert all(re.fullmatch(pattern, answer, re.DOTALL) for answer in answers)


@pytest.mark.skipif(IS_OLD_LLGUIDANCE, reason="llguidance 1.6 has neither indents nor general escapes")
@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}])
def test_usual_styles_of_json_are_allowed(constrain, style):
    answer = json.dumps({"a": [1, {"b": None}], "c": "é\n"}, **style)
    assert MARKED.accepts(constrain("json_object", True), answer)


@pytest.mark.parametrize("answer", ['{"a":' + " " * 60 + "1}", "{\n\n\n\n}", "{}\n\n\n", "\n\n\n{}"])
def test_schema_cannot_allow_runs_of_whitespace(constrain, answer):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}
    assert not MARKED.accepts(constrain("json_schema", schema), answer)


@pytest.mark.parametrize("vocabulary", [BYTES, MARKED], ids=["spelled", "tokens"])
@pytest.mark.parametrize("name", FAMILIES)
def test_required_calls_are_read_back_and_fit_their_schemas(sandbox, name, vocabulary):
    tools = [*TOOLS, tool("register", OWNER)]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    format = format_of(name)
    prompt = prompt_of(name)
    checked = grammar.check(grammar.for_calls(tools, None, True, format, prompt, vocabulary.token_id), sandbox)
    called = set()
    for seed in range(12):
        text, _, calls = parse(format, vocabulary.walk(checked, seed), prompt, tools)
        assert text == ""
        assert calls
        for called_name, arguments in calls:
            jsonschema.validate(arguments, schemas[called_name])
            called.add(called_name)
    assert "register" in called


@pytest.mark.parametrize(
    ("required_tool", "parallel", "allowed"),
    [(None, True, {1, 2}), (None, False, {1}), ("weather", True, {1}), ("clock.now", True, set())],
)
def test_tool_choice_decides_how_many_calls_there_may_be(sandbox, required_tool, parallel, allowed):
    written = grammar.for_calls(TOOLS, required_tool, parallel, format_of("qwen2_5"), "", MARKED.token_id)
    checked = grammar.check(written, sandbox)
    assert {count for count in range(3) if MARKED.accepts(checked, "\n".join([CALL] * count))} == allowed


@pytest.mark.parametrize(
    ("prompt", "separate", "allowed"),
    [
        ("", False, {"yes"}),
        ("", True, {"yes", "<think>\nHm\n</think>\n\nyes"}),
        ("<think>\n", True, {"Hm</think>yes", "</think>yes"}),
        ("<think>\n", False, {"</think>yes"}),
        ("<think>\n\n</think>\n\n", True, {"yes"}),
    ],
)
def test_model_may_think_before_a_constrained_answer(constrain, prompt, separate, allowed):
    checked = constrain("choices", ["yes"], "qwen3", prompt, separate_reasoning=separate)
    answers = ["yes", "<think>\nHm\n</think>\n\nyes", "Hm</think>yes", "</think>yes"]
    assert {answer for answer in answers if MARKED.accepts(checked, answer)} == allowed


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3", CALL),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("gemma4_v5", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'),
    ],
)
def test_constraint_with_tools_allows_a_call_or_an_answer(constrain, name, call):
    checked = constrain("json_schema", OWNER, name, tools=[*TOOLS, tool("register", OWNER)])
    assert MARKED.accepts(checked, call)
    assert MARKED.accepts(checked, '{"name": "weather", "code": "123", "colour": "red", "pet": {"kind": "cat"}}')
    assert not MARKED.accepts(checked, '{"name": "weather"}')


HARMONY_ANSWERS = {
    "bare": "yes",
    "final": "<|channel|>final<|message|>yes",
    "thought": "<|channel|>analysis<|message|>no<|end|><|start|>assistant<|channel|>final<|message|>yes",
    "rest of thought": "no<|end|><|start|>assistant<|channel|>final<|message|>yes",
    "new message": "<|start|>assistant<|channel|>final<|message|>yes",
    "call": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}',
    "template's call": ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}',
    "bad call": "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}",
    "bad final": "<|channel|>final<|message|>no",
    "only thought": "<|channel|>analysis<|message|>yes",
}


@pytest.mark.parametrize(
    ("prompt", "tools", "allowed"),
    [
        ("<|start|>assistant", [], {"final", "thought"}),
        ("<|start|>assistant", TOOLS, {"final", "thought", "call", "template's call"}),
        ("<|start|>user<|message|>Hi<|end|>", [], {"new message"}),
        ("<|start|>assistant<|channel|>analysis<|message|>So", [], {"rest of thought"}),
        ("<|start|>assistant<|channel|>final<|message|>So", [], {"bare"}),
    ],
)
def test_constraint_holds_in_harmonys_final_channel_alone(constrain, prompt, tools, allowed):
    checked = constrain("choices", ["yes"], "gptoss", prompt, tools=tools)
    assert {name for name, answer in HARMONY_ANSWERS.items() if MARKED.accepts(checked, answer)} == allowed


@pytest.mark.parametrize(
    ("prompt", "allowed"),
    [
        ("<|turn>model\n", {"yes", "<|channel>thought\nno<channel|>yes"}),
        ("<tool_response|><|channel>thought\n", {"no<channel|>yes"}),
        ("<|turn>model\n<|channel>thought\n<channel|>", {"yes"}),
    ],
)
def test_constraint_holds_after_gemmas_thought(constrain, prompt, allowed):
    checked = constrain("choices", ["yes"], "gemma4_v10", prompt)
    answers = ["yes", "no", "<|channel>thought\nno<channel|>yes", "no<channel|>yes", "<|channel>thought\nyes"]
    assert {answer for answer in answers if MARKED.accepts(checked, answer)} == allowed


def test_required_gemma_call_may_be_written_as_its_template_writes_it(sandbox):
    stop = {"type": "object", "properties": {"at": {"type": "number"}, "Note": {"type": ["string", "null"]}}}
    properties = {
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "by": {"enum": ["bus", "boat"]},
        "fast": {"anyOf": [{"type": "boolean"}, {"type": "string", "nullable": True}]},
    }
    tools = [tool("trip", {"$defs": {"stop": stop}, "properties": properties, "required": ["stops"]})]
    checked = grammar.check(grammar.for_calls(tools, None, True, format_of("gemma4_v5"), "", MARKED.token_id), sandbox)

    def is_allowed(**arguments):
        _, answer = written_by("gemma4_v5", [("trip", arguments)])
        return MARKED.accepts(checked, answer)

    assert is_allowed(stops=[{"at": -1.5, "Note": 'a "b"\n'}, {"Note": None}], by="boat", fast=True)
    assert is_allowed(stops=[{}], fast="very")
    assert not is_allowed(by="bus")
    assert not is_allowed(stops=[])
    assert not is_allowed(stops=[{}, {}, {}])
    assert not is_allowed(stops=[{"at": "noon"}])
    assert not is_allowed(stops=[{}], by="air")
    assert not is_allowed(stops=[{}], other=1)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ("json_schema", {"not": {"type": "null"}, "x-guidance": {"lenient": True}}, '"not"'),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ("json_schema", {"type": "string", "format": "colour"}, "colour"),
        ("json_schema", {"$ref": "#/$defs/missing"}, "missing"),
        ("json_schema", {"$ref": "other.json"}, "other.json"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json_schema", {"title": "x" * 200_000}, "limit is 131,072"),
        ("json_schema", '{"items":' * 70 + "{}" + "}" * 70, "nested over 64"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", r"[^\s\S]", "no answer can begin"),
        ("json_schema", {"$ref": "#"}, "no answer can begin"),
        ("regex", "", "regex is empty"),
        ("choices", [], "1 to 4096"),
        ("grammar", "root ::= (", "not valid GBNF"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', '"not"'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_enforced_is_refused_by_name(constrain, kind, value, message):
    with pytest.raises(InvalidArgument, match=message):
        constrain(kind, value)


def test_a_record_as_zod_writes_it_is_served(constrain):
    schema = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}}
    checked = constrain("json_schema", schema)
    assert [MARKED.accepts(checked, answer) for answer in ('{"a": 1}', '{"a": "b"}')] == [True, False]


def test_named_call_must_name_a_tool():
    with pytest.raises(InvalidArgument, match="'other', which is not a tool"):
        grammar.for_calls(TOOLS, "other", True, format_of("qwen3"), "", MARKED.token_id)


def test_union_with_a_required_tag_needs_no_discriminator(constrain):
    shapes = {name: {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]} for name in "ab"}
    checked = constrain("json_schema", {"$defs": shapes, "oneOf": [{"$ref": f"#/$defs/{name}"} for name in shapes]})
    assert [MARKED.accepts(checked, json.dumps({"kind": kind})) for kind in "abc"] == [True, True, False]


def test_rule_that_xml_arguments_cannot_keep_is_refused_by_name(sandbox):
    tools = [tool("search", {"type": "object", "minProperties": 1})]
    with pytest.raises(InvalidArgument, match="'search' has `minProperties`"):
        grammar.check(grammar.for_calls(tools, None, True, format_of("qwen3_coder"), "", MARKED.token_id), sandbox)


def strict(function):
    return function | {"function": function["function"] | {"strict": True}}


PAINT = strict(tool("paint", {"properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}))
OTHER_SPELLINGS = {
    "mistral_list": ['[TOOL_CALLS][{"name": "weather", "arguments": {"a": 1}}, @]'],
    "granite": ["<|tool_call|>[@]", "So. <tool_call> [@]"],
    "phi4_mini": ["<|tool_call|>[@]<|/tool_call|>", "functools[@]<|/tool_call|>", " [@]<|/tool_call|>"],
}


def strict_grammar(name, vocabulary):
    plan = grammar.for_strict_tools([*TOOLS, PAINT], True, format_of(name), prompt_of(name), vocabulary.token_id)
    return make_grammar(plan)


@pytest.mark.parametrize("has_tokens", [False, True], ids=["spelled", "tokens"])
@pytest.mark.parametrize("name", FAMILIES)
def test_strict_tool_is_held_to_its_schema_and_all_else_is_free(name, has_tokens):
    vocabulary = Vocabulary(sorted(format_of(name).markers)) if has_tokens else BYTES
    checked = strict_grammar(name, vocabulary)
    call = '{"name": "paint", "arguments": {"colour": "red"}}'
    answers = [each.replace("@", call) for each in OTHER_SPELLINGS.get(name, [])]
    if not answers:
        answers = [written_by(name, [("paint", {"colour": "red"})], "Hm.")[1]]
        assert vocabulary.accepts(checked, written_by(name, [("weather", {"days": "any", "other": [1]})])[1])
    if name == "llama3_1":
        answers += ["So.<|python_tag|>" + answers[0], answers[0].replace("{", '{"type": "function", ', 1)]
    if name in ("qwen3", "qwen3_5_think"):
        answers += [answers[0].replace("</think>", ""), answers[0] + "\nDone."]
    for answer in answers:
        assert vocabulary.accepts(checked, answer), answer
        assert not vocabulary.accepts(checked, answer.replace("red", "green")), answer
    text = '{"name": "Ann"} is <b>no</b> [call].'
    assert vocabulary.accepts(checked, "<|channel|>final<|message|>" + text if name == "gptoss" else text)


@pytest.mark.parametrize("vocabulary", [BYTES, MARKED], ids=["spelled", "tokens"])
@pytest.mark.parametrize("name", FAMILIES)
def test_no_answer_under_strict_tools_is_read_as_a_call_that_breaks_its_schema(name, vocabulary):
    format = format_of(name)
    checked = strict_grammar(name, vocabulary)
    bad = '{"name": "paint", "arguments": {"colour": 1}}'
    pieces = [*sorted(format.markers), "<tool_call>", "functools", "So", "\n", "[", "]", ",", ";", "thought", bad]
    pieces += [bad.replace("arguments", "parameters"), '{"parameters": {}, "name": "paint"}', '{"name": "x", "id": 1}']
    pieces += ['{"name": "other", "parameters": {}}', '{"name": "weather", "arguments": {}}', "paint", "[ARGS]{}"]
    pieces += ["call:paint{}", "<function=paint></function>", " to=functions.paint", "analysis", "{}"]
    start = LLMatcher(vocabulary.guided, checked, log_level=0)
    chance = random.Random(0)
    for _ in range(60):
        matcher = start.deep_copy()
        answer = ""
        for piece in chance.choices(pieces, k=8):
            tokens = vocabulary.tokenizer.encode(piece).ids
            if matcher.validate_tokens(tokens) == len(tokens) and matcher.consume_tokens(tokens):
                answer += piece
        _, _, calls = parse(format, answer, prompt_of(name), [*TOOLS, PAINT])
        assert "paint" not in [called for called, _ in calls], answer


def test_required_call_may_come_before_the_reasoning_is_closed():
    checked = make_grammar(grammar.for_calls(TOOLS, None, True, format_of("qwen3"), "<think>\n", MARKED.token_id))
    assert MARKED.accepts(checked, f"Hm.{CALL}")
    assert MARKED.accepts(checked, f"Hm.{CALL}\n</think>")
    assert not MARKED.accepts(checked, f"Hm.{CALL}".replace("city", "town"))

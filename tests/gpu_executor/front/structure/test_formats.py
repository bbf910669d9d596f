import json
from contextlib import nullcontext
from typing import get_args, get_type_hints

import pytest

from gpu_executor.front.service.settings import ExecutorSettings
from gpu_executor.front.structure.call_formats import CALL_FORMATS
from gpu_executor.front.structure.formats import check_effort, check_tools, find_format
from gpu_executor.front.structure.tools import read_tools
from loradock.errors import InvalidArgument
from tests.support.structure import TOOLS, format_of, prompt_of, template, tool


@pytest.mark.parametrize(
    ("name", "calls", "has_reasoning"),
    [
        ("qwen2_5", "hermes", False),
        ("qwen3", "hermes", True),
        ("qwen3_coder", "qwen_xml", False),
        ("qwen3_5_think", "qwen_xml", True),
        ("llama3_1", "llama", False),
        ("llama3_2", "llama", False),
        ("mistral_medium_3_5", "mistral", True),
        ("mistral_list", "mistral_list", False),
        ("granite", "granite", False),
        ("gptoss", "harmony", True),
        ("gemma4_v2", "gemma4", True),
        ("gemma4_v10", "gemma4", True),
        ("phi4_mini", "phi", False),
        ("gemma3", None, False),
        ("glm4moe", None, True),
        ("deepseek_r1_distill", None, True),
        ("llama3", None, False),
        ("smollm2", None, False),
    ],
)
def test_format_is_known_from_the_chat_template(name, calls, has_reasoning):
    format = format_of(name)
    assert (format.calls and format.calls.name) == calls
    assert format.has_reasoning == has_reasoning
    if calls:
        check_tools(format)


def test_flag_applies_only_where_the_template_shows_no_format():
    assert find_format("{{ tools }}", None, "llama", trusted=True).calls.name == "llama"
    assert find_format(template("qwen3"), None, "llama", trusted=True).calls.name == "hermes"


def test_flag_offers_exactly_the_formats_that_exist():
    choices = set(get_args(get_type_hints(ExecutorSettings)["response_format"]))
    assert choices == {"auto", *CALL_FORMATS}
    for choice in choices - {"auto"}:
        format = find_format("{{ tools }}", None, choice, trusted=True)
        assert (format.calls.name, format.has_tools) == (choice, True)


def test_tools_on_an_unknown_format_name_the_flag():
    with pytest.raises(InvalidArgument, match="--response-format names one of qwen_xml, hermes"):
        check_tools(find_format("{{ tools | tojson }}", None, "auto", trusted=True))


@pytest.mark.parametrize(
    "text",
    [
        None,
        template("smollm2"),
        template("gemma3"),
        "Use tools. {{ 'no tools }}' }} {# {{ tools }} #} {{ message.tools }}",
    ],
)
def test_tools_that_the_model_would_not_see_are_refused(text):
    with pytest.raises(InvalidArgument, match="never reads `tools`"):
        check_tools(find_format(text, None, "hermes", trusted=True))


def test_only_the_assistants_own_turn_opens_reasoning():
    assert format_of("qwen3_5_think").is_thinking(prompt_of("qwen3_5_think"))
    assert format_of("qwen3").is_thinking(prompt_of("qwen3") + "<think>\nSo far")
    assert not format_of("qwen3").is_thinking(prompt_of("qwen3"))
    assert format_of("qwen3").has_thought(prompt_of("qwen3", enable_thinking=False))


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("qwen3", {"none", "high"}),
        ("qwen3_5_think", {"none", "high"}),
        ("mistral_medium_3_5", {"none", "high"}),
        ("deepseek_r1_distill", {"high"}),
        ("qwen2_5", {"none"}),
        ("gptoss", {"high"}),
        ("gemma4_v10", {"none", "high"}),
    ],
)
@pytest.mark.parametrize("effort", ["none", "high"])
def test_an_effort_is_refused_where_the_model_would_do_the_opposite(name, served, effort):
    prompt = prompt_of(name, enable_thinking=effort != "none", reasoning_effort=effort)
    with nullcontext() if effort in served else pytest.raises(InvalidArgument, match="reasoning_effort"):
        check_effort(format_of(name), effort, prompt)


@pytest.mark.parametrize("effort", ["minimal", ["low"]])
def test_an_effort_that_gpt_oss_does_not_know_is_refused_with_those_that_it_does(effort):
    with pytest.raises(InvalidArgument, match="low or medium or high"):
        check_effort(format_of("gptoss"), effort, prompt_of("gptoss"))


def test_tools_come_back_as_they_were_given():
    assert json.dumps(read_tools([json.dumps(each) for each in TOOLS])) == json.dumps(TOOLS)


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["{"], r"tools\[0\] is not valid JSON"),
        (['{"a": NaN}'], "not valid JSON"),
        (['{"a": "\\ud800"}'], "not valid JSON"),
        (["[]"], "must be a JSON object"),
        (["[" * 100_000], "nested over 64"),
        (['{"a":' * 65 + "1" + "}" * 65], "nested over 64"),
        ([{"type": "web_search"}], '"type": "function"'),
        ([tool("a b")], "needs a name"),
        ([tool("a"), tool("a")], r"tools\[1\]: another tool is named 'a'"),
        ([tool("a", {"type": "string"})], "schema of an object"),
        ([tool(f"a{index}") for index in range(257)], "limit is 256"),
        ([tool("a", {"description": "x" * 300_000})], "limit is 262,144"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, message):
    with pytest.raises(InvalidArgument, match=message):
        read_tools([each if isinstance(each, str) else json.dumps(each) for each in tools])

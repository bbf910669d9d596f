"""The prompt holds all that was sent, under the published templates and under any other."""

import json
import random
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from gpu_executor.front.text.chat_template import ChatTemplate
from gpu_executor.front.text.dialects import in_dialect
from loradock.errors import InvalidArgument
from tests.support.chats import (
    NAMED,
    PUBLISHED,
    RandomChat,
    control_tokens_of,
    conversation_of,
    handling_of,
    ids_of,
    prompt_of,
    published,
    rendered,
)
from tests.support.front import Reader
from tests.support.structure import WEATHER, tool

# One of each kind of template among the families that are served. All others are tested under the mark `slow`.
USUAL = [
    *("gemma3", "gemma4_v10", "gptoss", "llama3_1", "mistral", "mistral_medium_3_5", "phi4_mini", "qwen2_5"),
    *("qwen3", "qwen3_5_think", "qwen3_coder", "qwen3_vl", "deepseekv3", "smolvlm"),
]
# Like Granite 3.3's, it shows tools and results, and of an answer only its text.
NO_CALLS = (
    "{# <|tool_call|> #}{{ tools | tojson if tools }}{% for message in messages %}"
    "<|start_of_role|>{{ message.role }}<|end_of_role|>{{ message.content }}<|end_of_text|>{% endfor %}"
)
LAST_ONLY = "Think about this: {{ messages[-1].content }}"


def message(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, content=""):
    return message("assistant", content, tool_calls=[{"id": "call00001", "name": "weather", "arguments": arguments}])


QUESTION = message("user", "Rain?")
RESULT = message("tool", "Dry.", tool_call_id="call00001")


def by_transformers(source, messages, tools=(), **variables):
    """Returns None if the template refuses the chat."""
    chat = conversation_of(messages, tools)
    try:
        prompts, _ = render_jinja_template(
            [chat.messages], chat.tools or None, None, source, add_generation_prompt=True, **NAMED, **variables
        )
    except Exception:
        return None
    return prompts[0]


def without_date(prompt):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}", "", prompt)


@pytest.mark.parametrize(
    "name", [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]
)
def test_every_text_is_in_the_prompt_once_and_a_chat_that_fits_is_not_recast(name):
    text = published(name)
    source = text.chat_template(False)
    reads_tools = ChatTemplate(source, NAMED, "auto").reads_tools
    for seed in range(30):
        chat = RandomChat(random.Random(seed), with_tools=reads_tools and seed % 2 == 0)
        prompt = prompt_of(text, chat.messages, chat.tools)
        theirs = by_transformers(source, chat.messages, chat.tools) or ""
        assert [word for word in chat.texts if word not in prompt] == [], seed
        # A few templates repeat a tool by themselves, such as by listing its name again.
        tools = json.dumps(chat.tools) if name.startswith(("muse", "olmo3")) else ""
        assert [word for word in chat.texts if prompt.count(word) > 1 and word not in tools] == [], seed
        sent = conversation_of(chat.messages, chat.tools)
        has_no_convention = in_dialect(source, sent.messages, sent.tools) == (sent.messages, sent.tools)
        if theirs and has_no_convention and all(word in theirs for word in [*chat.texts, *names_of_calls(sent)]):
            assert without_date(prompt) == without_date(theirs), seed
            assert ids_of(text, chat.messages, chat.tools) == text.tokenizer.encode(prompt, False), seed


def names_of_calls(chat):
    return [call["function"]["name"] for each in chat.messages for call in each.get("tool_calls", ())]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "qwen3_vl", "gemma3", "mistral", "gptoss"])
def test_instructions_are_joined_where_a_template_shows_only_the_first(name):
    text = published(name)
    sent = [message("system", "One."), message("developer", "Two."), QUESTION, message("system", "Three.")]
    joined = [message("system", "One.\n\nTwo.\n\nThree."), QUESTION]
    assert without_date(prompt_of(text, sent)) == without_date(by_transformers(text.chat_template(False), joined))


def test_turns_of_one_role_are_merged_where_roles_must_alternate():
    text = published("gemma3")
    sent = [message("assistant", "Hello."), message("user", "One."), message("user", "Two.")]
    merged = [message("user"), sent[0], message("user", "One.\n\nTwo.")]
    assert prompt_of(text, sent) == by_transformers(text.chat_template(False), merged)


def test_calls_that_a_template_drops_are_written_as_its_model_writes_them():
    text = handling_of(NO_CALLS)
    chat = [QUESTION, calling('{"city": "<|tool_call|>"}'), RESULT]
    call = '<|tool_call|>[{"name": "weather", "arguments": {"city": "<|tool_call|>"}}]'
    assert f"assistant<|end_of_role|>{call}<|end_of_text|><|start_of_role|>tool<|end_of_role|>Dry." in prompt_of(
        text, chat, [WEATHER]
    )
    assert control_tokens_of(text, chat, [WEATHER]).count("<|tool_call|>") == 1


def test_a_call_without_arguments_is_not_mistaken_for_its_tool():
    assert prompt_of(handling_of(NO_CALLS), [QUESTION, calling("{}"), RESULT], [WEATHER]).count("weather") == 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "gptoss", "mistral_medium_3_5"])
@pytest.mark.parametrize(
    "answer",
    [
        "First, </think> ends it. Second, so does </think>, again.",
        "First <|channel>x<channel|> second <|channel>unfinished, again.",
        "First <|channel|>final<|message|> second [/THINK] again.",
        "<tool_call>First, second, and again.",
        "The format is:\n```\n<think>\nthoughts\n</think>\n```\nThen comes the answer.",
        "The closing tag is </think>\nThen comes the answer.",
    ],
)
def test_an_earlier_answer_that_mentions_markers_is_shown_whole(name, answer):
    text = published(name)
    chat = [QUESTION, message("assistant", answer), QUESTION]
    assert answer in prompt_of(text, chat)
    plain = [QUESTION, message("assistant", "No."), QUESTION]
    assert control_tokens_of(text, chat) == control_tokens_of(text, plain)


def test_an_earlier_answer_whose_reasoning_is_sent_apart_is_shown_whole():
    answer = "It ends with this line:\n</think>\nThen comes the answer."
    chat = [QUESTION, message("assistant", answer, reasoning="Hm."), QUESTION]
    assert answer in prompt_of(published("deepseek_r1_distill"), chat)


@pytest.mark.parametrize(
    "answer", ["<think>Hm.</think>No.", "Hm.\n</think>\n\nNo.", "Hm.</think>No.", "Hm. It is 42</think>\nNo."]
)
def test_reasoning_within_an_earlier_answer_is_left_to_the_template(answer):
    text = published("qwen3")
    chat = [QUESTION, message("assistant", answer), QUESTION]
    assert prompt_of(text, chat) == by_transformers(text.chat_template(False), chat)
    assert "Hm." not in prompt_of(text, chat)


def test_a_switch_that_the_template_takes_out_of_a_text_is_no_loss():
    text = handling_of(
        "{{ 'off: ' if '/no_think' in messages[0].content }}{{ messages[0].content | replace('/no_think', '') }}"
    )
    assert prompt_of(text, [message("user", "Rain? /no_think Say.")]) == "off: Rain?  Say."


def test_names_are_shown_where_they_tell_speakers_apart():
    text = published("qwen3")
    ann, bob = message("user", "Rain?", name="Ann"), message("user", "Snow?", name="Bob")
    assert re.search(r"Ann: Rain\?.*Bob: Snow\?", prompt_of(text, [ann, bob]), re.DOTALL)
    assert prompt_of(text, [ann]) == by_transformers(text.chat_template(False), [ann])


@pytest.mark.parametrize(
    ("source", "messages", "tools", "part"),
    [
        (LAST_ONLY, [QUESTION, message("assistant", "No."), message("user", "Why?")], [], "role user"),
        # The template's own words do not stand in for a message.
        ("{{ 'about' if messages | length > 9 else messages }}", [message("critic", "about")] * 10, [], "role critic"),
        ("{{ messages[-20:] }}", [QUESTION, message("assistant", "No.")] * 11, [], "role user"),
        ("{{ messages[0].content[:20] }}", [message("user", "A question that is cut short.")], [], "role user"),
        (PUBLISHED["qwen3"].read_text(), [message("critic", "Too long."), QUESTION], [], "role critic"),
        ("{{ tools[0] }}{{ messages }}", [QUESTION], [WEATHER, tool("other")], "tool other"),
    ],
    ids=["last only", "own words", "window", "cut", "role", "tool"],
)
async def test_a_chat_of_which_a_part_would_be_missing_is_refused(source, messages, tools, part):
    reader = Reader(handling_of(source), max_model_len=10_000)
    with pytest.raises(InvalidArgument, match=f"leaves out .*{part}") as refusal:
        await reader.chat(messages, tools=map(json.dumps, tools))
    reader.sandboxes.close()
    assert refusal.value.reason == "BAD_CHAT"


def test_a_continued_message_is_not_moved_and_loses_no_call():
    text = published("qwen3_5_think")
    chat = [message("system", "One."), message("system", "Two."), QUESTION, message("assistant", "It is")]
    assert re.search(r"One\.\n\nTwo\..*It is$", prompt_of(text, chat, continue_final_message=True), re.DOTALL)
    assert "Oslo" in prompt_of(text, [QUESTION, calling('{"city": "Oslo"}', "Wait")], continue_final_message=True)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3"])
@pytest.mark.parametrize("start", ["<think>\n\n</think>\n\n", "<think>\nHm.\n</think>\n\nIt is"])
def test_a_continued_message_keeps_its_reasoning(name, start):
    chat = [QUESTION, message("assistant", start)]
    assert prompt_of(published(name), chat, continue_final_message=True).endswith(start)


def test_a_chat_that_fits_is_rendered_once(monkeypatch):
    text = published("gemma4_v10")
    chat = [message("system", "Be brief."), *[QUESTION, calling('{"city": "Oslo"}'), RESULT] * 20]
    rendered(text, chat, [WEATHER])
    renders = []
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *arguments: renders.append(1) or render(*arguments))
    rendered(text, chat, [WEATHER])
    assert len(renders) == 1


ADDRESS = {"type": "object", "properties": {"street": {"type": "string"}}, "required": ["street"]}


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss"])
def test_a_reference_is_shown_as_the_schema_that_it_points_at(name):
    text = published(name)
    referring = {"type": "object", "properties": {"to": {"$ref": "#/$defs/Address"}}, "$defs": {"Address": ADDRESS}}
    written_out = tool("ship", {"type": "object", "properties": {"to": ADDRESS}})
    expected = by_transformers(text.chat_template(True), [QUESTION], [written_out])
    assert without_date(prompt_of(text, [QUESTION], [tool("ship", referring)])) == without_date(expected)


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss"])
def test_references_that_recur_or_multiply_are_shown_at_a_bounded_length(name):
    def pair(target, n):
        reference = {"$ref": f"#/$defs/{target}"}
        return {"type": "object", "properties": {f"left{n}x": reference, f"right{n}x": reference}}

    definitions = {f"D{n}": pair(f"D{(n + 1) % 40}", n) for n in range(40)}
    parameters = pair("D0", "") | {"$defs": definitions}
    prompt = prompt_of(published(name), [QUESTION], [tool("grow", parameters)])
    assert all(f"right{n}x" in prompt for n in range(40))
    assert len(prompt) < 12 * len(json.dumps(parameters))


@pytest.mark.parametrize("field", ["description", "type"])
@pytest.mark.parametrize("is_nested", [False, True], ids=["flat", "nested"])
def test_a_field_that_is_named_like_a_keyword_is_shown(field, is_nested):
    parameters = {"type": "object", "properties": {field: {"type": "string", "description": "What went wrong."}}}
    tools = [tool("report", {"type": "object", "properties": {"issue": parameters}} if is_nested else parameters)]
    first, later = published("gemma4_v2"), published("gemma4_v10")
    assert "What went wrong." not in by_transformers(first.chat_template(True), [QUESTION], tools)
    assert prompt_of(first, [QUESTION], tools).count("What went wrong.") == 1
    assert "JSON Schema" not in prompt_of(later, [QUESTION], tools)


@pytest.mark.parametrize("rest", ["", "Be brief.", "\nBe brief."])
def test_a_system_message_that_starts_with_gemmas_think_token_turns_thinking_on(rest):
    text = published("gemma4_v10")
    ids = ids_of(text, [message("system", f"<|think|>{rest}"), QUESTION])
    expected = by_transformers(text.chat_template(False), [message("system", rest), QUESTION], enable_thinking=True)
    assert ids == text.tokenizer.encode(expected, False)


@pytest.mark.parametrize(
    ("first", "variables"),
    [
        (message("user", "<|think|>"), {}),
        (message("system", "1<|think|>"), {}),
        (message("system", "Never write <|think|>"), {}),
        (message("system", "<|think|>"), {"enable_thinking": False}),
    ],
)
def test_gemmas_think_token_is_text_anywhere_else(first, variables):
    assert "<|think|>" not in control_tokens_of(published("gemma4_v10"), [first, QUESTION], variables=variables)


@pytest.mark.parametrize(
    ("name", "effort", "own"),
    [
        ("gptoss", "minimal", {"reasoning_effort": "low"}),
        ("gptoss", "xhigh", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "none", {"reasoning_effort": "none"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "medium", {"reasoning_effort": "medium"}),
        ("glm5_2", "low", {"reasoning_effort": "high"}),
        ("deepseekv4_1_flash", "none", {}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_super", "medium", {}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
    ],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_has(name, effort, own):
    text = published(name)
    switch = {"enable_thinking": effort != "none"}
    prompt = prompt_of(text, [QUESTION], variables={"reasoning_effort": effort, **switch})
    assert without_date(prompt) == without_date(by_transformers(text.chat_template(False), [QUESTION], **switch, **own))


def test_an_effort_reaches_a_switch_of_another_name_and_a_level_that_has_no_name():
    text = handling_of("{{ messages[0].content }} {{ thinking is true }} {{ 1 if reasoning_effort == 'low' else 2 }}")
    assert (
        prompt_of(text, [QUESTION], variables={"reasoning_effort": "high", "enable_thinking": True}) == "Rain? True 2"
    )


async def test_gpt_oss_is_served_with_an_effort_that_it_has_no_word_for():
    text = published("gptoss")
    ids = await Reader(text, max_model_len=10_000).chat([QUESTION], template_kwargs='{"reasoning_effort": "minimal"}')
    assert "Reasoning: low" in text.tokenizer.decode(ids)

"""/v1/decisions through OpenAI's SDK, against transformers with PEFT. The texts are model-written."""

import json

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from loradock_gateway.decisions.request import DecisionsBody
from testkit.clients import Gateway
from testkit.models import Reference

TICKET = "I was charged twice, and nobody answers my letters. Please send the money back."
PREDICATE = {"type": "predicate", "name": "angry", "instructions": "Angry?"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


def choice(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


def arguments(input=TICKET, questions=(PREDICATE,)):
    return DecisionsBody.parse(json.dumps({"model": "a", "input": input, "questions": questions}).encode()).arguments()


@pytest.fixture(scope="module")
def gateway(served):
    with Gateway(served.address) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def api(gateway, served):
    with gateway.openai(served.key) as api:
        api._strict_response_validation = True
        yield api


@pytest.fixture(scope="module")
def reference(tiny_llama, tiny_adapters):
    """Returns the probabilities of the labels as answers to a question about the ticket."""
    model, tokenizer = Reference(tiny_llama, tiny_adapters["a"]), AutoTokenizer.from_pretrained(tiny_llama)

    def reference(text, labels):
        chat = [{"role": "user", "content": content} for content in (TICKET, text)]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        spelt = [tokenizer.encode(f" {label}") for label in labels]
        found = np.exp([float(model.prompt_logprobs(prompt + ids)[-len(ids) :].sum()) for ids in spelt])
        return (found / found.sum()).tolist()

    return reference


def test_each_kind_of_question_gets_the_models_own_probabilities_from_one_prefill(api, served, reference):
    teams = choice("a", "b") | {"choices": [{"value": "a", "description": "Bills"}, {"value": "b"}]}
    levels = {"type": "score", "instructions": "How bad?", "levels": [{"label": label} for label in "xyz"]}
    reply = api.decisions.create(
        model="a", input=TICKET, questions=[PREDICATE, teams, levels], extra_body={"cache_salt": "decisions"}
    )
    angry, team, level = reply.answers
    request = "\n\nAnswer with exactly one of the options, and nothing else."

    expected = reference("Angry?\n\nAnswer with exactly one word, Yes or No.", ["Yes", "No"])
    assert (angry.name, angry.probability) == ("angry", pytest.approx(expected[0], rel=0.01))

    expected = reference(f"Which?\n\nOptions:\n- a: Bills\n- b{request}", "ab")
    assert {one.value: one.probability for one in team.probabilities} == pytest.approx(
        dict(zip("ab", expected, strict=True)), abs=1e-3
    )
    assert (team.name, team.choice) == (None, "ab"[np.argmax(expected)])
    assert team.confidence == pytest.approx(max(expected), abs=1e-3)

    expected = reference(f"How bad?\n\nOptions, from the lowest level to the highest:\n- x\n- y\n- z{request}", "xyz")
    assert [(one.value, one.label) for one in level.probabilities] == list(enumerate("xyz"))
    assert level.score == pytest.approx(expected[1] + 2 * expected[2], abs=1e-3)

    assert reply.usage.input_tokens_details.cached_tokens >= 2 * (len(TICKET) // 16 * 16)
    assert (reply.adapter_version, reply.system_fingerprint) == (1, served.client.resolve("a@1").digest)


@pytest.mark.parametrize(
    "values, labels, listed",
    [
        ([True, False], ["true", "false"], "- true\n- false"),
        ([" a", "b\n"], ["a", "b"], "- a\n- b"),
        (["true", True], ["1", "2"], '1. "true"\n2. true'),
        (["a", "a "], ["1", "2"], '1. "a"\n2. "a "'),
        (["", "b"], ["1", "2"], '1. ""\n2. "b"'),
        (["a\n- c", "b"], ["1", "2"], '1. "a\\n- c"\n2. "b"'),
        (["a" * 257, "b"], ["1", "2"], f'1. "{"a" * 257}"\n2. "b"'),
    ],
    ids=["booleans", "spaces", "types", "only spaces", "empty", "lines", "long"],
)
def test_values_are_their_own_labels_where_they_can_be_and_come_back_unchanged(api, reference, values, labels, listed):
    ((text, found),) = arguments(questions=[choice(*values)])["questions"]
    assert found == labels and f"\n{listed}\n" in text
    (answer,) = api.decisions.create(model="a", input=TICKET, questions=[choice(*values)]).answers
    expected = reference(text, labels)
    assert [one.value for one in answer.probabilities] == values
    assert [one.probability for one in answer.probabilities] == pytest.approx(expected, abs=1e-3)
    assert answer.choice == values[np.argmax(expected)]


def test_items_become_the_messages_of_a_chat():
    order = {"type": "input_json", "data": {"item": "café", "paid": None}}
    items = [
        {"role": "developer", "content": "Be fair."},
        {"role": "user", "content": [{"type": "input_text", "text": "See:"}, order]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": "{}", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "1", "output": "found"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "a.txt"}]},
    ]
    found = arguments(items, [PREDICATE | {"instructions": [order]}])
    assert [(message["role"], message["content"]) for message in found["prompt"]] == [
        ("system", "Be fair."),
        ("user", 'See:\n{"item": "café", "paid": null}'),
        ("assistant", "No."),
        ("tool", "found"),
        ("tool", "a.txt"),
    ]
    assert found["prompt"][2]["tool_calls"] == [
        {"id": "1", "name": "find", "arguments": "{}"},
        {"id": "2", "name": "shell", "arguments": '{"input": "ls"}'},
    ]
    assert found["questions"][0][0].startswith('{"item": "café", "paid": null}\n')


def test_the_base_model_answers_about_a_list_of_messages(api):
    messages = [{"role": "user", "content": [{"type": "input_json", "data": [{"a": 1}]}]}]
    hints = {"prompt_cache_key": "k", "prompt_cache_options": {"mode": "implicit"}, "safety_identifier": "me"}
    (answer,) = api.decisions.create(model="tiny-llama", input=messages, questions=[PREDICATE], **hints).answers
    assert 0 <= answer.probability <= 1


@pytest.mark.parametrize(
    "changes, param, words",
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, None, "reads no images"),
        ({"questions": [PREDICATE | {"instructions": [IMAGE]}]}, "questions[0].instructions[0].type", "input_text"),
        ({"input": [{"type": "function_call_output", "call_id": "7", "output": "x"}]}, "input", "'7'"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "custom_tool_call"),
        ({"input": []}, "input", "empty"),
        ({"questions": []}, "questions", "at least 1"),
        ({"questions": [PREDICATE] * 401}, "questions", "400"),
        ({"questions": [PREDICATE | {"type": "other"}]}, "questions[0]", "predicate"),
        ({"questions": [choice("a")]}, "questions[0].choices", "at least 2"),
        ({"questions": [choice("a", "a")]}, "questions[0].choices", "of its own"),
        ({"questions": [choice("a", 1)]}, "questions[0].choices[1].value", "boolean"),
        ({"questions": [choice(*map(str, range(255)))] * 9}, "questions", "2,048"),
        ({"extra_body": {"temperature": 0}}, "temperature", "Unsupported"),
    ],
)
def test_a_refusal_says_what_is_wrong(api, changes, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        api.decisions.create(**{"model": "a", "input": TICKET, "questions": [PREDICATE]} | changes)
    assert caught.value.param == param and words in caught.value.body["message"]


def test_another_tenants_adapter_is_not_found(gateway, served):
    with gateway.openai(served.other_key) as other, pytest.raises(openai.NotFoundError):
        other.decisions.create(model="a", input=TICKET, questions=[PREDICATE])

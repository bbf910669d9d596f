"""No body costs much to refuse, and none is the gateway's own failure."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock_gateway.decisions.request import DecisionsBody
from loradock_gateway.errors import ApiError
from loradock_gateway.requests import ChatBody, CompletionBody
from loradock_gateway.responses.request import ResponsesBody
from loradock_gateway.scoring.request import PoolingBody, RerankBody, ScoreBody
from loradock_gateway.vllm_routes import DetokenizeBody, LoadBody, TokenizeBody, UnloadBody

USER = {"role": "user", "content": "x"}
SCORING_BODIES = [PoolingBody, ScoreBody, RerankBody, DecisionsBody]
UNKNOWN = {f"k{n}": 1 for n in range(4000)}


def refusal(shape, **fields):
    with pytest.raises(ApiError) as caught:
        shape.parse(json.dumps({"model": "a", **fields}).encode())
    return caught.value


@pytest.mark.parametrize(
    "shape, fields, param",
    [
        (CompletionBody, {"prompt": [1] * 200_000 + [-100]}, "prompt[200000]"),
        (CompletionBody, {"prompt": [-100] * 200_000}, "prompt[0]"),
        (CompletionBody, {"prompt": [[-100] * 100] * 2000}, "prompt[0][0]"),
        (CompletionBody, {"prompt": "x", "stop": [1] * 4000}, "stop[0]"),
        (CompletionBody, {"prompt": "x", "logit_bias": dict.fromkeys(range(5000), "x")}, "logit_bias"),
        (ChatBody, {"messages": [USER | UNKNOWN] * 3}, "messages[0].k0"),
        (ChatBody, {"messages": [USER] * 5000}, "messages"),
        (ResponsesBody, {"input": [{"role": "user", "content": [1] * 4000}] * 3}, "input[0].content[0]"),
        (DetokenizeBody, {"tokens": [-100] * 200_000}, "tokens[0]"),
    ],
)
def test_a_long_bad_body_is_refused_for_one_problem(shape, fields, param):
    error = refusal(shape, **fields)
    assert error.body["error"]["param"] == param
    assert error.__cause__.error_count() == 1


def schemas(node):
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from schemas(child)


@pytest.mark.parametrize(
    "shape",
    [CompletionBody, ChatBody, ResponsesBody, TokenizeBody, DetokenizeBody, LoadBody, UnloadBody, *SCORING_BODIES],
)
def test_no_list_goes_on_after_a_bad_item_and_no_union_tries_every_alternative(shape):
    found = list(schemas(shape.__pydantic_core_schema__))
    assert any(schema.get("type") == "model" for schema in found)
    for schema in found:
        assert schema.get("type") != "union"
        assert schema.get("type") != "list" or schema.get("fail_fast")


def test_the_number_of_containers_has_a_limit():
    assert "32,768" in str(refusal(CompletionBody, prompt="x", metadata=[[]] * 40_000))
    assert CompletionBody.parse(json.dumps({"model": "a", "prompt": "[{" * 40_000}).encode())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text('[]{}"\\é\n'))
def test_depth_has_a_limit_that_no_text_moves(text):
    deepest = json.loads("[" * 127 + "]" * 127)
    assert CompletionBody.parse(json.dumps({"model": "a", "prompt": text, "metadata": deepest}).encode()).prompt == text
    assert "128 deep" in str(refusal(CompletionBody, prompt=text, metadata=[deepest]))


WORDS = st.sampled_from(
    ["type", "role", "content", "text", "name", "function", "json", "schema", "json_schema", "format", "user", "\ud800"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize(
    "shape, least",
    [(CompletionBody, {"prompt": "x"}), (ChatBody, {"messages": [USER]}), (ResponsesBody, {"input": "x"})],
)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_value_of_any_field_is_taken_or_refused(shape, least, data):
    fields = {"model": "a", **least, data.draw(st.sampled_from(sorted(shape.model_fields))): data.draw(VALUES)}
    with suppress(ApiError):
        body = shape.parse(json.dumps(fields).encode())
        assert body.prompts()
        assert body.arguments()["default_temperature"] == 1

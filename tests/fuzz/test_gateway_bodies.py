"""Every body that the gateway takes, up to the gRPC request that it becomes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loradock.client.calls import Call
from loradock.client.executor_methods import ExecutorMethods
from loradock.client.scoring_methods import ScoringMethods
from loradock.errors import InvalidArgument
from loradock_gateway.anthropic.request import MessagesBody
from loradock_gateway.decisions.request import DecisionsBody
from loradock_gateway.errors import ApiError
from loradock_gateway.requests import ChatBody, CompletionBody, GenerationBody
from loradock_gateway.responses.request import ResponsesBody
from loradock_gateway.scoring.request import ClassifyBody, EmbeddingsBody, PoolingBody, RerankBody, ScoreBody
from loradock_gateway.vllm_routes import DetokenizeBody, LoadBody, TokenizeBody, UnloadBody
from tests.support.fuzzing import changed, dumps, fuzz, json_files, result_or_refusal

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA, "strict": True}
CALL = {"name": "add", "arguments": '{"a": 1}'}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Add."}], "name": "me"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
]
SAMPLING = {"model": "a", "temperature": 0.5, "seed": 1, "stop": ["."], "logit_bias": {"1": 2}, "top_k": 3, "user": "u"}
TRAINING = {"prompt_logprobs": 1, "allowed_token_ids": [1], "bad_words": ["x"], "cache_salt": "v1", "priority": -1}
TRAINING |= {"truncate_prompt_tokens": 2, "logprobs_mode": "processed_logprobs"}
SCORING = {"model": "a", "truncate_prompt_tokens": -1, "use_activation": False, "priority": 1, "cache_salt": "v1"}
PARTS = [{"type": "input_text", "text": "Add."}, {"type": "input_json", "data": {"a": [1]}}]
BODIES = {
    CompletionBody: SAMPLING
    | {"prompt": [[1, 2], [3]], "n": 2, "logprobs": 1, "echo": True, "max_tokens": 4}
    | TRAINING,
    ChatBody: SAMPLING
    | {
        "messages": MESSAGES,
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": False},
        "stream_options": {"include_usage": True},
    },
    ResponsesBody: {
        "model": "a",
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Add."}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "function", "name": "add"},
        "text": {"format": {"type": "json_schema", "name": "sum", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    MessagesBody: {
        "model": "a",
        "max_tokens": 4,
        "system": "Be brief.",
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
        ],
        "tools": [{"name": "add", "input_schema": SCHEMA}, {"type": "bash_20250124"}],
        "tool_choice": {"type": "tool", "name": "add"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "stop_sequences": ["."],
    },
    EmbeddingsBody: SCORING
    | {"input": ["a", "b"], "dimensions": 2, "encoding_format": "base64", "embed_dtype": "float16", "instruction": "x"},
    ClassifyBody: SCORING | {"messages": [MESSAGES], "chat_template_kwargs": {"a": 1}, "prompt_name": "query"},
    PoolingBody: SCORING | {"input": [[1, 2], [3]], "task": "embed", "add_special_tokens": False},
    ScoreBody: SCORING | {"queries": ["a", "b"], "documents": ["c", "d"]},
    RerankBody: SCORING | {"query": "a", "documents": ["c", "d"], "top_n": 1},
    DecisionsBody: {
        "model": "a",
        "input": [
            {"role": "user", "content": PARTS},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "a.txt"},
        ],
        "questions": [
            {"type": "predicate", "instructions": PARTS, "name": "n"},
            {"type": "choice", "instructions": "?", "choices": [{"value": True}, {"value": "b", "description": "B"}]},
            {"type": "score", "instructions": "?", "levels": [{"label": "low"}, {"label": "high"}]},
        ],
    },
    TokenizeBody: {"model": "a", "messages": MESSAGES, "add_special_tokens": True},
    DetokenizeBody: {"model": "a", "tokens": [1, 2]},
    LoadBody: {"lora_name": "a", "lora_path": "s3://bucket/a"},
    UnloadBody: {"lora_name": "a", "lora_int_id": 1},
}
SCORING_METHODS = {
    ClassifyBody: ScoringMethods.classify,
    ScoreBody: ScoringMethods.rerank,
    RerankBody: ScoringMethods.rerank,
    DecisionsBody: ScoringMethods.choose,
}


def read(shape, content):
    body = shape.parse(content)
    if isinstance(body, GenerationBody | MessagesBody):
        for prompt in body.prompts():
            assert isinstance(ExecutorMethods.generate.body(None, prompt, **body.arguments()), Call)
    elif isinstance(body, EmbeddingsBody):
        body.vector_format()
        assert isinstance(
            ScoringMethods.embed.body(None, adapter="a", **body.arguments() | body.embed_arguments()), Call
        )
    elif method := SCORING_METHODS.get(shape):
        assert isinstance(method.body(None, adapter="a", **body.arguments()), Call)


@pytest.mark.parametrize("shape", BODIES)
def test_the_bodies_that_are_changed_below_are_valid(shape):
    read(shape, dumps(BODIES[shape]))


@pytest.mark.parametrize("shape", BODIES)
@fuzz
@given(data=st.data())
def test_a_body_is_refused_or_becomes_a_request(shape, data):
    valid = BODIES[shape]
    content = data.draw(changed(valid).map(lambda body: dumps(body, depth=100)) | json_files(valid))
    with result_or_refusal((ApiError, InvalidArgument)):
        read(shape, content)

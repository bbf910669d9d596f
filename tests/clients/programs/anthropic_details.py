"""Anthropic's SDK against a real model: python anthropic_details.py URL MODEL. It prints what it got, as JSON."""

import json
import sys

import anthropic

url, model = sys.argv[1:]
messages = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0).messages
greedy = {"max_tokens": 60, "extra_body": {"temperature": 0}}
schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
request = {
    "model": "agent",
    "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
    "tools": [{"name": "weather", "input_schema": schema | {"additionalProperties": False}}],
    "tool_choice": {"type": "tool", "name": "weather"},
}
with messages.stream(**request, **greedy) as stream:
    pieces = [event.partial_json for event in stream if event.type == "input_json"]
    called = stream.get_final_message()
question = [{"role": "user", "content": "What is the capital of France?"}]
stopped = messages.create(model=model, messages=question, stop_sequences=["Paris"], **greedy)
try:
    messages.create(model="unknown", messages=question, stream=True, **greedy)
except anthropic.NotFoundError as error:
    refusal = error.body["error"]["type"]
found = {
    "pieces": pieces,
    "call": [called.stop_reason, called.content[-1].input],
    "tokens": [
        messages.count_tokens(**request).input_tokens,
        called.usage.input_tokens,
        called.usage.cache_read_input_tokens,
    ],
    "stop": [stopped.stop_reason, stopped.stop_sequence],
    "refusal": refusal,
}
print(json.dumps(found))

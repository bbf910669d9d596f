"""LiteLLM against a gateway: python with_litellm.py BASE_URL MODEL. It prints what it got, as JSON."""

import json
import sys
from typing import Literal

import litellm
from pydantic import BaseModel

litellm.telemetry = False
litellm.suppress_debug_info = True

base_url, model = sys.argv[1:]
question = [{"role": "user", "content": "What is the capital of France?"}]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


tools = [{"type": "function", "function": {"name": "weather", "parameters": Place.model_json_schema()}}]


def use(provider):
    def complete(name, messages, max_tokens=8, **options):
        return litellm.completion(
            f"{provider}/{name}", messages, api_base=base_url, temperature=0, max_tokens=max_tokens, **options
        )

    def overflows():
        try:
            complete(model, [{"role": "user", "content": "word " * 2000}])
        except litellm.ContextWindowExceededError:
            return True
        return False

    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    named = {"type": "function", "function": {"name": "weather"}}
    called = complete("agent", history, 60, tools=tools, tool_choice=named).choices[0].message
    (call,) = called.tool_calls
    history += [called, {"role": "tool", "tool_call_id": call.id, "name": "weather", "content": "Heavy snow"}]
    return {
        "answer": complete(model, question).choices[0].message.content,
        "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in complete(model, question, stream=True)),
        "parsed": json.loads(complete(model, question, 40, response_format=Place).choices[0].message.content),
        "call": [call.function.name, json.loads(call.function.arguments)],
        "after_call": complete("agent", history, tools=tools).choices[0].message.content,
        "overflows": overflows(),
    }


print(json.dumps({provider: use(provider) for provider in ("openai", "hosted_vllm")}))

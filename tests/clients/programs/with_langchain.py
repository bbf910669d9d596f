"""LangChain against a gateway: python with_langchain.py BASE_URL MODEL. It prints what it got, as JSON."""

import json
import sys
from typing import Literal

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

base_url, model = sys.argv[1:]
options = {"base_url": base_url, "temperature": 0, "max_retries": 0}
question = "What is the capital of France?"


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


@tool
def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return "Heavy snow"


def overflows(chat):
    try:
        chat.invoke("word " * 2000)
    except ContextOverflowError:
        return True
    return False


def use(**api):
    brief = ChatOpenAI(model=model, max_tokens=8, **options, **api)
    chat = ChatOpenAI(model=model, max_tokens=40, **options, **api)
    agent = ChatOpenAI(model="agent", max_tokens=60, **options, **api)
    history = [HumanMessage("What is the weather in Paris?")]
    called = agent.bind_tools([weather], tool_choice="weather").invoke(history)
    history += [called, weather.invoke(called.tool_calls[0])]
    return {
        "answer": brief.invoke(question).text,
        "streamed": "".join(chunk.text for chunk in brief.stream(question)),
        "parsed": chat.with_structured_output(Capital).invoke(question).model_dump(),
        "call": [called.tool_calls[0]["name"], called.tool_calls[0]["args"]],
        "after_call": agent.bind_tools([weather]).invoke(history).text,
        "overflows": overflows(chat),
    }


completer = OpenAI(model=model, max_tokens=1, **options)
prompts = ["The capital of France is", "Once upon a"]
found = {
    "chat": use(),
    "responses": use(use_responses_api=True),
    "batch": completer.batch(prompts),
    "one_by_one": [completer.invoke(prompt) for prompt in prompts],
}
print(json.dumps(found))

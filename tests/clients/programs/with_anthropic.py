"""A tool round trip with Anthropic's SDK: python with_anthropic.py URL whole|stream. It prints the last answer."""

import sys

import anthropic


@anthropic.beta_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Heavy snow in {city}"


url, mode = sys.argv[1:]
runner = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0).beta.messages.tool_runner(
    model="agent",
    max_tokens=2048,
    thinking={"type": "enabled", "budget_tokens": 1024},
    tools=[weather],
    messages=[{"role": "user", "content": "What is the weather in Paris?"}],
    stream=mode == "stream",
)
print(runner.until_done().content[-1].text)

"""A tool round trip with OpenAI's Agents SDK: python with_openai_agents.py URL whole|stream|previous."""

import asyncio
import os
import sys

from agents import Agent, Runner, function_tool

url, mode = sys.argv[1:]
os.environ["OPENAI_BASE_URL"] = f"{url}/v1"


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Heavy snow in {city}"


async def main():
    agent = Agent(name="forecaster", model="agent", tools=[weather])
    question = "What is the weather in Paris?"
    if mode == "stream":
        result = Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, question, auto_previous_response_id=mode == "previous")
    print(result.final_output)


asyncio.run(main())

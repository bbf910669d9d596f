"""A tool round trip with pydantic-ai: python with_pydantic_ai.py URL whole|stream|chat-stream."""

import asyncio
import os
import sys

from pydantic_ai import Agent

url, mode = sys.argv[1:]
os.environ["OPENAI_BASE_URL"] = f"{url}/v1"


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Heavy snow in {city}"


async def read_events(context, events):
    async for _ in events:
        pass


agent = Agent("openai-chat:agent" if mode.startswith("chat") else "openai:agent", tools=[weather])
handler = read_events if mode.endswith("stream") else None
print(asyncio.run(agent.run("What is the weather in Paris?", event_stream_handler=handler)).output)

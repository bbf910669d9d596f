"""Uploads an adapter and uses it, blocking and with asyncio.

python examples/clients/quickstart.py [ADAPTER_FOLDER]
"""

import asyncio
import os
import sys
from pathlib import Path

from loradock.client import AsyncClient, Client
from loradock.errors import NotFound

ADDRESS = os.environ.get("LORADOCK_ADDRESS", "127.0.0.1:50051")
STORE_ADDRESS = os.environ.get("LORADOCK_STORE_ADDRESS")
API_KEY = os.environ.get("LORADOCK_API_KEY")
SOURCE = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1] / "adapters" / "pirate"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]

with Client(ADDRESS, STORE_ADDRESS, API_KEY) as client:
    version = client.upload("example", SOURCE).version
    print(f"Uploaded {version.name}@{version.version}")

    for part in client.stream(CHAT, adapter="example", temperature=0, max_tokens=32):
        print(part.text, end="", flush=True)
    print()

    try:
        client.generate(CHAT, adapter="misspelt")
    except NotFound as error:
        print(f"{error.code}: {error}")


async def compare() -> None:
    """Requests that are open at once share a batch, whatever their adapters."""
    async with AsyncClient(ADDRESS, STORE_ADDRESS, API_KEY) as client:
        base, adapted = await asyncio.gather(
            client.generate(CHAT, temperature=0, max_tokens=32),
            client.generate(CHAT, adapter="example", temperature=0, max_tokens=32),
        )
    print(f"base: {base.text!r}\nexample: {adapted.text!r}")


asyncio.run(compare())

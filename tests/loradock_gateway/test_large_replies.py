"""A reply of very many numbers arrives whole, and the event loop goes on while it is written."""

import asyncio
import json

from loradock_gateway.scoring.writing import json_in_chunks

ROW = tuple(n / 7 for n in range(256))
REPLY = {"data": [{"index": n, "rows": (ROW, ROW), "text": "é\ud800", "none": {}} for n in range(512)], "usage": []}


def test_a_large_reply_is_written_beside_the_event_loop_and_sent_in_small_chunks():
    async def write():
        writing = asyncio.ensure_future(json_in_chunks(512 * 512, lambda: REPLY))
        turns = 0
        while not writing.done():
            turns += 1
            await asyncio.sleep(0.001)
        response = writing.result()
        return turns, response.headers, [chunk async for chunk in response.body_iterator]

    turns, headers, chunks = asyncio.run(write())
    assert turns > 2
    assert max(map(len, chunks)) < 1.1 * 2**20 and sum(map(len, chunks)) == int(headers["content-length"])
    assert json.loads(b"".join(chunks)) == json.loads(json.dumps(REPLY))

import asyncio

from gpu_executor.front.images.prepared import ImageBuffer
from loradock.rpc import MAX_REQUEST_BYTES


def test_a_file_that_is_read_for_each_question_counts_no_more_than_one_message_can_hold():
    buffer, size = ImageBuffer(8 * MAX_REQUEST_BYTES), MAX_REQUEST_BYTES // 4

    async def choose():
        held = []
        for _ in range(400):
            buffer.charge("tenant", size)
            held.append(buffer.held_bytes)
        return held

    held = asyncio.run(choose())
    assert (held[0], held[-1], buffer.held_bytes) == (2 * size, 2 * MAX_REQUEST_BYTES, 0)

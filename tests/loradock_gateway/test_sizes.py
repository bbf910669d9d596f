import asyncio
import threading

from loradock_gateway.sizes import written


def test_other_requests_go_on_while_a_large_reply_is_written():
    others_ran = threading.Event()

    async def main():
        asyncio.get_running_loop().call_soon(others_ran.set)
        return await written(1_000_000, lambda: "written" if others_ran.wait(60) else "blocked")

    assert asyncio.run(main()) == "written"

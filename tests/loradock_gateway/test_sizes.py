import asyncio
import threading

from loradock.serving import logs
from loradock_gateway.sizes import written


def test_other_requests_go_on_while_a_large_reply_is_written():
    others_ran = threading.Event()

    async def main():
        asyncio.get_running_loop().call_soon(others_ran.set)
        return await written(1_000_000, lambda: "written" if others_ran.wait(60) else "blocked")

    assert asyncio.run(main()) == "written"


async def test_one_tenants_large_replies_hold_up_no_other_tenants():
    may_end = threading.Event()

    async def write(tenant, work):
        logs.tenant.set(tenant)
        return await written(1_000_000, work)

    stuck = [asyncio.create_task(write("stuck", lambda: may_end.wait(60))) for _ in range(4)]
    assert await asyncio.create_task(write("other", lambda: "written")) == "written"
    assert not any(task.done() for task in stuck)
    may_end.set()
    await asyncio.gather(*stuck)

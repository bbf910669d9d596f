import asyncio

from loradock.serving import logs
from loradock_gateway.guard import Guard
from loradock_gateway.settings import GatewaySettings


async def test_a_tenant_that_fills_the_limit_on_requests_leaves_others_their_quota():
    served = []
    refused = []

    async def app(scope, receive, send):
        served.append(logs.tenant.get())
        await asyncio.Event().wait()

    guard = Guard(app, GatewaySettings(max_connections=4))

    async def request(tenant):
        logs.tenant.set(tenant)
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request"})
        await guard({"type": "http", "path": "/", "headers": []}, inbox.get, asyncio.Queue().put)
        refused.append(tenant)

    tasks = [asyncio.create_task(request(tenant)) for tenant in "aaaaabbbcde"]
    while len(served) + len(refused) < len(tasks):
        await asyncio.sleep(0)
    assert ("".join(served), "".join(refused)) == ("aaaabbcd", "abe")
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)

"""What a user's type checker must see of both clients. `make lint` runs mypy on this file; nothing runs it.

An ignore marks a mistake that mypy must find: it reports an ignore that was not needed.
"""

from typing import Protocol, assert_type

from loradock.client import AsyncClient, AsyncStream, Client, Generation, Status, Stream, Upload


def results_are_typed(client: Client) -> None:
    assert_type(client.generate("x", top_k=1), Generation)
    assert_type(client.stream("x", top_k=1), Stream)
    assert_type(client.upload("name", "folder", fp8=True), Upload)
    assert_type(Client.models(client), tuple[str, ...])


async def awaited_results_are_typed(client: AsyncClient) -> None:
    assert_type(await client.generate("x", top_k=1), Generation)
    assert_type(client.stream("x", top_k=1), AsyncStream)
    assert_type(await client.upload("name", "folder", fp8=True), Upload)
    assert_type(await AsyncClient.models(client), tuple[str, ...])


async def mistakes_are_found(client: Client, async_client: AsyncClient) -> None:
    client.generate("x", top_k="1")  # type: ignore[arg-type]
    client.stream("x", topk=1)  # type: ignore[call-arg]
    await async_client.pull("name")  # type: ignore[call-arg]
    async_client.pin("name")  # type: ignore[unused-coroutine]


class HasStatus(Protocol):
    def status(self) -> Status: ...


def a_client_fits_a_protocol(client: Client) -> HasStatus:
    return client


class Overriding(AsyncClient):
    async def pin(self, name: str) -> None:
        await super().pin(name.lower())

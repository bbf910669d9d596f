"""Lists the models, and works out what `model` names: the base model, by its id or a served name, or an adapter."""

import asyncio
import time
from dataclasses import dataclass
from secrets import token_hex

from fastapi import APIRouter, Request, Response

from loradock.client import AdapterVersion, AsyncClient
from loradock.errors import InvalidArgument, NotFound
from loradock.names import Reference, quote
from loradock.serving import logs
from loradock_gateway.errors import IF_NO_KEYS, json_response
from loradock_gateway.parsing import Json

_BASE_SECONDS = 2.0  # an executor takes longer than this to come back with another model

routes = APIRouter()


@dataclass(frozen=True)
class Base:
    id: str
    names: tuple[str, ...]  # as listed
    max_model_len: int

    def is_named(self, name: str) -> bool:
        return name == self.id or name in self.names

    def adapter(self, name: str | None) -> str | None:
        """Returns the reference that `model` stands for, or None for the base model."""
        if name is None or self.is_named(name):
            return None
        try:
            Reference.parse(name)
        except InvalidArgument:
            message = f"{quote(name)} is neither the base model nor an adapter. GET /v1/models lists them."
            raise NotFound(message) from None
        return name

    def card(self, name: str, version: AdapterVersion | None = None, root: str | None = None) -> Json:
        """Returns OpenAI's model object, for this model or one of its adapters."""
        return {
            "id": name,
            "object": "model",
            "created": int(version.create_time.timestamp()) if version else 0,
            "owned_by": "loradock",
            "root": root or self.id,
            "parent": self.names[0] if version else None,
            "max_model_len": self.max_model_len,
            "task": version.task if version else "generate",
        }


class BaseCache:
    def __init__(self, served_names: tuple[str, ...]) -> None:
        self._served_names = tuple(dict.fromkeys(served_names))
        self._base: Base | None = None
        self._expiry = 0.0
        self._refreshed = asyncio.Event()  # clear while a request asks the executor
        self._refreshed.set()

    async def get(self, client: AsyncClient) -> Base:
        """Returns the base. Of a burst of requests, one asks the executor, and the others do only if that fails."""
        await self._refreshed.wait()
        if self._base is None or time.monotonic() >= self._expiry:
            self._refreshed.clear()
            try:
                status = (await client.status()).executor
            finally:
                self._refreshed.set()
            self._base = Base(status.model_id, self._served_names or (status.model_id,), status.max_model_len)
            self._expiry = time.monotonic() + _BASE_SECONDS
        return self._base


def key_of(request: Request) -> str | None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else None


def client_of(request: Request) -> AsyncClient:
    """Returns the client, with the caller's own key and the request's id."""
    client = request.app.state.client.with_api_key(key_of(request)).with_request_id(logs.request_id.get())
    return client.with_key_check(IF_NO_KEYS in request.scope)


async def base_of(request: Request) -> Base:
    return await request.app.state.base.get(client_of(request))


async def adapter_of(request: Request, model: str | None) -> str | None:
    """Returns the adapter that `model` names, or None for the base model, and notes it for the request's log line."""
    adapter = (await base_of(request)).adapter(model)
    logs.summary().ask_for(adapter or "")
    return adapter


async def uploading_tenant(request: Request) -> str:
    """Returns the caller's tenant, and raises PermissionDenied unless its key has the role upload."""
    client = client_of(request)
    # Only the server knows a key's roles. Unloading needs that one, and does nothing to a name that nobody has.
    await client.unload(f"role-check-{token_hex(16)}")
    return (await client.status()).tenant


@routes.get("/v1/models")
async def models(request: Request) -> Response:
    base = await base_of(request)
    listed = [base.card(name) for name in base.names]
    listing = request.app.state.listing
    async for adapter in client_of(request).adapters(model_id=base.id):
        if not listing.has(adapter.current):
            continue
        # The base model's names mean the base model, so an adapter with one of them goes by its version.
        name = f"{adapter.name}@{adapter.current.version}" if base.is_named(adapter.name) else adapter.name
        listed.append(base.card(name, adapter.current, listing.root(adapter.current)))
    return json_response({"object": "list", "data": listed})


@routes.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    base = await base_of(request)
    if base.adapter(name):
        version = await client_of(request).resolve(name, model_id=base.id)
        return json_response(base.card(name, version, request.app.state.listing.root(version)))
    await client_of(request).status()  # the base was cached, so nothing has checked the key yet
    return json_response(base.card(name))

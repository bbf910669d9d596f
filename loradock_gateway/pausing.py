"""Serves /pause and /resume, with which a trainer holds its tenant's requests while it loads the next policy.

The executor is never paused. It serves the other tenants, and an open request keeps the version that it began with.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import APIRouter, Request, Response

from loradock.errors import PermissionDenied, Unavailable
from loradock.names import quote
from loradock_gateway.errors import ApiError, json_response
from loradock_gateway.models import client_of, key_of, uploading_tenant
from loradock_gateway.parsing import invalid
from loradock_gateway.tenants import KeyOwners

log = logging.getLogger(__name__)

routes = APIRouter()


@dataclass
class _Pause:
    timer: asyncio.TimerHandle
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class _OpenRequest:
    request: Request
    deadline: asyncio.Timeout  # it has none until it is aborted
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def abort(self) -> None:
        if not self.ended.is_set() and self.deadline.when() is None:
            self.deadline.reschedule(asyncio.get_running_loop().time())


class Pauses:
    """Holds the paused tenants' new requests, and knows the open ones."""

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._owners = KeyOwners()
        self._pauses: dict[str, _Pause] = {}  # by tenant
        self._open: set[_OpenRequest] = set()

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[None]:
        """Waits while the request's tenant is paused. A pause that aborts the block makes it raise Unavailable."""
        if self._pauses:
            tenant = await self._tenant_of(request)
            while pause := self._pauses.get(tenant):
                await pause.ended.wait()
        opened = _OpenRequest(request, asyncio.timeout(None))
        self._open.add(opened)
        try:
            async with opened.deadline:
                yield
        except TimeoutError:
            if not opened.deadline.expired():
                raise
            raise Unavailable("A /pause with mode=abort has ended this request. Send it again.", "ABORTED") from None
        finally:
            self._open.remove(opened)
            opened.ended.set()

    def is_paused(self, tenant: str) -> bool:
        return tenant in self._pauses

    async def pause(self, tenant: str, mode: str) -> None:
        """Starts the tenant's pause, or restarts its time. Unless `mode` is keep, returns when no request is open."""
        timer = asyncio.get_running_loop().call_later(self._max_seconds, self._expire, tenant)
        pause = self._pauses.setdefault(tenant, _Pause(timer))
        if pause.timer is not timer:
            pause.timer.cancel()
            pause.timer = timer
        if mode == "keep":
            return
        own = [opened for opened in list(self._open) if await self._tenant_of(opened.request) == tenant]
        if mode == "abort":
            for opened in own:
                opened.abort()
        for opened in own:
            await opened.ended.wait()
        if pause.ended.is_set():
            message = "The pause was resumed, or reached --max-pause, before the open requests had ended."
            raise ApiError(409, message, "pause_ended")

    def resume(self, tenant: str) -> None:
        if pause := self._pauses.pop(tenant, None):
            pause.timer.cancel()
            pause.ended.set()

    def _expire(self, tenant: str) -> None:
        log.warning("a pause has reached --max-pause without a /resume; serving the tenant again")
        self.resume(tenant)

    async def _tenant_of(self, request: Request) -> str:
        return await self._owners.find(key_of(request), client_of(request))


@routes.post("/pause")
async def pause(request: Request) -> Response:
    mode = _option(request, "mode", "abort", "wait", "keep")
    if _option(request, "wait_for_inflight_requests", "false", "true") == "true":  # vLLM's older spelling
        mode = "wait"
    clears_cache = _option(request, "clear_cache", "true", "false") == "true"
    await request.app.state.pauses.pause(await uploading_tenant(request), mode)
    if clears_cache:
        try:
            await client_of(request).reset_prefix_cache()
        except PermissionDenied:  # no answer depends on it, since cached prefixes belong to one version
            log.info("a pause keeps the prefix cache, since its key lacks the role generate")
    return json_response({"status": "paused"})


@routes.post("/resume")
async def resume(request: Request) -> Response:
    request.app.state.pauses.resume(await uploading_tenant(request))
    return json_response({"status": "resumed"})


@routes.get("/is_paused")
async def is_paused(request: Request) -> Response:
    status = await client_of(request).status()
    return json_response({"is_paused": request.app.state.pauses.is_paused(status.tenant)})


def _option(request: Request, name: str, *values: str) -> str:
    """Returns a parameter of the query. The first of `values` is its default."""
    value = request.query_params.get(name, values[0]).lower()
    if value not in values:
        raise invalid(name, f"{name} must be one of {', '.join(values)}, not {quote(value)}.")
    return value

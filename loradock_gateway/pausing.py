"""Serves /pause and /resume, with which a trainer holds its tenant's requests while it loads the next policy.

The executor is never paused. It serves the other tenants, and an open request keeps the version that it began with.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loradock.errors import PermissionDenied
from loradock.names import quote
from loradock_gateway.errors import REFUSAL, ApiError, json_response
from loradock_gateway.models import client_of, key_of, uploading_tenant
from loradock_gateway.parsing import invalid
from loradock_gateway.replies import event
from loradock_gateway.tenants import KeyOwners

log = logging.getLogger(__name__)

_GENERATING_PATHS = {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"}
_PAUSES = "loradock.pauses"  # where a request's scope has the middleware

routes = APIRouter()


@dataclass
class _Pause:
    timer: asyncio.TimerHandle
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Pauses:
    """Holds the paused tenants' new requests, and knows the open ones. It is ASGI middleware."""

    def __init__(self, app: ASGIApp, max_seconds: float) -> None:
        self._app = app
        self._max_seconds = max_seconds
        self._owners = KeyOwners()
        self._pauses: dict[str, _Pause] = {}  # by tenant
        self._open: dict[asyncio.Future[None], Request] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_PAUSES] = self
        if scope["path"] not in _GENERATING_PATHS:
            return await self._app(scope, receive, send)
        request = Request(scope)
        if self._pauses:
            tenant = await self._tenant_of(request)
            while pause := self._pauses.get(tenant):
                await pause.ended.wait()
        await self._serve(request, receive, send)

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
        own = [work for work, request in list(self._open.items()) if await self._tenant_of(request) == tenant]
        if mode == "abort":
            for work in own:
                work.cancel()
        if own:
            await asyncio.wait(own)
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

    async def _serve(self, request: Request, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def send_and_note(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        work = asyncio.ensure_future(self._app(request.scope, receive, send_and_note))
        self._open[work] = request
        try:
            await asyncio.wait([work])
        finally:
            del self._open[work]
            if work.cancel():  # the caller has hung up
                await asyncio.wait([work])
        if not work.cancelled():
            return work.result()
        error = ApiError(503, "A /pause with mode=abort has ended this request. Send it again.", "aborted")
        if not last:
            await error.response()(request.scope, receive, send)
        elif last.get("more_body"):  # OpenAI's and Anthropic's clients both take this event as a failure
            request.scope[REFUSAL] = error.code
            text = "event: error\n" + event({"type": "error", **error.body})
            await send({"type": "http.response.body", "body": text.encode()})


@routes.post("/pause")
async def pause(request: Request) -> Response:
    mode = _option(request, "mode", "abort", "wait", "keep")
    clears_cache = _option(request, "clear_cache", "true", "false") == "true"
    await request.scope[_PAUSES].pause(await uploading_tenant(request), mode)
    if clears_cache:
        try:
            await client_of(request).reset_prefix_cache()
        except PermissionDenied:  # no answer depends on it, since cached prefixes belong to one version
            log.info("a pause keeps the prefix cache, since its key lacks the role generate")
    return json_response({"status": "paused"})


@routes.post("/resume")
async def resume(request: Request) -> Response:
    request.scope[_PAUSES].resume(await uploading_tenant(request))
    return json_response({"status": "resumed"})


@routes.get("/is_paused")
async def is_paused(request: Request) -> Response:
    status = await client_of(request).status()
    return json_response({"is_paused": request.scope[_PAUSES].is_paused(status.tenant)})


def _option(request: Request, name: str, *values: str) -> str:
    """Returns a parameter of the query. The first of `values` is its default."""
    value = request.query_params.get(name, values[0]).lower()
    if value not in values:
        raise invalid(name, f"{name} must be one of {', '.join(values)}, not {quote(value)}.")
    return value

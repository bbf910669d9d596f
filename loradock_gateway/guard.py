"""Bounds the number of requests and each one's body, and cancels a request's work when the caller hangs up."""

import asyncio
from contextlib import ExitStack
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loradock.serving import logs
from loradock.serving.fairness import TenantLimiter
from loradock.settings import GIB, format_bytes
from loradock_gateway.errors import ApiError
from loradock_gateway.images import MAX_IMAGE_BYTES, count_image_bytes
from loradock_gateway.parsing import parsed
from loradock_gateway.settings import GatewaySettings

# A paused tenant's requests may fill --max-connections, and these are the calls that end its pause.
_RESERVED_PATHS = {"/v1/load_lora_adapter", "/resume"}
_RESERVED_REQUESTS = 16
_LARGE_BODIES_BYTES = GIB  # of all bodies that only their images allow. Each is in memory about four times
_PATHS_WITH_IMAGES = {
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/decisions", "/v1/embeddings", "/classify", "/pooling", "/tokenize"),
}
# The event loop takes all requests of a burst through each step before any takes the next. Unpaced, the first of 64
# reached the executor only after 70 ms, and running streams stood still as long.
_STARTS_AT_ONCE = 4


class Guard:
    """Watches each request, as ASGI middleware. Starlette notices a hang-up only once a stream has begun."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app = app
        self._settings = settings
        self._in_progress = TenantLimiter(settings.max_connections)
        self._reserve = TenantLimiter(_RESERVED_REQUESTS)
        self._large_bodies = TenantLimiter(_LARGE_BODIES_BYTES)
        self._starting = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = logs.tenant.get()
        limiter = self._in_progress
        if scope["path"] in _RESERVED_PATHS and not limiter.has_room_or_overflow(tenant):
            limiter = self._reserve
        if not limiter.has_room_or_overflow(tenant):
            total = self._in_progress.total
            message = f"The gateway has {total} requests in progress (--max-connections). Try again."
            refusal = ApiError(503, message, "too_many_connections").response()
            refusal.headers["connection"] = "close"
            return await refusal(scope, receive, send)
        with limiter.hold(tenant), ExitStack() as held:
            await self._serve(scope, receive, send, held)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, held: ExitStack) -> None:
        async with self._starting:
            await asyncio.sleep(0)
        try:
            body = await self._read_body(scope, receive, held)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        if body is None:
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, inbox.get, send))
        hang_up = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            hang_up.cancel()
            await asyncio.wait([work, hang_up])
        if not work.cancelled():
            work.result()

    async def _read_body(self, scope: Scope, receive: Receive, held: ExitStack) -> bytes | None:
        beside_images = self._settings.max_body_size
        limit = beside_images + (MAX_IMAGE_BYTES if scope["path"] in _PATHS_WITH_IMAGES else 0)
        seconds = self._settings.body_timeout
        size = int(Headers(scope=scope).get("content-length", 0))
        body = bytearray()
        is_large = False
        try:
            async with asyncio.timeout(seconds):
                while max(size, len(body)) <= limit:
                    if max(size, len(body)) > beside_images and not is_large:
                        is_large = True
                        self._hold_large_body(size or limit, held)
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {seconds:g} s.", "request_timeout") from None
        content = bytes(body)
        if max(size, len(content)) <= limit:
            if len(content) <= beside_images:
                return content
            if len(content) - await parsed(len(content), partial(count_image_bytes, content)) <= beside_images:
                return content
        with_images = f", or of {format_bytes(limit)} with its images" if limit > beside_images else ""
        refusal = f"The body is over the limit of {format_bytes(beside_images)}{with_images}."
        raise ApiError(413, refusal, "request_too_large")

    def _hold_large_body(self, size: int, held: ExitStack) -> None:
        tenant = logs.tenant.get()
        if not self._large_bodies.has_room_or_overflow(tenant, size):
            message = (
                f"The gateway has {format_bytes(self._large_bodies.total)} of large bodies in progress. Try again."
            )
            raise ApiError(503, message, "too_many_images")
        held.enter_context(self._large_bodies.hold(tenant, size))

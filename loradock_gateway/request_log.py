"""Gives every request an id, and a line in the log with its tenant, its adapter and how it ended."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loradock.client import Generation
from loradock.client.scores import Scored
from loradock.errors import LoradockError
from loradock.names import REQUEST_ID_METADATA
from loradock.serving import logs
from loradock_gateway.errors import REFUSAL, ApiError
from loradock_gateway.models import client_of, key_of
from loradock_gateway.tenants import KeyOwners

log = logging.getLogger(__name__)

_MAX_PATH_LENGTH = 200
_HUNG_UP = 499  # nginx's status for a caller who left before the reply began

Result = TypeVar("Result", bound=Scored)


class RequestLog:
    """Logs each request, as ASGI middleware. It lies outside the guard, so that the guard's refusals are logged too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._tenants = KeyOwners()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        request = Request(scope)
        request_id = logs.begin_call(request.headers.get(REQUEST_ID_METADATA, ""))
        outcome: dict[str, Any] = {"method": request.method, "path": scope["path"][:_MAX_PATH_LENGTH]}
        is_probe = scope["path"] in ("/health", "/metrics")  # these come all the time, mostly from no tenant
        if not is_probe:  # tenants take turns by this label; the few requests with a key that is new share one
            logs.tenant.set(self._tenants.recall(key_of(request), client_of(request)))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                outcome["status"] = message["status"]
                MutableHeaders(scope=message)[REQUEST_ID_METADATA] = request_id
            await send(message)

        failure = None
        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            failure = error
            if "status" not in outcome:
                message = f"The gateway failed unexpectedly. Its log has the cause, under {request_id}."
                await ApiError(500, message, "internal").response()(scope, receive, send_with_id)
        if is_probe and not failure:
            return
        outcome.setdefault("status", _HUNG_UP)
        if REFUSAL in scope:
            outcome["reason"] = scope[REFUSAL]
        outcome |= logs.summary().fields()
        outcome["seconds"] = round(time.monotonic() - started, 4)
        # After the reply, which therefore never waits for it.
        logs.tenant.set(await self._tenants.find(key_of(request), client_of(request)))
        log.log(logging.ERROR if failure else logging.INFO, "request", extra=outcome, exc_info=failure)


async def logged(
    adapter: str | None, parts: AsyncGenerator[tuple[int, Generation], None]
) -> AsyncGenerator[tuple[int, Generation], None]:
    """Passes on the numbered parts of a request's answers, and keeps what they or an error say for its line."""
    summary = logs.summary()
    summary.ask_for(adapter or "")
    try:
        async with aclosing(parts):
            async for number, part in parts:
                _note_part(summary, part)
                yield number, part
    except LoradockError as error:
        if summary.prompt_tokens is None and "version" in error.metadata:  # no part has come
            _note_error(summary, error.metadata)
        raise


async def logged_result(call: Awaitable[Result]) -> Result:
    """Returns the result of a call that generates nothing, and keeps what it or its error says for the line."""
    summary = logs.summary()
    try:
        result = await call
    except LoradockError as error:
        if "version" in error.metadata:
            _note_error(summary, error.metadata)
        raise
    if result.adapter_version:
        summary.adapter = result.adapter_name
        summary.version = result.adapter_version
    summary.prompt_tokens = result.usage.prompt_tokens
    return result


def _note_part(summary: logs.RequestSummary, part: Generation) -> None:
    for choice in part.choices:
        summary.completion_tokens += len(choice.token_ids)
    if part.adapter_version:
        summary.adapter = part.adapter_name
        summary.version = part.adapter_version
    if part.prompt_tokens:
        summary.prompt_tokens = (summary.prompt_tokens or 0) + part.prompt_tokens
    if summary.first_token_seconds is None:
        summary.first_token_seconds = part.first_token_seconds


def _note_error(summary: logs.RequestSummary, known: dict[str, str]) -> None:
    summary.adapter = known["adapter"]
    summary.version = int(known["version"])
    summary.completion_tokens = int(known["completion_tokens"])
    if "prompt_tokens" in known:
        summary.prompt_tokens = int(known["prompt_tokens"])
    if "first_token_seconds" in known:
        summary.first_token_seconds = float(known["first_token_seconds"])

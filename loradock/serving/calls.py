"""Wraps every RPC: the key is checked, the call is logged and counted, and errors become statuses."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal

import grpc
from prometheus_client import CollectorRegistry, Counter

from loradock.errors import Internal, LoradockError, PermissionDenied, Unavailable
from loradock.names import KEY_CHECK_METADATA, REQUEST_ID_METADATA
from loradock.rpc import to_status
from loradock.serving import logs
from loradock.serving.access import Access, Caller
from loradock.serving.fairness import Tenants

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
# `leaving`: health is down, but calls are still taken.
Phase = Literal["starting", "serving", "leaving", "stopping"]

# They come every few seconds, so they are logged at debug.
_POLLS = {"GetStatus", "GetMetrics", "GetModelState", "ResolveAdapters", "ReportLimits", "ReportUsage"}
_OUR_FAULT = {"UNAVAILABLE", "DATA_LOSS", "INTERNAL"}


class Calls:
    def __init__(self, access: Access, registry: CollectorRegistry) -> None:
        self.phase: Phase = "serving"
        self._access = access
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._calls = Counter("loradock_calls", "Finished RPCs.", ["method", "code"], registry=registry)
        self._refusals = Counter("loradock_refusals", "RPCs that ended with an error.", ["reason"], registry=registry)

    @asynccontextmanager
    async def handle(
        self, context: Context, method: str, *roles: str, any_phase: bool = False, adapter: str | None = None
    ) -> AsyncIterator[Caller]:
        """Wraps the body of an RPC. The caller needs any one of `roles`; with none given, any valid key will do.

        While the server starts or stops, the call is UNAVAILABLE, unless `any_phase` is set. A request to the model
        gives its `adapter`, and fills in `logs.summary()` as it goes.
        """
        started = time.monotonic()
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        request_id = logs.begin_call(metadata.get(REQUEST_ID_METADATA, ""))  # each call has a task of its own
        summary = logs.summary()
        if adapter is not None:
            summary.ask_for(adapter)
        # A call that the client drops leaves by CancelledError, GeneratorExit or a failed write.
        outcome = {"method": method, "code": "CANCELLED"}
        self._open += 1
        self._idle.clear()
        try:
            if KEY_CHECK_METADATA in metadata and not self._access.has_keys:
                raise PermissionDenied("The call asks for its key to be checked, and this server has none.", "NO_KEYS")
            caller = self._access.identify(metadata.get("authorization", ""), request_id)
            logs.tenant.set(caller.tenant)
            if caller.key_id:
                outcome["key_id"] = caller.key_id
            caller.require(*roles)
            if self.phase in ("starting", "stopping") and not (any_phase or caller.local):
                raise Unavailable(f"The server is {self.phase}. Try again.", self.phase.upper())
            yield caller
            outcome["code"] = "OK"
        except grpc.aio.BaseError:
            raise
        except Exception as error:
            if not isinstance(error, LoradockError):
                log.exception("call failed unexpectedly", extra=summary.fields())
                error = Internal(f"The server failed unexpectedly. Its log has the cause, under {request_id}.")
            outcome |= {"code": error.code, "reason": error.reason}
            if error.code in _OUR_FAULT:  # the other messages may quote what the user sent
                outcome["cause"] = error.message
            self._refusals.labels(error.reason).inc()
            await context.abort_with_status(to_status(_naming_version(error, summary)))
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()
            self._calls.labels(method, outcome["code"]).inc()
            level = logging.DEBUG if method in _POLLS else logging.WARNING if "cause" in outcome else logging.INFO
            seconds = round(time.monotonic() - started, 4)
            log.log(level, "call", extra={**outcome, **summary.fields(), "seconds": seconds})

    def is_keyless_http(self, context: Context) -> bool:
        """Returns whether a server with keys has this call from its own HTTP port, for a caller who sent none."""
        has_key = any(name == "authorization" for name, _ in context.invocation_metadata() or ())
        return self._access.has_keys and not has_key and context.peer().startswith("unix")

    def tenants(self, *roles: str) -> Tenants:
        """Returns a function that lists the tenants which have a key with any of `roles`."""
        return partial(self._access.tenants_with, roles)

    async def wait_idle(self) -> None:
        await self._idle.wait()


def _naming_version(error: LoradockError, summary: logs.RequestSummary) -> LoradockError:
    """Returns the error with the version that was serving in front, where a message that is cut short keeps it."""
    if summary.version is None:
        return error
    prefix = f"{summary.adapter}@{summary.version}: " if summary.version else ""
    named = type(error)(prefix + error.message, error.reason, error.problems)
    named.metadata = {name: str(value) for name, value in summary.fields().items() if value is not None}
    return named

"""Writes failures in the form that OpenAI's clients parse, or Anthropic's on its routes."""

import json
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from loradock.errors import LoradockError

REFUSAL = "loradock.refusal"  # where a request's scope has the code of its error, for the log
IF_NO_KEYS = "loradock.if_no_keys"  # where it has its answer from a server without keys, if that may not serve it

_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNIMPLEMENTED": 502,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
_ANTHROPIC_ROUTES = "/v1/messages"
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found"}
# LiteLLM and LangChain tell a context overflow by these words in the message, and do not read the code.
_OVERFLOW = "The prompt is too long (context_length_exceeded)."
_OVER_GRPCS_LIMIT = "Received message larger than max"  # gRPC itself refuses such a call, and gives no reason
_TOO_LARGE = (
    "The request is over the executor's limit of 4 MiB, or 32 MiB with its images. A query counts once for each "
    "document. Send less at once."
)
_NO_KEY = "This server needs an API key. Send the header `Authorization: Bearer KEY`, or `x-api-key: KEY`."


def json_response(body: Any, status: int = 200) -> Response:
    # ASCII only, so that a message can quote text that is not valid Unicode.
    return Response(json.dumps(body, allow_nan=False), status, media_type="application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.code = code
        self.message = message
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: LoradockError) -> "ApiError":
        status = _STATUS.get(error.code, 500)
        if error.reason == "REPLY_TOO_LARGE":  # clients would repeat the request after a 429
            status = 400
        if error.reason == "REQUEST_TOO_LARGE" or (status == 429 and _OVER_GRPCS_LIMIT in error.message):
            return cls(413, _TOO_LARGE, "request_too_large")
        if error.reason == "TOO_LONG":
            return cls(status, f"{_OVERFLOW} {error.message}", "context_length_exceeded")
        if error.reason == "NO_KEY":  # the server's advice is for gRPC and the command line
            return cls(status, _NO_KEY, _OPENAI_CODES[401])
        code = _OPENAI_CODES.get(status, error.reason.lower())
        return cls(status, error.message, code, "model" if status == 404 else None)

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message, "details": {"error_code": self.code}}}

    def response(self) -> Response:
        return _Refusal(self)


def api_error(error: LoradockError, scope: Scope) -> ApiError:
    """Returns the request's answer to a call that failed."""
    if error.reason == "NO_KEYS" and IF_NO_KEYS in scope:
        return scope[IF_NO_KEYS]
    return ApiError.of(error)


class _Refusal(Response):
    def __init__(self, error: ApiError) -> None:
        super().__init__(json.dumps(error.body), error.status, media_type="application/json")
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[REFUSAL] = self._error.code
        if scope["path"].startswith(_ANTHROPIC_ROUTES):
            self.body = json.dumps(self._error.anthropic_body).encode()
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)

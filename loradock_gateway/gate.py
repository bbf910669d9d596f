"""Decides which requests may be served without a key that a server has checked.

The gateway holds no keys file, and cannot see whether the server behind it has keys. So it passes a request that must
not be served anonymously on with a mark. A server with keys treats it like any other, and one without refuses it.
"""

import hmac
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from loradock.errors import FailedPrecondition
from loradock.names import quote
from loradock.serving.exposure import ANONYMOUS_ADVICE, is_loopback
from loradock.serving.keys import check_secret, hash_secret
from loradock_gateway.errors import IF_NO_KEYS, ApiError
from loradock_gateway.models import key_of
from loradock_gateway.settings import GatewaySettings

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?")


@dataclass(frozen=True)
class KeylessRules:
    """Holds the rules for requests to a server that has no keys."""

    key_hash: str  # of the gateway's own key, or empty
    closed: str  # why such a server may serve nobody, or empty
    origins: frozenset[str]
    hosts: frozenset[str]

    @classmethod
    def of(cls, settings: GatewaySettings) -> "KeylessRules":
        """Raises FailedPrecondition for a key, an origin or a host that no request could match."""
        key_hash = "" if settings.api_key is None else hash_secret(check_secret(settings.api_key))
        origins = frozenset(map(_checked_origin, settings.allow_origin))
        hosts = {"localhost", settings.host.lower(), *map(_checked_host, settings.allow_host)}
        return cls(key_hash, _why_closed(settings), origins, frozenset(hosts))

    def refusal(self, request: Request) -> ApiError | None:
        """Returns the request's answer if the server has no keys, or None if it is to be served even so."""
        if self.closed:
            return ApiError(503, self.closed, "no_keys")
        if self.key_hash:
            if hmac.compare_digest(hash_secret((key_of(request) or "").strip()), self.key_hash):
                return None
            return ApiError(401, "Send the gateway's API key, as `Authorization: Bearer KEY`.", "invalid_api_key")
        return self._foreign_origin(request) or self._foreign_host(request)

    def _foreign_origin(self, request: Request) -> ApiError | None:
        origin = request.headers.get("origin")
        # A browser sends no Origin when a page loads an image or a script, but says that a page asked.
        is_from_page = origin is not None or request.headers.get("sec-fetch-site", "none") != "none"
        if not is_from_page or "*" in self.origins or origin in self.origins:
            return None
        page = "A web page" if origin is None else f"A web page at {quote(origin)}"
        message = f"{page} may not use a gateway that has no keys. Name its origin in --allow-origin, or add keys."
        return ApiError(403, message, "origin_not_allowed")

    def _foreign_host(self, request: Request) -> ApiError | None:
        """Refuses an unknown Host.

        A page can point its own name at the gateway, and then needs no Origin to read it.
        """
        header = request.headers.get("host")
        if header is None or "*" in self.hosts:  # a browser always sends one
            return None
        name = _host_name(header)
        if name in self.hosts or _is_address(name):
            return None
        message = (
            f"A gateway that has no keys does not answer as {quote(header)}. Name it in --allow-host, or add keys."
        )
        return ApiError(403, message, "host_not_allowed")


class Gate:
    """Marks the requests which only a server with keys may serve. It is ASGI middleware."""

    def __init__(self, app: ASGIApp, rules: KeylessRules) -> None:
        self._app = app
        self._rules = rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        if "x-api-key" in headers:  # Anthropic's clients send the key so
            headers.setdefault("authorization", f"Bearer {headers['x-api-key']}")
        if refusal := self._rules.refusal(Request(scope)):
            scope[IF_NO_KEYS] = refusal
        await self._app(scope, receive, send)


def _why_closed(settings: GatewaySettings) -> str:
    if settings.keys_file:
        return (
            "The gateway was given --keys-file (LORADOCK_KEYS_FILE), but the server behind it has no keys. Only a "
            "server applies tenants and roles, so start it with that file."
        )
    if settings.api_key or settings.allow_anonymous or is_loopback(settings.host):
        return ""
    return (
        f"--host {settings.host} would open the gateway to the network, and the server behind it has no keys. Give "
        f"the server --keys-file, or set LORADOCK_API_KEY. {ANONYMOUS_ADVICE}"
    )


def _checked_origin(text: str) -> str:
    """Returns the origin as a browser writes it."""
    if text == "*":
        return text
    try:
        parts = urlsplit(text.lower())
        origin = f"{parts.scheme}://{parts.netloc}"
        is_bare = origin == text.lower().removesuffix("/") and parts.username is None
        if is_bare and parts.hostname and text.isascii() and "*" not in text:
            is_default = parts.port == _DEFAULT_PORTS.get(parts.scheme)
            return origin.removesuffix(f":{parts.port}") if is_default else origin
    except ValueError:
        pass
    raise FailedPrecondition(
        f"--allow-origin {quote(text)} is not SCHEME://HOST[:PORT], such as http://localhost:3000."
    )


def _checked_host(text: str) -> str:
    if text == "*" or (text and _host_name(text) == text.lower()):
        return text.lower()
    raise FailedPrecondition(f"--allow-host {quote(text)} is not a host name, such as llm.example.com. Give no port.")


def _host_name(header: str) -> str:
    """Returns the name in a Host header, or an empty one if the header is malformed."""
    match = _HOST.fullmatch(header.lower())
    return match[1].strip("[]") if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

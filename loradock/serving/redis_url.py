"""Reads --redis-url. It may hold passwords, so no error repeats a part of it that could be one."""

import re
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio.connection import parse_url

from loradock.errors import FailedPrecondition
from loradock.names import quote

Topology = Literal["server", "socket", "cluster", "sentinel"]

_MAX_LENGTH = 4096
_TOPOLOGIES: dict[str, Topology] = {
    "redis": "server",
    "rediss": "server",
    "unix": "socket",
    "redis+cluster": "cluster",
    "rediss+cluster": "cluster",
    "redis+sentinel": "sentinel",
    "rediss+sentinel": "sentinel",
}
_REDIS_PORT = 6379
_SENTINEL_PORT = 26379
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]*))(?::(?P<port>[0-9]{1,5})?)?")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

# Those of redis-py's options that text can express, and that leave replies as bytes.
_OPTIONS = {
    *("db", "username", "password", "client_name", "lib_name", "lib_version", "protocol", "max_connections"),
    *("socket_timeout", "socket_connect_timeout", "socket_read_size", "health_check_interval"),
}
_TCP_OPTIONS = {"ssl", "socket_keepalive"}
_RETRY_OPTIONS = {"retry_on_timeout", "retry_on_error"}
_TLS_OPTIONS = {
    *("ssl_ca_certs", "ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname"),
    *("ssl_min_version", "ssl_ciphers", "ssl_include_verify_flags", "ssl_exclude_verify_flags"),
}
_SERVER_TLS_OPTIONS = {"ssl_ca_path", "ssl_password"}
_KNOWN_OPTIONS = {
    "server": _OPTIONS | _TCP_OPTIONS | _TLS_OPTIONS | _SERVER_TLS_OPTIONS | _RETRY_OPTIONS,
    "socket": _OPTIONS | _RETRY_OPTIONS,
    "cluster": _OPTIONS | _TCP_OPTIONS | _TLS_OPTIONS,
    "sentinel": _OPTIONS | _TCP_OPTIONS | _TLS_OPTIONS | {"sentinel_username", "sentinel_password"},
}


@dataclass(frozen=True, repr=False)
class RedisUrl:
    topology: Topology
    addresses: list[tuple[str, int]]  # of the server, of some of the cluster's nodes, or of the sentinels
    name: str  # the socket's path, or the sentinels' name for the master
    options: dict[str, Any]  # redis-py's keyword arguments; `ssl` is there only if it is true


def bad_url(cause: str) -> FailedPrecondition:
    return FailedPrecondition(f"--redis-url {cause}.", "BAD_URL")


def read_redis_url(url: str) -> RedisUrl:
    if len(url) > _MAX_LENGTH or not url.isprintable():
        raise bad_url(f"must be at most {_MAX_LENGTH:,} printable characters")
    scheme, separator, rest = url.partition("://")
    topology = _TOPOLOGIES.get(scheme.lower())
    if not separator or not topology:
        raise bad_url("must start with one of " + ", ".join(f"{known}://" for known in _TOPOLOGIES))

    # urlsplit takes no list of hosts.
    authority = re.split(r"[/?#]", rest)[0]
    parts = urlsplit(f"{scheme}://host{rest.removeprefix(authority)}")
    try:
        return _read(topology, authority, parts)
    except FailedPrecondition:
        if "@" in rest.removeprefix(authority):  # what was read as a path or an option is likely a password's end
            raise bad_url("has an @ after a /, ? or #. Percent-encode these in a password") from None
        raise


def _read(topology: Topology, authority: str, parts: SplitResult) -> RedisUrl:
    if parts.fragment:
        raise bad_url("has a #. In a password, write it as %23")
    options = _read_options(topology, parts)
    credentials, _, hosts = authority.rpartition("@")
    username, _, password = credentials.partition(":")
    if username:
        options["username"] = unquote(username)
    if password:
        options["password"] = unquote(password)

    if topology == "socket":
        if not parts.path:
            raise bad_url("names no socket. Write unix:///PATH")
        return RedisUrl(topology, [], unquote(parts.path), options)

    default_port = _SENTINEL_PORT if topology == "sentinel" else _REDIS_PORT
    addresses = [_read_address(host, default_port) for host in hosts.split(",")]
    if topology == "server" and len(addresses) > 1:
        raise bad_url("has several hosts, which only redis+cluster:// and redis+sentinel:// take")

    name = ""
    database = parts.path.strip("/")
    if topology == "sentinel":
        name, _, database = database.partition("/")
        if not name:
            raise bad_url("names no master. Write redis+sentinel://HOST:26379/MASTER")
    if not re.fullmatch(r"[0-9]{0,9}", database):
        raise bad_url("must end with a database's number, such as /0, or with none")
    options.setdefault("db", int(database or 0))
    if topology == "cluster" and options["db"] != 0:
        raise bad_url("names a database other than 0, the only one of a cluster")
    return RedisUrl(topology, addresses, unquote(name), options)


def _read_address(text: str, default_port: int) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 < int(match["port"] or default_port) < 65536:
        raise bad_url("has an address that is not HOST or HOST:PORT, with a port from 1 to 65535")
    host = match["ipv6"] or match["host"] or "localhost"
    try:
        host.encode("idna")
    except UnicodeError:
        raise bad_url("has a host name with an empty or overlong part") from None
    return host, int(match["port"] or default_port)


def _read_options(topology: Topology, parts: SplitResult) -> dict[str, Any]:
    given = dict(parse_qsl(parts.query))
    known = _KNOWN_OPTIONS[topology]
    if unknown := sorted(given.keys() - known):
        may_be_secret = "password" in parts.query  # the part of a password after an &
        which = "an option" if may_be_secret else f"the option {quote(unknown[0])}"
        raise bad_url(f"has {which} that {parts.scheme}:// does not take. It takes {', '.join(sorted(known))}")

    tls_scheme = parts.scheme.startswith("rediss")
    tls = _BOOLEANS.get(given.pop("ssl", str(tls_scheme)).lower())
    if tls is None:
        raise bad_url("has an `ssl` that is neither true nor false")
    if tls_scheme and not tls:
        raise bad_url("asks for TLS with rediss, and turns it off with `ssl`")
    if not tls and any(name.startswith("ssl_") for name in given):
        raise bad_url("has TLS options, but TLS is off. Use rediss, or add ssl=true")

    options: dict[str, Any] = {"ssl": True} if tls else {}
    for name, text in given.items():
        options[name] = _read_value(name, text)
    return options


def _read_value(name: str, text: str) -> Any:
    try:
        parsed: Any = parse_url(f"redis://host?{urlencode({name: text})}")
    except ValueError:
        raise bad_url(f"has a value for `{name}` that redis-py cannot read") from None
    value = parsed[name]
    if name == "protocol" and value not in (2, 3):
        raise bad_url("has a `protocol` other than 2 or 3")
    if isinstance(value, int | float) and not 0 <= value < 2**31:
        raise bad_url(f"has a value for `{name}` that is negative or too large")
    return value

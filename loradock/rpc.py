"""What both ends of a gRPC connection must agree on: TLS, keepalive, and how an error travels as a status."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from loradock.errors import FailedPrecondition, InvalidArgument, LoradockError, Problem, error_class
from loradock.names import quote

ERROR_DOMAIN = "loradock"

# A peer that vanished without closing its socket is noticed within 30 s. Servers must allow pings at this rate, or
# they close the connection.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
MAX_REQUEST_BYTES = 32 << 20  # with its images; see serving/request_size.py
SERVER_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.so_reuseport", 0),  # otherwise a second server binds a taken port without a word
]
_CLIENT_OPTIONS = [
    *_KEEPALIVE,
    # gRPC's default grows to two minutes, which a restarted server would spend unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 800),  # plus up to 20% of jitter
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # in gRPC's 30 s, a roll can replace every address
    ("grpc.max_receive_message_length", 256 << 20),  # n long answers with their top log-probabilities
]
# An ordinary channel sticks to one of a host name's addresses, so a read sees the last write. It ignores health.
_CHANNEL_OPTIONS = [
    *_CLIENT_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit another's backoff
]
# A detour is a channel for retrying one call that a server turned away. It takes any address whose health is SERVING.
# Ordinary calls cannot use these options: behind a proxy, one executor's health would count for all of them, and
# nobody could ask a server that is still starting for its status.
_HEALTHY_ADDRESSES = {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
_DETOUR_OPTIONS = [*_CLIENT_OPTIONS, ("grpc.service_config", json.dumps(_HEALTHY_ADDRESSES))]

# Clients may drop trailers over 8 KiB. The message travels twice, percent-encoded and again inside the details,
# which base64 grows by a third: 2,000 + 3,600 * 4 / 3 is 6,800 bytes.
MAX_MESSAGE_BYTES = 2000
_MAX_DETAILS_BYTES = 3600
_DETAILS_KEY = "grpc-status-details-bin"


@dataclass(frozen=True)
class ChannelSecurity:
    """TLS is on when any field is set. Without `ca_file` the system's roots are trusted."""

    ca_file: str | Path | None = None
    cert_file: str | Path | None = None  # with key_file, for mutual TLS
    key_file: str | Path | None = None
    tls: bool = False

    def credentials(self) -> grpc.ChannelCredentials | None:
        if not (self.tls or self.ca_file or self.cert_file or self.key_file):
            return None
        if bool(self.cert_file) != bool(self.key_file):
            raise FailedPrecondition("Mutual TLS needs both a certificate and its private key.", "BAD_TLS_FILE")
        return grpc.ssl_channel_credentials(*map(_read_pem, (self.ca_file, self.key_file, self.cert_file)))


def _read_pem(path: str | Path | None) -> bytes | None:
    if not path:
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise FailedPrecondition(f"Cannot read {str(path)!r}: {error.strerror}.", "BAD_TLS_FILE") from error
    if b"-----BEGIN " not in content:
        raise FailedPrecondition(f"{str(path)!r} is not a PEM file, which TLS needs.", "BAD_TLS_FILE")
    return content


def _check_address(address: str) -> None:
    if not address or address.lower().startswith(("http://", "https://", "grpc://")):
        raise InvalidArgument(f"{quote(address)} is not a server's address. Give HOST:PORT.", "BAD_ADDRESS")


def open_channel(address: str, security: ChannelSecurity | None = None, *, detour: bool = False) -> grpc.Channel:
    """Opens a channel to `HOST:PORT` or `unix:PATH`. It connects when it is first used."""
    _check_address(address)
    options = _DETOUR_OPTIONS if detour else _CHANNEL_OPTIONS
    if credentials := security and security.credentials():
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def open_aio_channel(
    address: str, security: ChannelSecurity | None = None, *, detour: bool = False
) -> grpc.aio.Channel:
    _check_address(address)
    options = _DETOUR_OPTIONS if detour else _CHANNEL_OPTIONS
    if credentials := security and security.credentials():
        return grpc.aio.secure_channel(address, credentials, options)
    return grpc.aio.insecure_channel(address, options)


@dataclass(frozen=True)
class _Status(grpc.Status):
    code: grpc.StatusCode
    details: str
    trailing_metadata: tuple[tuple[str, str | bytes], ...]


def to_status(error: LoradockError) -> grpc.Status:
    """Converts an error for `abort_with_status`. ErrorInfo has the reason, and BadRequest as many problems as fit."""
    code = grpc.StatusCode[error.code]
    status = status_pb2.Status(code=code.value[0], message=_shorten(error.message, MAX_MESSAGE_BYTES))
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN, metadata=error.metadata)
    if error.problems:
        info.metadata["problem_count"] = str(len(error.problems))
    status.details.add().Pack(info)
    if error.problems:
        room = _MAX_DETAILS_BYTES - status.ByteSize()
        status.details.add().Pack(_bad_request(error.problems, room))
    return _Status(code, status.message, ((_DETAILS_KEY, status.SerializeToString()),))


def _bad_request(problems: Sequence[Problem], room: int) -> error_details_pb2.BadRequest:
    # The first of each reason goes first, so that 200 wrong shapes do not hide the one other problem.
    firsts: dict[str, Problem] = {}
    repeats = []
    for problem in problems:
        if problem.reason in firsts:
            repeats.append(problem)
        else:
            firsts[problem.reason] = problem

    request = error_details_pb2.BadRequest()
    for problem in [*firsts.values(), *repeats]:
        request.field_violations.add(
            field=_shorten(problem.place, 200), reason=problem.reason, description=_shorten(problem.message, 400)
        )
        if request.ByteSize() > room:
            del request.field_violations[-1]
            break
    return request


def _shorten(text: str, limit: int) -> str:
    """Cuts `text` to `limit` bytes as gRPC sends it: what is not printable ASCII takes three for each byte."""
    text = text[: limit + 1].encode(errors="backslashreplace").decode()
    size = 0
    for n, character in enumerate(text):
        size += 1 if " " <= character <= "~" and character != "%" else 3 * len(character.encode())
        if size > limit:
            return text[: max(n - 3, 0)] + "..."
    return text


def status_details(error: grpc.RpcError) -> bytes:
    """Returns the error's serialised details. They are empty if gRPC or a proxy made it, and not a loradock server."""
    trailers: Any = error.trailing_metadata() or ()
    return next((value for key, value in trailers if key == _DETAILS_KEY), b"")


def was_turned_away(error: grpc.RpcError) -> bool:
    """Says whether a starting or stopping server refused the call before running it, so even a write can be retried."""
    if status_details(error):
        return from_rpc_error(error).reason in ("STARTING", "STOPPING")
    # A server that closes its port ends in this way the calls that no handler has picked up.
    return error.code() == grpc.StatusCode.CANCELLED and error.details() == "CANCELLED"


def found_no_server(error: grpc.RpcError) -> bool:
    """Says whether a detour ended before it sent its call, because no address is healthy."""
    return not status_details(error) and (error.details() or "").startswith("connections to all backends failing")


def from_rpc_error(error: grpc.RpcError) -> LoradockError:
    """Rebuilds the error that the server raised. If gRPC or a proxy made it, its reason is the status code."""
    info = error_details_pb2.ErrorInfo()
    request = error_details_pb2.BadRequest()
    with suppress(DecodeError):
        for detail in status_pb2.Status.FromString(status_details(error)).details:
            detail.Unpack(info if detail.Is(info.DESCRIPTOR) else request)
    problems = [Problem(v.field, v.reason, v.description) for v in request.field_violations]
    code = error.code().name
    rebuilt = error_class(code)(error.details() or code, info.reason or code, problems)
    rebuilt.metadata = dict(info.metadata)
    return rebuilt

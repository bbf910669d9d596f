"""Reads and chooses the addresses at which ranks meet."""

import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from loradock.errors import FailedPrecondition
from loradock.names import quote

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port and parts.netloc == text and parts.username is None:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise FailedPrecondition(f"--rendezvous {quote(text)} is not HOST:PORT, such as 10.0.0.1:29500.")

    def listen(self) -> socket.socket:
        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise FailedPrecondition(
                f"Cannot listen for ranks at {self}: {error}. --rendezvous takes an address of this machine."
            ) from error

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

"""A DNS server on loopback, which gives the same list of IPv4 addresses for every name."""

import socket
import struct
import threading
from socketserver import BaseRequestHandler, UDPServer

_HEADER_BYTES = 12
_TYPE_A = b"\x00\x01"
_ANSWER = 0x8580  # authoritative, with no error
_THE_NAME_ASKED = 0xC000 | _HEADER_BYTES


class Dns(UDPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hosts = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def target(self, port):
        """A gRPC address whose name is looked up here."""
        return f"dns://127.0.0.1:{self.server_address[1]}/stores.test.:{port}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        name_end = query.index(0, _HEADER_BYTES) + 1
        question = query[_HEADER_BYTES : name_end + 4]
        hosts = list(self.server.hosts) if query[name_end : name_end + 2] == _TYPE_A else []
        header = query[:2] + struct.pack("!5H", _ANSWER, 1, len(hosts), 0, 0)
        records = [struct.pack("!3HIH", _THE_NAME_ASKED, 1, 1, 0, 4) + socket.inet_aton(host) for host in hosts]
        connection.sendto(header + question + b"".join(records), self.client_address)

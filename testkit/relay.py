"""A TCP relay on loopback that can cut, damage or hold back the large replies of the server behind it."""

import socket
import threading
from contextlib import suppress

_LARGE = 8192  # only an adapter's bytes come in reads this large


class Relay:
    def __init__(self, port):
        self.faults = []  # "cut" or "damage": what happens to the next large replies, one each
        self.flowing = threading.Event()  # while it is clear, a large reply waits
        self.flowing.set()
        self.holding = threading.Event()  # a reply is waiting
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=self._copy, args=(client, server, False), daemon=True)
            requests.start()
            self._copy(server, client, True)
            requests.join()

    def _copy(self, source, target, replies):
        with suppress(OSError):
            while data := bytearray(source.recv(1 << 20)):
                if replies and len(data) >= _LARGE:
                    self._hold()
                    fault = self.faults.pop(0) if self.faults else None
                    if fault == "cut":
                        target.sendall(data[: len(data) // 2])
                        break
                    if fault == "damage":
                        data[len(data) * 2 // 3] ^= 0x10
                target.sendall(data)
        for end in source, target:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _hold(self):
        if not self.flowing.is_set():
            self.holding.set()
            self.flowing.wait()
            self.holding.clear()

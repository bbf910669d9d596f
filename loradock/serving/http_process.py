"""Runs a server's HTTP port in a child process, so that HTTP takes no time from the event loop that feeds the engine.

The server binds the port, and the child inherits it. A socket pair, the child's standard input, joins the two:

    server to child   the pickled settings; later one byte, to drain; then the end of the stream, to exit
    child to server   one line of JSON: null once it serves, or the reason why it cannot

The stream also ends when the server is killed, so the child never outlives it by more than a moment.
"""

import asyncio
import json
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from loradock.errors import FailedPrecondition
from loradock.serving.event_loop import cancel_and_wait

log = logging.getLogger(__name__)

_MAX_CRASHES = 3  # within _CRASH_SECONDS; the last of them ends the server
_CRASH_SECONDS = 60.0
_START_SECONDS = 120.0  # it takes about one, but imports from a cold network disk are slow
_EXIT_SECONDS = 2.0  # for open streams to tell their callers that the server has gone


class HttpProcess:
    """Starts `python -m MODULE`, and starts it again if it crashes, since a new server would have to load the model.

    The port stays open in between, so new connections wait and are not refused.
    """

    def __init__(self, listener: socket.socket, url: str, module: str, settings: object) -> None:
        self.url = url
        self._listener = listener
        self._module = module
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        """Returns once the child serves. Raises FailedPrecondition with its reason if it cannot."""
        await self._spawn()
        self._supervisor = asyncio.create_task(self._supervise())

    async def wait_failed(self) -> str:
        return await asyncio.shield(self._failure)

    async def drain(self) -> None:
        """Closes the port, and returns once the open requests have ended."""
        await self._stop_supervising()
        if self._process and self._writer and self._process.returncode is None:
            self._writer.write(b"\n")
            if code := await self._process.wait():
                log.error("the HTTP process crashed while it drained", extra={"cause": _describe_exit(code)})

    async def close(self) -> None:
        await self._stop_supervising()
        await self._end_child()

    async def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", self._module),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # it imports what the server would
                stdin=theirs.fileno(),
                pass_fds=(self._listener.fileno(),),
                start_new_session=True,  # Ctrl-C is for the server, which then drains
            )
        self._writer.write(pickle.dumps((self._listener.fileno(), self._settings)))
        answer = b""
        try:
            with suppress(ConnectionError):
                answer = await asyncio.wait_for(reader.readline(), _START_SECONDS)
        except TimeoutError:
            raise FailedPrecondition(f"The HTTP process did not start within {_START_SECONDS:g} s.") from None
        if not answer:
            raise FailedPrecondition(_describe_exit(await self._process.wait()))
        if refusal := json.loads(answer):
            raise FailedPrecondition(refusal)
        log.info("serving HTTP", extra={"url": self.url, "pid": self._process.pid})

    async def _supervise(self) -> None:
        crashes: deque[float] = deque(maxlen=_MAX_CRASHES)
        while self._process:
            cause = _describe_exit(await self._process.wait())
            crashes.append(time.monotonic())
            if len(crashes) == _MAX_CRASHES and crashes[-1] - crashes[0] < _CRASH_SECONDS:
                self._failure.set_result(f"{cause} It has crashed {_MAX_CRASHES} times in {_CRASH_SECONDS:g} s.")
                return
            log.error("starting the HTTP process again; its open requests are lost", extra={"cause": cause})
            await self._end_child()
            try:
                await self._spawn()
            except (FailedPrecondition, OSError) as error:
                self._failure.set_result(f"The HTTP process did not start again: {error}")
                return

    async def _stop_supervising(self) -> None:
        if self._supervisor:
            await cancel_and_wait([self._supervisor])
        self._listener.close()

    async def _end_child(self) -> None:
        if self._writer:
            self._writer.close()
        if self._process:
            try:
                await asyncio.wait_for(self._process.wait(), 2 * _EXIT_SECONDS)
            except TimeoutError:
                self._process.kill()
                await self._process.wait()


class Parent:
    """The child's end of the link. Signals are the server's business, even if systemd sends them to both."""

    def __init__(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        self._socket = socket.socket(fileno=os.dup(sys.stdin.fileno()))
        self._stream = self._socket.makefile("rb")
        descriptor, self.settings = pickle.load(self._stream)
        self.listener = socket.socket(fileno=descriptor)

    def report_ready(self, drain: Callable[[], None]) -> None:
        """Tells the server that the child serves. Another thread calls `drain` when the server asks, or has gone."""
        self._answer(None)
        threading.Thread(target=self._follow, args=(drain,), daemon=True).start()

    def report_failure(self, reason: str) -> None:
        self._answer(reason)

    def _answer(self, reason: str | None) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(json.dumps(reason).encode() + b"\n")

    def _follow(self, drain: Callable[[], None]) -> None:
        with suppress(ConnectionError):
            while self._stream.read(1):
                drain()
        drain()
        time.sleep(_EXIT_SECONDS)
        os._exit(0)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"The HTTP process exited with code {code}."
    return f"The HTTP process was ended by signal {-code} ({signal.strsignal(-code)})."

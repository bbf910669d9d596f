"""Starts and watches the engine's process, and holds the front's end of the socket to it."""

import asyncio
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gpu_executor import wire
from gpu_executor.front.service.outbox import Outbox
from gpu_executor.protocol import (
    ALL_KERNELS,
    BaseTokenizer,
    Command,
    Event,
    Failed,
    Ping,
    Ready,
    StartupStage,
    shortened,
)
from gpu_executor.settings import EngineSettings
from loradock.errors import FailedPrecondition

log = logging.getLogger(__name__)

WORKER = "gpu_executor.core.worker"
_EXIT_SECONDS = 5.0
_PING_SECONDS = 0.5
_RANKS_FIRST_SECONDS = 2.0  # if another rank hangs, the engine should have time to say which


class EngineProcess:
    """Runs the engine, which exits when its standard input closes. So it cannot outlive a front that was killed."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter
    _outbox: Outbox
    _messages: wire.MessageReader
    _settings: EngineSettings
    _host_cache_fd: int

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._early: list[Event] = []  # came in one read with Ready
        self._step_seconds = math.inf
        self._silent_seconds = 0.0
        self._hung = False

    async def start(self, settings: EngineSettings, host_cache_fd: int) -> None:
        """Starts the process, which loads the model while the front loads the tokenizer. Call `wait_ready` next."""
        self._settings = settings
        self._host_cache_fd = host_cache_fd
        self._messages = wire.MessageReader()
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", WORKER, str(theirs.fileno()), str(host_cache_fd)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # it imports what the front would
                stdin=asyncio.subprocess.PIPE,
                pass_fds=(theirs.fileno(), host_cache_fd),
                start_new_session=True,  # Ctrl-C is for the front, which then drains
            )
        self._outbox = Outbox(self._writer)
        self._writer.write(wire.encode([settings]))

    async def wait_ready(self, vocabulary: BaseTokenizer) -> Ready:
        """Waits for the engine. With --kernels auto, one that crashes in a kernel is started once more, on torch.

        That takes a new process, since a fault such as an illegal address leaves CUDA unusable in the old one.
        """
        if not self._writer.is_closing():
            self._writer.write(wire.encode([vocabulary]))
        stage, outcome = await self._follow_start()
        if isinstance(outcome, Ready):
            self._step_seconds = outcome.step_seconds
            return outcome
        if outcome.refusal or not stage.runs_kernels or self._settings.kernels != "auto":
            raise FailedPrecondition(outcome.reason)
        reason = f"the engine crashed while {stage}: {shortened(outcome.reason)}"
        log.error("starting the engine again, on torch", extra={"reason": reason})
        await self.close()
        await self.start(replace(self._settings, kernels="torch"), self._host_cache_fd)
        ready = await self.wait_ready(vocabulary)
        replacements = (one._replace(reason=reason) if one.kernel == ALL_KERNELS else one for one in ready.replacements)
        return replace(ready, replacements=tuple(replacements))

    async def _follow_start(self) -> tuple[StartupStage, Ready | Failed]:
        """Logs each stage, and returns the last with the message that ends the start."""
        stage = StartupStage.LOADING
        events: list[Event] = []
        while True:
            event, *events = events or await self._receive()
            if isinstance(event, Ready | Failed):
                self._early = events
                return stage, event
            assert isinstance(event, StartupStage)
            stage = event
            log.info(stage.value)

    def send(self, command: Command) -> None:
        self._outbox.send(command)

    async def run(self, handle: Callable[[Event], None]) -> str:
        """Passes on the engine's events until it is gone, and returns why it is."""
        helpers = [asyncio.create_task(work) for work in (self._watch(), self._outbox.keep_sending())]
        try:
            events = self._early
            while True:
                for event in events:
                    if isinstance(event, Failed):
                        return event.reason
                    handle(event)
                events = await self._receive()
                self._silent_seconds = 0.0
        finally:
            for task in helpers:
                task.cancel()

    async def close(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            await self._wait_for_exit()
            self._kill()
            self._writer.close()

    async def _watch(self) -> None:
        """Kills an engine that stays silent. It counts its own turns, so that a suspended front blames no engine."""
        while self._silent_seconds < self._step_seconds + _RANKS_FIRST_SECONDS:
            await asyncio.sleep(_PING_SECONDS)
            if self._silent_seconds:
                self.send(Ping())
            self._silent_seconds += _PING_SECONDS
        self._hung = True
        self._kill()
        self._writer.transport.abort()  # a process that hangs in a driver may not die at once

    def _kill(self) -> None:
        """Kills the engine, and the ranks that it has started."""
        assert self._process
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def _receive(self) -> list[Event]:
        """Returns at least one event. An engine that dies without a word gets a `Failed` made up for it."""
        with suppress(ConnectionError):
            while data := await self._reader.read(1 << 20):
                if events := self._messages.feed(data):
                    return events
        if self._hung:
            return [
                Failed(f"The engine hangs: it has been silent for {self._step_seconds:g} seconds (--step-timeout).")
            ]
        code = await self._wait_for_exit()
        if code >= 0:
            return [Failed(f"The engine process exited with code {code}.")]
        hint = " The system may have run out of memory." if -code == signal.SIGKILL else ""
        return [Failed(f"The engine process was ended by signal {-code} ({signal.strsignal(-code)}).{hint}")]

    async def _wait_for_exit(self) -> int:
        assert self._process
        for _ in range(2):
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
            self._kill()
        return -signal.SIGKILL

"""Runs the engine's process, which the front starts as `python -m gpu_executor.core.worker SOCKET_FD HOST_CACHE_FD`."""

import gc
import logging
import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from gpu_executor import wire
from gpu_executor.core.constraints.compiler import GrammarCompiler
from gpu_executor.core.parallel.processes import exit_with_starter
from gpu_executor.core.parallel.team import Team
from gpu_executor.core.scheduler.loop import Engine
from gpu_executor.core.threads import limit_spinning
from gpu_executor.protocol import BaseTokenizer, Failed, Ready, StartupStage
from gpu_executor.settings import EngineSettings
from loradock.errors import LoradockError

log = logging.getLogger("gpu_executor.core.worker")

_LAST_WORD_SECONDS = 1.0  # when another rank fails, a collective breaks a moment before its lifeline says why


class _Worker:
    def __init__(self, connection: socket.socket, host_cache_fd: int) -> None:
        self._link = wire.Link(connection)
        self._host_cache_fd = host_cache_fd
        self._team: Team | None = None
        self._has_ranks = False
        self._ending = threading.Lock()

    def run(self) -> None:
        exit_with_starter(lambda: self._exit(None))
        try:
            engine, ready = self._start()
            self._link.send([ready])
            engine.serve(self._link)
        except wire.FrontGone:
            self._exit(None)
        except LoradockError as error:
            self._exit(str(error), refusal=True)
        except Exception as error:
            # After a fault the device's state is unknown, so nothing is retried: the front ends every stream and exits.
            time.sleep(_LAST_WORD_SECONDS if self._has_ranks else 0)
            log.exception("The engine failed.")
            self._exit(f"The engine failed: {error!r}")

    def _greetings(self) -> Iterator[Any]:
        """Yields the settings and then the tokenizer. The front sends nothing else before the engine is ready."""
        while True:
            yield from self._link.receive(None)

    def _start(self) -> tuple[Engine, Ready]:
        greetings = self._greetings()
        settings: EngineSettings = next(greetings)
        host_cache = mmap.mmap(self._host_cache_fd, 0)
        limit_spinning()
        self._has_ranks = settings.tensor_parallel > 1
        self._team = Team(settings, self._exit)
        # torch is imported late: it takes seconds, and the watch on the front should begin before that.
        gc.disable()  # collecting while it makes a million objects would add a second
        hardware, ranks = self._team.gather(self._host_cache_fd, len(host_cache))
        from gpu_executor.core.runner.startup import start_runtime

        gc.freeze()
        gc.enable()
        runtime = start_runtime(settings, host_cache, hardware, ranks, lambda stage: self._link.send([stage]))
        report = None
        if settings.wants_self_check(hardware.gpu):
            from gpu_executor.core.self_check.run import run_self_check

            runtime, report = run_self_check(runtime, host_cache)
        for part in report.left_out if report else ():
            log.warning("The self-check left out %s.", part)
        device = self._team.lead(runtime.runner, host_cache)
        self._link.send([StartupStage.WAITING])
        tokenizer: BaseTokenizer = next(greetings)
        max_vocab_size = settings.max_vocab_size(runtime.model.vocab_size)
        grammars = GrammarCompiler(tokenizer.tokenizer_json, max_vocab_size)
        gc.freeze()  # a full collection over torch's objects would stall the steps for 100 ms or more
        engine = Engine(settings, device, host_cache_bytes=len(host_cache), grammars=grammars)
        return engine, Ready(
            model=runtime.whole,
            device=hardware.name,
            dtype=runtime.dtype,
            fp8=runtime.kernels.fp8_adapters,
            max_model_len=device.limits.max_model_len,
            max_vocab_size=max_vocab_size,
            pool_bytes=device.pool.size,
            kv_pages=device.limits.real_pages,
            max_batch=device.limits.max_batch,
            states=device.limits.states,
            host_cache_pinned=runtime.host_cache_pinned,
            self_check_seconds=report.seconds if report else None,
            ranks=ranks.size,
            step_seconds=settings.step_seconds(hardware.gpu),
            replacements=runtime.kernels.replacements,
            tuning_file="" if runtime.kernels.tuned is None else str(runtime.tuning_file.path),
            image_refusal=runtime.image_refusal,
            max_image_tokens=settings.image_tokens(hardware.gpu),
        )

    def _exit(self, failure: str | None, refusal: bool = False) -> NoReturn:
        """Ends the process, from any thread. The first to call it gives the reason."""
        self._ending.acquire()
        if failure is not None:
            with suppress(OSError):
                self._link.send_last(Failed(failure, refusal))
        if self._team is not None:
            self._team.close(failure)
        os._exit(0 if failure is None else 1)  # an orderly exit would call into a device that may be broken


def main(socket_fd: int, host_cache_fd: int) -> None:
    _Worker(socket.socket(fileno=socket_fd), host_cache_fd).run()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

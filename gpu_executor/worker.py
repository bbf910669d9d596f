"""The engine's process: `python -m gpu_executor.worker SOCKET_FD HOST_CACHE_FD`, started by the front."""

import gc
import logging
import mmap
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpu_executor.engine import wire
from gpu_executor.engine.constraints import Constraints
from gpu_executor.engine.loop import Engine
from gpu_executor.engine.messages import Failed, Ready, Vocabulary
from gpu_executor.engine.settings import EngineSettings
from loradock.errors import LoradockError

log = logging.getLogger("gpu_executor.worker")


def main(socket_fd: int, host_cache_fd: int) -> None:
    threading.Thread(target=_exit_with_front, daemon=True).start()
    connection = socket.socket(fileno=socket_fd)
    link = wire.Link(connection)
    try:
        engine, ready = _start(_greetings(link), mmap.mmap(host_cache_fd, 0))
        link.send([ready])
        engine.serve(link)
    except ConnectionError:
        os._exit(0)
    except Exception as error:
        # After a fault the device's state is unknown, so nothing is retried: the front ends every stream and exits.
        if not isinstance(error, LoradockError):
            log.exception("The engine failed.")
        reason = str(error) if isinstance(error, LoradockError) else f"The engine failed: {error!r}"
        with suppress(OSError):
            link.send_last(Failed(reason))
        os._exit(1)  # an orderly exit would call into the broken device


def _greetings(link: wire.Link) -> Iterator[Any]:
    """The settings and then the vocabulary. The front sends nothing else before the engine is ready."""
    while True:
        yield from link.receive(None)


def _start(greetings: Iterator[Any], host_cache: mmap.mmap) -> tuple[Engine, Ready]:
    settings: EngineSettings = next(greetings)
    # torch's CPU threads would otherwise spin, which makes steps several times slower once anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imported late: torch takes seconds, and the watch on the front should begin before that.
    gc.disable()  # collecting while it makes a million objects would add a second
    from gpu_executor.runtime.hardware import find_hardware
    from gpu_executor.runtime.startup import start_runtime

    gc.freeze()
    gc.enable()
    runtime = start_runtime(settings, host_cache, find_hardware(settings.device))
    report = None
    if settings.wants_self_check(runtime.hardware.gpu):
        from gpu_executor.self_check.run import run_self_check

        report = run_self_check(runtime, host_cache)
    for part in report.left_out if report else ():
        log.warning("The self-check left out %s.", part)
    runner = runtime.runner
    hardware = runtime.hardware
    vocabulary: Vocabulary = next(greetings)
    max_vocab_size = settings.max_vocab_size(runtime.shape.vocab_size)
    constraints = Constraints(vocabulary.tokenizer_json, max_vocab_size)
    gc.freeze()  # a full collection over torch's and transformers' objects would stall the steps for 100 ms or more
    return Engine(settings, runner, host_cache_bytes=len(host_cache), constraints=constraints), Ready(
        shape=runtime.shape,
        device=hardware.name,
        dtype=runtime.dtype,
        fp8=hardware.fp8,
        max_model_len=runner.limits.max_model_len,
        max_vocab_size=max_vocab_size,
        pool_bytes=runner.pool.size,
        kv_pages=runner.limits.real_pages,
        host_cache_pinned=hardware.gpu,
        self_check_seconds=report.seconds if report else None,
    )


def _exit_with_front() -> None:
    """The front holds the other end of stdin, so this fires however it dies, even while a model is loading."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

"""Runs a rank other than the first: `python -m gpu_executor.core.rank_worker SEAT`, with a `Seat` as JSON."""

import gc
import json
import logging
import mmap
import os
import signal
import socket
import sys
from dataclasses import replace
from typing import NoReturn

from gpu_executor.core.parallel.addresses import Address
from gpu_executor.core.parallel.lifeline import Lifeline
from gpu_executor.core.parallel.peers import Connections
from gpu_executor.core.parallel.processes import Seat, exit_with_starter
from gpu_executor.core.threads import limit_spinning
from gpu_executor.settings import RuntimeSettings
from loradock.errors import LoradockError

log = logging.getLogger("gpu_executor.core.rank_worker")

_LAST_WORD_SECONDS = 1.0  # when another rank fails, a collective breaks a moment before rank 0 says why


class _Rank:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._remote = not seat.inherited
        self._lifeline: Lifeline | None = None

    def run(self) -> NoReturn:
        try:
            self._serve()
        except Exception as error:
            reason = str(error)
            if not isinstance(error, LoradockError):
                if self._lifeline:
                    self._lifeline.wait_for_end(_LAST_WORD_SECONDS)
                log.exception("Rank %d failed.", self._seat.rank)
                reason = repr(error)
            if self._lifeline:
                self._lifeline.fail(reason)
            self._exit(reason)
        self._exit(None)

    def _serve(self) -> None:
        gc.disable()  # as in the engine's process
        from gpu_executor.core.model.collectives import Ranks
        from gpu_executor.core.parallel import rendezvous
        from gpu_executor.core.parallel.facts import rank_facts
        from gpu_executor.core.parallel.following import Follower
        from gpu_executor.core.runner.startup import start_runtime
        from gpu_executor.core.self_check.run import run_self_check

        gc.freeze()
        gc.enable()
        seat = self._seat
        address = Address.parse(seat.rendezvous)
        store = rendezvous.reach_store(address, seat.join_timeout)
        if self._remote:
            orders, lifeline = rendezvous.join_first(store, address.host, seat.rank)
        else:
            orders, lifeline = Connections(*(socket.socket(fileno=fd) for fd in seat.inherited[:2]))
        welcome = rendezvous.await_welcome(lifeline, seat.join_timeout)
        settings = RuntimeSettings(**welcome["settings"])
        settings = replace(settings, model=seat.model or settings.model)
        if self._remote:
            host_cache = mmap.mmap(-1, welcome["host_cache_size"] // settings.tensor_parallel + 1)
        else:
            host_cache = mmap.mmap(seat.inherited[2], 0)
        self._lifeline = Lifeline(lifeline, host_cache, welcome["timeout"], self._exit)

        hardware = rendezvous.find_own_hardware(settings.device, seat.index, seat.on_this_machine)
        rendezvous.require_alike(store, seat.rank, rank_facts(settings, hardware, first_of_machine=seat.index == 0))
        host = lifeline.getsockname()[0] if self._remote else welcome["host"]
        ranks = Ranks(seat.rank, settings.tensor_parallel, on_this_machine=seat.on_this_machine)
        runtime = start_runtime(settings, host_cache, hardware, rendezvous.form_group(store, ranks, host, hardware))
        if settings.wants_self_check(hardware.gpu):
            runtime, _ = run_self_check(runtime, host_cache)
        gc.freeze()
        if self._remote:
            print(f"Rank {seat.rank} of {settings.tensor_parallel} is ready on {hardware.name}.", file=sys.stderr)
        Follower(runtime.runner, orders, self._lifeline, self._remote).serve()

    def _exit(self, failure: str | None) -> NoReturn:
        """Ends the process at once. An orderly exit would wait for the other ranks, or call into a broken device."""
        if failure and self._remote:
            print(f"Error: rank {self._seat.rank} stops. {failure}", file=sys.stderr)
        os._exit(1 if failure else 0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for whoever started it
    exit_with_starter(lambda: os._exit(0))
    limit_spinning()
    _Rank(Seat(**json.loads(sys.argv[1]))).run()

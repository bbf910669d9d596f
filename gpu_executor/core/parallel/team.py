"""Gathers the ranks on rank 0: it starts those of its own machine, and waits for the rest."""

import mmap
import socket
import subprocess
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from gpu_executor.core.parallel.addresses import LOOPBACK, Address
from gpu_executor.core.parallel.frames import Frame, FrameKind
from gpu_executor.core.parallel.peers import Connections, Peer
from gpu_executor.core.parallel.processes import Seat, start_rank, stop_ranks
from gpu_executor.core.runner.step import Device
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model.shards import shard_of
from loradock.model_files import ModelFiles

if TYPE_CHECKING:  # torch takes seconds to import, which the ranks should spend side by side
    from gpu_executor.core.model.collectives import Ranks
    from gpu_executor.core.runner.hardware import Hardware
    from gpu_executor.core.runner.runner import Runner


class Team:
    """Rank 0's view of all ranks.

    With one rank it starts nothing and opens no port. `on_failure` is called from another thread.
    """

    def __init__(self, settings: RuntimeSettings, on_failure: Callable[[str], None]) -> None:
        self._settings = settings
        self._on_failure = on_failure
        self._peers: list[Peer] = []
        self._processes: list[subprocess.Popen[bytes]] = []

    def gather(self, host_cache_fd: int, host_cache_size: int) -> tuple["Hardware", "Ranks"]:
        settings = self._settings
        _check(settings)
        if settings.tensor_parallel == 1:
            from gpu_executor.core.model.collectives import ALONE
            from gpu_executor.core.runner.hardware import find_hardware

            return find_hardware(settings.device), ALONE
        address = Address.parse(settings.rendezvous) if settings.rendezvous else Address(LOOPBACK, 0)
        with address.listen() as listener:
            address = Address(*listener.getsockname()[:2])
            for rank in range(1, settings.ranks_here):
                self._start_local(rank, address, host_cache_fd)
            return self._meet(listener, address, host_cache_size)

    def lead(self, runner: "Runner", host_cache: mmap.mmap) -> Device[Any]:
        """Waits until all ranks are ready. From then on they do whatever the result is asked to."""
        from gpu_executor.core.parallel.leading import AllRanks

        for peer in self._peers:
            peer.ready.wait()
        return AllRanks(runner, self._peers, host_cache) if self._peers else runner

    def close(self, failure: str | None = None) -> None:
        for peer in self._peers:
            peer.close(failure)
        stop_ranks(self._processes)

    def _start_local(self, rank: int, address: Address, host_cache_fd: int) -> None:
        settings = self._settings
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        inherited = (*(connection.fileno() for connection in theirs), host_cache_fd)
        seat = Seat(rank, rank, settings.ranks_here, str(address), settings.join_timeout, inherited=inherited)
        self._processes.append(start_rank(seat))
        for connection in theirs:
            connection.close()
        self._peers.append(Peer(rank, Connections(*ours), False, self._on_failure))

    def _meet(self, listener: socket.socket, address: Address, host_cache_size: int) -> tuple["Hardware", "Ranks"]:
        from gpu_executor.core.model.collectives import Ranks
        from gpu_executor.core.parallel import rendezvous
        from gpu_executor.core.parallel.facts import rank_facts

        settings = self._settings
        hardware = rendezvous.find_own_hardware(settings.device, 0, settings.ranks_here)
        self._store = store = rendezvous.serve_store(listener, settings.join_timeout)
        rendezvous.require_alike(store, 0, rank_facts(settings, hardware, first_of_machine=True))
        own_host = LOOPBACK
        if elsewhere := range(settings.ranks_here, settings.tensor_parallel):
            joined = rendezvous.accept_ranks(store, address.host, elsewhere, settings.join_timeout)
            self._peers += [Peer(rank, connections, True, self._on_failure) for rank, connections in joined.items()]
            own_host = self._peers[-1].lifeline.getsockname()[0]
        timeout = settings.step_seconds(hardware.gpu)
        welcome = {
            "settings": {field.name: getattr(settings, field.name) for field in fields(RuntimeSettings)},
            "host": own_host,
            "host_cache_size": host_cache_size,
            "timeout": timeout,
        }
        for peer in self._peers:
            peer.start(Frame.of_json(FrameKind.WELCOME, welcome), timeout)
        ranks = Ranks(0, settings.tensor_parallel, on_this_machine=settings.ranks_here)
        return hardware, rendezvous.form_group(store, ranks, own_host, hardware)


def _check(settings: RuntimeSettings) -> None:
    """Refuses all that can be refused before any rank is started or waited for."""
    ranks = settings.tensor_parallel
    if settings.ranks_here > ranks:
        raise FailedPrecondition(f"--local-ranks {settings.ranks_here} is more than --tensor-parallel {ranks}.")
    if settings.ranks_here < ranks and not settings.rendezvous:
        raise FailedPrecondition("--local-ranks leaves ranks to other machines, which need --rendezvous to join.")
    if ranks > 1:
        shard_of(describe(ModelFiles.open(settings.model).config()), 0, ranks)

"""Ranks as threads of the test's own process, which spares each the seconds that importing torch takes.

All but their start is the real thing: gloo on loopback, and the frames between rank 0 and the others.
"""

import mmap
import socket
import threading
from contextlib import suppress
from dataclasses import replace

import torch

from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.parallel.addresses import LOOPBACK
from gpu_executor.core.parallel.following import Follower
from gpu_executor.core.parallel.frames import Frame, FrameKind, receive
from gpu_executor.core.parallel.leading import AllRanks
from gpu_executor.core.parallel.lifeline import Lifeline
from gpu_executor.core.parallel.peers import Connections, Peer
from gpu_executor.core.parallel.rendezvous import form_group
from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.core.runner.startup import start_runtime
from gpu_executor.core.self_check.run import run_self_check

PATIENCE = 600


class RecordedGroup:
    def __init__(self, group):
        self.calls = []
        self._group = group

    def __getattr__(self, name):
        def call(tensors, options):
            self.calls.append((name, tuple(tensors[0].shape)))
            return getattr(self._group, name)(tensors, options)

        return call


class ThreadTeam:
    """In place of `Team`. Odd ranks are treated as if they were on another machine."""

    def __init__(self, settings, on_failure, hardware=None, prepare=None):
        """`prepare` gets each other rank's runtime before its self-check."""
        self.runtimes = {}
        self.peers = []
        self._settings = settings
        self._hardware = hardware or find_hardware("cpu")
        self._prepare = prepare
        self._store = torch.distributed.HashStore()
        self._on_failure = on_failure

    def gather(self, host_cache_fd, host_cache_size):
        size = self._settings.tensor_parallel
        for rank in range(1, size):
            ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
            remote = rank % 2 == 1
            cache = mmap.mmap(-1, host_cache_size // size + 1) if remote else mmap.mmap(host_cache_fd, 0)
            threading.Thread(target=self._follow, args=(rank, *theirs, cache, remote), daemon=True).start()
            self.peers.append(Peer(rank, Connections(*ours), remote, self._on_failure))
            self.peers[-1].start(Frame(FrameKind.WELCOME), PATIENCE)
        ranks = self._ranks(0)
        self.group = RecordedGroup(ranks.group)
        return self._hardware, replace(ranks, group=self.group)

    def lead(self, runner, host_cache):
        assert all(peer.ready.wait(600) for peer in self.peers)
        return AllRanks(runner, self.peers, host_cache)

    def close(self):
        for peer in self.peers:
            peer.close(None)
            peer.orders.close()

    def _ranks(self, rank):
        return form_group(self._store, Ranks(rank, self._settings.tensor_parallel), LOOPBACK, self._hardware)

    def _follow(self, rank, orders, connection, host_cache, remote):
        receive(connection)
        lifeline = Lifeline(connection, host_cache, PATIENCE, lambda reason: None)
        runtime = self.runtimes[rank] = start_runtime(self._settings, host_cache, self._hardware, self._ranks(rank))
        if self._prepare:
            self._prepare(runtime)
        if self._settings.self_check:
            runtime, _ = run_self_check(runtime, host_cache)
            self.runtimes[rank] = runtime
        with orders, connection, suppress(ConnectionError):
            Follower(runtime.runner, orders, lifeline, remote).serve()

"""Lets ranks find each other through torch's TCPStore, which rank 0 serves. All that passes here is JSON or text."""

import json
import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.parallel.addresses import LOOPBACK, Address
from gpu_executor.core.parallel.frames import Frame, FrameKind, receive
from gpu_executor.core.parallel.peers import Connections
from gpu_executor.core.runner.hardware import Hardware, find_hardware
from loradock import __version__
from loradock.errors import DataLoss, FailedPrecondition
from loradock.names import quote

_PORT_KEY = "loradock/port"
_HELLO_SECONDS = 5.0
# The first collective after loading waits for the slowest download. Hangs are found sooner, by the lifelines.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


def serve_store(listener: socket.socket, timeout: float) -> distributed.Store:
    """Serves the store on a socket of ours, since by itself it would listen on every address."""
    host, port, *_ = listener.getsockname()
    return distributed.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach_store(address: Address, timeout: float) -> distributed.Store:
    try:
        return distributed.TCPStore(address.host, address.port, timeout=timedelta(seconds=timeout))
    except distributed.DistError as error:
        raise FailedPrecondition(
            f"No executor answered at {address} within {timeout:g} seconds (--join-timeout). Start one with "
            f"--rendezvous {address}."
        ) from error


def accept_ranks(store: distributed.Store, host: str, ranks: Collection[int], timeout: float) -> dict[int, Connections]:
    """Waits for those on other machines. Whatever else connects is told why it is not one of them."""
    deadline = time.monotonic() + timeout
    wanted = {(rank, name) for rank in ranks for name in Connections._fields}
    found: dict[tuple[int, str], socket.socket] = {}
    with Address(host, 0).listen() as listener:
        store.set(_PORT_KEY, str(listener.getsockname()[1]))
        while missing := wanted - found.keys():
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                late = ", ".join(map(str, sorted({rank for rank, _ in missing})))
                raise FailedPrecondition(
                    f"These ranks did not join within {timeout:g} seconds (--join-timeout): {late}. Start them with "
                    "`loradock rank`."
                ) from None
            try:
                found[_read_hello(connection, missing)] = _without_delay(connection)
            except (OSError, DataLoss, FailedPrecondition) as error:
                with connection, suppress(OSError):
                    connection.sendall(Frame.failure(str(error)).encode())
    return {rank: Connections(*(found[rank, name] for name in Connections._fields)) for rank in ranks}


def join_first(store: distributed.Store, host: str, rank: int) -> Connections:
    def connect(name: str) -> socket.socket:
        connection = socket.create_connection((host, port), _HELLO_SECONDS)
        connection.sendall(
            Frame.of_json(FrameKind.HELLO, {"release": __version__, "rank": rank, "name": name}).encode()
        )
        return _without_delay(connection)

    try:
        port = int(store.get(_PORT_KEY))
        return Connections(*map(connect, Connections._fields))
    except (OSError, distributed.DistError) as error:
        raise FailedPrecondition(f"The executor at {host} waits for no rank {rank}. See its --local-ranks.") from error


def await_welcome(lifeline: socket.socket, timeout: float) -> dict[str, Any]:
    """Returns rank 0's welcome, which comes once all ranks have joined."""
    lifeline.settimeout(timeout)
    try:
        frame = receive(lifeline)
    except TimeoutError:
        raise FailedPrecondition(f"Not all ranks joined within {timeout:g} seconds (--join-timeout).") from None
    except OSError:
        frame = Frame(FrameKind.STOP)
    if frame.kind is not FrameKind.WELCOME:
        raise FailedPrecondition(frame.text() or "The executor stopped before all ranks had joined. Its log says why.")
    return frame.json()


def find_own_hardware(choice: str, index: int, on_this_machine: int) -> Hardware:
    """Returns this rank's device. A machine's ranks take its visible GPUs in order."""
    if choice != "cpu" and torch.cuda.is_available():
        if torch.cuda.device_count() < on_this_machine:
            raise FailedPrecondition(
                f"{on_this_machine} ranks are to run on this machine, which has {torch.cuda.device_count()} visible "
                "GPUs. Lower --tensor-parallel, or run some on other machines with --local-ranks."
            )
        torch.cuda.set_device(index)
    return find_hardware(choice)


def require_alike(store: distributed.Store, rank: int, facts: dict[str, Any]) -> None:
    """Ranks that differ in these would give wrong answers together."""
    if rank == 0:
        store.set("loradock/facts", json.dumps(facts))
        return
    first = json.loads(store.get("loradock/facts"))
    for name, value in facts.items():
        if first.get(name) != value:
            raise FailedPrecondition(f"Its {name} is {value}, but that of rank 0 is {first.get(name)}.")


def form_group(store: distributed.Store, ranks: Ranks, host: str, hardware: Hardware) -> Ranks:
    """Returns `ranks` with their process group. `host` is this machine's address, as the other ranks reach it."""
    store = distributed.PrefixStore("group", store)
    group: Any
    if hardware.gpu:
        if host == LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        distributed.init_process_group(
            "nccl",
            store=store,
            rank=ranks.rank,
            world_size=ranks.size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=hardware.device,
        )
        group = distributed.group.WORLD
    else:
        # Left to itself, gloo would listen at whatever the machine's name stands for.
        options = distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _COLLECTIVE_TIMEOUT
        group = distributed.ProcessGroupGloo(store, ranks.rank, ranks.size, options)
    return Ranks(ranks.rank, ranks.size, group, ranks.on_this_machine)


def _read_hello(connection: socket.socket, missing: set[tuple[int, str]]) -> tuple[int, str]:
    connection.settimeout(_HELLO_SECONDS)
    hello = receive(connection).json()
    if hello.get("release") != __version__:
        raise FailedPrecondition(f"The executor is loradock {__version__}, and all ranks must be the same release.")
    named = (hello.get("rank"), hello.get("name"))
    for one in missing:
        if one == named:
            return one
    waiting = ", ".join(map(str, sorted({rank for rank, _ in missing})))
    raise FailedPrecondition(f"The executor waits for no rank {quote(str(named[0]), 20)}, but for these: {waiting}.")


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection

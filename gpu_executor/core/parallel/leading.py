"""Shows all ranks as one `Device`. Rank 0 passes on each call of the engine, and then carries it out itself."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_executor.core.parallel.frames import Frame, FrameKind, step_frame
from gpu_executor.core.parallel.peers import Peer
from gpu_executor.core.runner.runner import Runner
from gpu_executor.core.runner.step import Copy, SlotMemory, StateMemory


class AllRanks:
    def __init__(self, runner: Runner, peers: Sequence[Peer], host_cache: mmap.mmap) -> None:
        self.pool = _AllPools(runner.pool, peers, host_cache)
        self.states = runner.states and _AllStates(runner.states, peers)
        self.limits = runner.limits
        self.tower = runner.tower
        self.forward = runner.forward
        self.sample = runner.sample
        runner.announce = lambda launch: tell(peers, step_frame(launch))
        self._runner = runner
        self._peers = peers

    def copy_page(self, source: int, target: int) -> None:
        tell(self._peers, Frame(FrameKind.COPY_PAGE, (source, target)))
        self._runner.copy_page(source, target)


def tell(peers: Sequence[Peer], frame: Frame) -> None:
    encoded = frame.encode()
    for peer in peers:
        peer.orders.sendall(encoded)


class _AllPools:
    """Shows all ranks' pools as one large one. Every rank has its shard of an adapter at the same offset."""

    def __init__(self, own: SlotMemory, peers: Sequence[Peer], host_cache: mmap.mmap) -> None:
        self._own = own
        self._peers = peers
        self._ranks = 1 + len(peers)
        self._host_cache = host_cache
        self._loads = 0
        self.size = own.size * self._ranks

    def load(self, slot: int, offset: int, size: int, host_offset: int) -> Copy:
        offset, size = self._per_rank(offset, size)
        for peer in self._peers:
            place = host_offset + peer.rank * size
            if peer.remote:  # its host cache is a smaller likeness of this one
                content = memoryview(self._host_cache)[place : place + size]
                place = host_offset // self._ranks
                peer.send_adapter(place, content)
            tell([peer], Frame(FrameKind.LOAD, (slot, offset, size, place)))
        self._loads += 1
        return _AllCopies(self._own.load(slot, offset, size, host_offset), self._peers, self._loads)

    def clear(self, slot: int, offset: int, size: int) -> None:
        arguments = (slot, *self._per_rank(offset, size))
        tell(self._peers, Frame(FrameKind.CLEAR, arguments))
        self._own.clear(*arguments)

    def move(self, slot: int, offset: int, size: int, new_offset: int) -> None:
        arguments = (slot, *self._per_rank(offset, size, new_offset))
        tell(self._peers, Frame(FrameKind.MOVE, arguments))
        self._own.move(*arguments)

    def _per_rank(self, *amounts: int) -> list[int]:
        return [amount // self._ranks for amount in amounts]


@dataclass(frozen=True)
class _AllCopies:
    own: Copy
    peers: Sequence[Peer]
    number: int  # each rank finishes its loads in order

    def query(self) -> bool:
        return all(peer.loads_finished >= self.number for peer in self.peers) and self.own.query()


@dataclass(frozen=True)
class _AllStates:
    own: StateMemory
    peers: Sequence[Peer]

    def clear(self, state: int) -> None:
        tell(self.peers, Frame(FrameKind.CLEAR_STATE, (state,)))
        self.own.clear(state)

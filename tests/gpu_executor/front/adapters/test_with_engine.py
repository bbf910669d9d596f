"""The real registry and the real engine together, where the host cache is small. Adapters take one page each."""

import itertools
import mmap
from dataclasses import replace

import pytest

from gpu_executor import protocol
from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.record import DeviceAdapterInfo, ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity
from tests.support.simulated import SimulatedEngine, solo_answer

SIZE = mmap.PAGESIZE
TURN = 0.1
A_LOAD_AND_A_FEW_STEPS = 15


class Executor(SimulatedEngine):
    """Each of the loader's jobs takes a turn."""

    def __init__(self, owners, host_cache, **settings):
        sizes = [SIZE] * len(owners)
        super().__init__(sizes, 1000 * SIZE, owners=owners, host_cache=host_cache * SIZE, step_tokens=512, **settings)
        capacity = Capacity(self.engine.slots.pool.count, 1000 * SIZE, host_cache * SIZE, 1000 * SIZE, max_pulls=4)
        self._jobs = []
        self._leases = {}
        self.registry = AdapterRegistry(capacity, self._send, self._jobs.append)

    def request(self, adapter, max_tokens):
        key = self.offers[adapter].key
        self.registry.acquire(ResolvedVersion(key.tenant, key.digest, 1, key.digest, SIZE), 0)
        answer = self.submit([1], adapter, max_tokens, key.tenant)
        self._leases[answer.id] = key
        return answer

    def turn(self):
        super().turn()
        due = self._jobs.copy()
        self._jobs.clear()
        for job in due:
            match job:
                case jobs.Pull():
                    self.registry.pulled(job.key, DeviceAdapterInfo(SIZE))
                case jobs.Write():
                    self.registry.written(job.key)
                case jobs.Spill():
                    self.registry.spilled(job.key)
                case jobs.Restore():
                    self.registry.restored(job.key)

    def turns(self, count):
        for _ in range(count):
            self.turn()

    def receive(self, event):
        match event:
            case protocol.Fetch():
                self.registry.fetch(event.key)
            case protocol.Release():
                self.registry.offer_released(event.key)
            case protocol.Loaded():
                self.registry.slot_loaded(event.key)
            case protocol.Snapshot():
                self.registry.slots_seen(slot.key for slot in event.slots)
            case _:
                super().receive(event)
        if isinstance(event, protocol.Ended):
            self.registry.release(self._leases.pop(event.request_id))

    def _send(self, command):
        if isinstance(command, protocol.Offer):  # the simulated pool knows an adapter by its offset
            command = replace(command, offset=int(command.key.digest))
        self.inbox.append(command)


@pytest.mark.parametrize(
    ("queued", "settings", "head_start"),
    [
        (60, {"max_slots": 4, "max_batch": 16}, 60),
        (20, {"max_slots": 30, "max_batch": 4}, 60),
        (300, {"max_slots": 4, "max_batch": 16}, 2),
    ],
    ids=["for slots", "for rows", "for pulls"],
)
def test_adapters_that_one_tenant_has_waiting_do_not_keep_out_anothers_cold_one(queued, settings, head_start):
    executor = Executor(["a"] * queued + ["b"], host_cache=8, **settings)
    for adapter in range(queued):
        executor.request(adapter, 300)
    executor.turns(head_start)
    answer = executor.request(queued, 1)
    executor.turns(A_LOAD_AND_A_FEW_STEPS)
    assert answer.tokens == solo_answer([1], queued, 1)


def test_a_displaced_stream_keeps_its_bound_with_a_host_cache_of_one_adapter():
    executor = Executor(["a"] * 31, host_cache=1, max_slots=1, max_batch=4, slot_wait=1.0, slot_drain=2.0)
    stream = executor.request(0, 150)
    executor.turns(8)
    for adapter in range(1, 31):
        executor.request(adapter, 15)
    lengths = []
    for _ in range(250):
        executor.turn()
        lengths.append(len(stream.tokens))
    longest_pause = max(len(list(same)) for _, same in itertools.groupby(lengths))
    assert executor.engine.counters.preemptions >= 2
    assert longest_pause <= (1.0 + 2.0) / TURN + A_LOAD_AND_A_FEW_STEPS
    assert stream.tokens == solo_answer([1], 0, len(stream.tokens))

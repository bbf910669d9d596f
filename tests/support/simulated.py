"""A device without tensors. It keeps what each KV place and each slot holds, so that a mistake in the engine's
bookkeeping changes a token or trips an assertion."""

from collections import deque
from dataclasses import dataclass

from gpu_executor.engine.loop import Engine
from gpu_executor.engine.messages import AdapterKey, Offer
from gpu_executor.engine.settings import EngineSettings
from gpu_executor.runtime.step import Limits, Result
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS
from tests.support.engine import Driver, TurnClock

VOCABULARY = 50
BASE = -1


def solo_answer(prompt, adapter, max_tokens, stop_token_ids=()):
    state, answer = None, []
    for token in prompt:
        state = _advance(state, adapter, token)
    while len(answer) < max_tokens and not (answer and answer[-1] in stop_token_ids):
        answer.append(state % VOCABULARY)
        state = _advance(state, adapter, answer[-1])
    return answer


def _advance(state, adapter, token):
    return hash((state or 0, adapter, token))


@dataclass
class Held:
    adapter: int
    offset: int
    size: int
    copied: bool

    def query(self):
        return self.copied


class SimulatedPool:
    """An adapter is a number, which is also its place in the host cache."""

    def __init__(self, size, uncollected):
        self.size, self.slots, self.instant_copies = size, {}, True
        self._uncollected = uncollected

    def load(self, slot, offset, size, host_offset):
        assert slot not in self.slots
        self.slots[slot] = Held(host_offset, offset, size, self.instant_copies)
        self._assert_apart()
        return self.slots[slot]

    def clear(self, slot, offset, size):
        held = self.slots.pop(slot)
        assert (held.offset, held.size, held.copied) == (offset, size, True)
        assert not any(chunk.slot == slot for launched in self._uncollected for chunk in launched.chunks)

    def move(self, slot, offset, size, new_offset):
        assert (self.slots[slot].offset, self.slots[slot].size) == (offset, size) and new_offset < offset
        self.slots[slot].offset = new_offset
        self._assert_apart()

    def finish_copies(self):
        for held in self.slots.values():
            held.copied = True

    def _assert_apart(self):
        end = 0
        for held in sorted(self.slots.values(), key=lambda held: held.offset):
            assert held.offset >= end
            end = held.offset + held.size
        assert end <= self.size


class SimulatedDevice:
    def __init__(self, limits, pool_size):
        self.limits, self.uncollected, self.fast = limits, deque(), False
        self.pool = SimulatedPool(pool_size, self.uncollected)
        self.broken_adapters = set()  # their logits are not finite
        self._kv, self._sampled = {}, {}

    def launch(self, step):
        assert sum(len(chunk.ids) for chunk in step.chunks) <= self.limits.max_step_tokens
        assert [chunk.slot for chunk in step.chunks] == sorted(chunk.slot for chunk in step.chunks)
        assert len({chunk.row for chunk in step.chunks}) == len(step.chunks)
        result = Result({}, {}, {})
        for chunk in step.chunks:
            self._run(chunk, result)
        self.uncollected.append(_Launched(self, step.chunks, result))
        return self.uncollected[-1]

    def _run(self, chunk, result):
        assert chunk.slot == NO_SLOT or self.pool.slots[chunk.slot].copied
        adapter = BASE if chunk.slot == NO_SLOT else self.pool.slots[chunk.slot].adapter
        places = [(chunk.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(chunk.position + len(chunk.ids))]
        for place, token in zip(places[chunk.position :], chunk.ids, strict=True):
            self._kv[place] = adapter, self._sampled[~token] if token < 0 else token
        state = None
        for place in places:
            state = _advance(state, *self._kv[place])
        if chunk.sampling:
            self._sampled[chunk.row] = state % VOCABULARY
            result.tokens[chunk.row] = state % VOCABULARY, float("nan" if adapter in self.broken_adapters else 0)
        if chunk.targets:
            result.targets[chunk.row] = [float(token) for token in chunk.targets]


class _Launched:
    replayed = False

    def __init__(self, device, chunks, result):
        self._device, self.chunks, self._result = device, chunks, result

    def done(self):
        return self._device.fast

    def result(self):
        assert self._device.uncollected.popleft() is self
        return self._result


class SimulatedEngine(Driver):
    """Adapter n takes sizes[n] bytes. Each turn takes a tenth of a second."""

    def __init__(self, sizes, pool_size=1000, max_batch=8, max_slots=2, step_tokens=64, kv_pages=500, **settings):
        self.device = SimulatedDevice(Limits(max_batch, max_slots, step_tokens, 10_000, kv_pages), pool_size)
        self.clock = TurnClock(0.1)
        super().__init__(Engine(EngineSettings(model="none", **settings), self.device, self.clock))
        self.offers = {n: Offer(AdapterKey("default", str(n)), n, size, False) for n, size in enumerate(sizes)}

    @property
    def resident(self):
        """Next to be evicted first."""
        return [int(key.digest) for key in self.engine.slots.resident]

    def keys(self, *adapters):
        return tuple(self.offers[adapter].key for adapter in adapters)

"""A device without tensors. It keeps what each KV index and each slot holds, so that a mistake in the engine's
bookkeeping changes a token or trips an assertion."""

import math
from collections import deque
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

import numpy as np

from gpu_executor.core.runner.step import MAX_SAVES, NO_PAGE, EngineLimits, Result, Score, Scores, last_token_of
from gpu_executor.core.scheduler.loop import Engine
from gpu_executor.protocol import AdapterKey, Offer
from gpu_executor.settings import EngineSettings
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS
from testkit.engine import Driver, TurnClock

VOCABULARY = 50
BASE = -1
HABITUAL = 1000


def solo_answer(prompt, adapter, max_tokens, stop_token_ids=(), seed=0, adapter_from=0):
    state = None
    answer = []
    for position, token in enumerate(prompt):
        state = _advance(state, adapter if position >= adapter_from else BASE, token)
    while len(answer) < max_tokens and not (answer and answer[-1] in stop_token_ids):
        answer.append(_next_token(state, (answer or prompt)[-1], seed))
        state = _advance(state, adapter, answer[-1])
    return answer


def solo_pooled(prompt, adapter, first):
    states = accumulate(((adapter, token) for token in prompt), _advance_by, initial=0)
    return [[state % VOCABULARY] for state in list(states)[first + 1 :]]


def _next_token(state, last, seed):
    """From the seed HABITUAL on, three tokens of four count on from the last, so that drafts are often right."""
    if seed >= HABITUAL and state // VOCABULARY % 4:
        return (last + 1) % VOCABULARY
    return (state + seed) % VOCABULARY


def _advance_by(state, adapter_and_token):
    return _advance(state, *adapter_and_token)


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
    """An adapter is a number, which is also its offset in the host cache."""

    def __init__(self, size, uncollected):
        self.size = size
        self.slots = {}
        self.instant_copies = True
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


class SimulatedStates:
    """A state is the hash of all tokens that have gone into it. One that is zero is absent from `values`."""

    def __init__(self, uncollected):
        self.values = {}
        self._uncollected = uncollected

    def clear(self, state):
        assert not any(state in states_of(chunk) for launched in self._uncollected for chunk in launched.chunks)
        self.values.pop(state, None)


def states_of(chunk):
    return {chunk.states.source, *written_states(chunk)}


def written_states(chunk):
    return [chunk.states.live, *(target for _, target in chunk.states.saves)]


class SimulatedDevice:
    def __init__(self, limits, pool_size):
        self.limits = limits
        self.uncollected = deque()
        self.fast = False
        self.pool = SimulatedPool(pool_size, self.uncollected)
        self.states = SimulatedStates(self.uncollected) if limits.states else None
        self.broken_adapters = set()  # their logits are not finite
        self.tokens_run = 0
        self.last_step_tokens = 0
        self._kv = {}
        self._window_kv = {}
        self._angles = {}
        self._sampled = {}
        self._unsampled = None

    def forward(self, step):
        """Like a layer of the model, it stores the keys and values of all chunks before it reads any."""
        tokens = sum(len(chunk.ids) for chunk in step.chunks)
        assert self._unsampled is None
        assert tokens <= self.limits.max_step_tokens
        assert all(chunk.ids for chunk in step.chunks)
        assert [chunk.slot for chunk in step.chunks] == sorted(chunk.slot for chunk in step.chunks)
        assert len(step.chunks) <= self.limits.max_batch
        by_row = [chunk.row for chunk in step.chunks if self.states or chunk.sampling or chunk.readout]
        assert len(set(by_row)) == len(by_row)
        if self.states:
            self._check_routes(step.chunks)
        samples = sum(chunk.num_sampled for chunk in step.chunks)
        assert samples <= self.limits.max_batch or tokens <= self.limits.max_samples
        written = [index for chunk in step.chunks for index in self._store(chunk)]
        assert len(set(written)) == tokens
        for chunk in step.chunks:
            self._check_context(chunk)
        self.tokens_run += tokens
        self.last_step_tokens = tokens
        self._unsampled = step
        return step

    def sample(self, step, masks=None):
        assert step is self._unsampled
        self._unsampled = None
        result = Result({}, {}, {})
        for chunk in step.chunks:
            if chunk.sampling:
                result.tokens[chunk.row] = [self._sample(chunk, back) for back in reversed(range(chunk.num_sampled))]
            if isinstance(chunk.readout, Score):
                result.readouts[chunk.row] = self._score(chunk)
            elif chunk.readout:
                result.readouts[chunk.row] = self._pool(chunk)
        self.uncollected.append(_Launched(self, step.chunks, result))
        return self.uncollected[-1]

    tower = None

    def copy_page(self, source, target):
        for offset in range(PAGE_TOKENS):
            for cache in (self._kv, self._angles):
                cache[target, offset] = cache.get((source, offset))

    def _check_routes(self, chunks):
        written = [state for chunk in chunks for state in written_states(chunk)]
        assert len(set(written)) == len(written) and max(written) < self.limits.states
        for chunk in chunks:
            source, live, saves = chunk.states
            assert len(saves) <= MAX_SAVES and all(0 < stop <= len(chunk.ids) for stop, _ in saves)
            assert source == live or source not in written
            assert not any(state in self.states.values for state in written_states(chunk) if state != source)

    def _adapter(self, chunk):
        if chunk.slot == NO_SLOT:
            return BASE
        assert self.pool.slots[chunk.slot].copied
        return self.pool.slots[chunk.slot].adapter

    def _store(self, chunk):
        kv_indices = _kv_indices(chunk, chunk.position)
        if self.states:
            state = self.states.values.get(chunk.states.source)
            stores = [*chunk.states.saves, (len(chunk.ids) - len(chunk.drafts), chunk.states.live)]
        for at, (index, token) in enumerate(zip(kv_indices, chunk.ids, strict=True), chunk.position):
            if token == last_token_of(chunk.row):
                token = self._sampled[chunk.row]
            self._kv[index] = self._adapter(chunk), token
            self._angles[index] = chunk.rope_offset
            if self.limits.window:
                self._window_kv[_window_index(chunk, at)] = *self._kv[index], at, chunk.rope_offset
            if self.states:
                state = _advance(state, *self._kv[index])
                self.states.values |= {target: state for stop, target in stores if chunk.position + stop == at + 1}
        return kv_indices

    def _check_context(self, chunk):
        kv_indices = _kv_indices(chunk, 0)
        assert {self._angles[index] for index in kv_indices} == {chunk.rope_offset}
        if self.states:
            values = (self._kv[index] for index in kv_indices[: len(kv_indices) - len(chunk.drafts)])
            assert self.states.values[chunk.states.live] == reduce(_advance_by, values, None)
        if window := self.limits.window:
            for at in range(max(chunk.position + 1 - window, 0), len(kv_indices)):
                assert self._window_kv[_window_index(chunk, at)] == (*self._kv[kv_indices[at]], at, chunk.rope_offset)

    def _score(self, chunk):
        """Each target's log-probability is its id. All but the last also follow in the chunk."""
        targets, _, first = chunk.readout
        assert list(chunk.ids[first + 1 :]) == list(targets[: len(chunk.ids) - first - 1])
        is_broken = chunk.sampling is None and self._adapter(chunk) in self.broken_adapters
        return Scores([math.nan if is_broken else float(token) for token in targets], [], [])

    def _pool(self, chunk):
        """A row for each pooled position of the chunk, which depends on all before it."""
        states = accumulate((self._kv[index] for index in _kv_indices(chunk, 0)), _advance_by, initial=0)
        rows = [
            [state % VOCABULARY] for state in list(states)[1 + max(chunk.position, chunk.readout.positions.start) :]
        ]
        return np.array(rows) * (math.nan if self._adapter(chunk) in self.broken_adapters else 1)

    def _sample(self, chunk, back):
        """After the chunk's last token but `back`."""
        switch = self.limits.rope_switch
        kv_indices = _kv_indices(chunk, 0)
        del kv_indices[len(kv_indices) - back :]
        assert chunk.rope_offset == (switch if len(kv_indices) > switch else 0)
        state = reduce(_advance_by, (self._kv[index] for index in kv_indices), None)
        token = _next_token(state, self._kv[kv_indices[-1]][1], chunk.sampling.seed)
        self._sampled[chunk.row] = None if chunk.drafts else token
        return token, math.nan if self._adapter(chunk) in self.broken_adapters else 0.0


def _kv_indices(chunk, start):
    positions = range(start, chunk.position + len(chunk.ids))
    return [(chunk.page_table[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in positions]


def _window_index(chunk, at):
    assert (
        len(chunk.window_page_table) == len(chunk.page_table) and chunk.window_page_table[at // PAGE_TOKENS] != NO_PAGE
    )
    return chunk.window_page_table[at // PAGE_TOKENS], at % PAGE_TOKENS


class _Launched:
    replayed = False

    def __init__(self, device, chunks, result):
        self._device = device
        self.chunks = chunks
        self._result = result

    def done(self):
        return self._device.fast

    def result(self):
        assert self._device.uncollected.popleft() is self
        return self._result


class SimulatedEngine(Driver):
    """Adapter n takes sizes[n] bytes, and belongs to the tenant owners[n]. A turn takes `turn_seconds`.

    `window` is its tokens and its pages.
    """

    def __init__(
        self,
        sizes,
        pool_size=1000,
        max_batch=8,
        max_slots=2,
        step_tokens=64,
        kv_pages=500,
        owners=None,
        host_cache=math.inf,
        turn_seconds=0.1,
        states=0,
        spare_samples=0,
        window=(0, 0),
        rope_switch=0,
        **settings,
    ):
        limits = EngineLimits(
            max_batch,
            max_slots,
            step_tokens,
            10_000,
            kv_pages,
            *window,
            rope_switch=rope_switch,
            states=states,
            spare_samples=spare_samples,
        )
        self.device = SimulatedDevice(limits, pool_size)
        self.clock = TurnClock(turn_seconds)
        super().__init__(Engine(EngineSettings(model="none", **settings), self.device, self.clock, host_cache))
        for n, size in enumerate(sizes):
            owner = owners[n] if owners else "default"
            self.offers[n] = Offer(AdapterKey(owner, str(n)), n, size, False)

    @property
    def resident(self):
        """Next to be evicted first."""
        return [int(key.digest) for key in self.engine.slots.pool.resident]

    def keys(self, *adapters):
        return tuple(self.offers[adapter].key for adapter in adapters)

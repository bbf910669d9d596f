"""Drives queue, scheduler, slots and KV pages through random moves, and checks their books after each one."""

import itertools
from collections import Counter

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpu_executor import protocol
from gpu_executor.core.runner.step import NO_PAGE
from gpu_executor.core.scheduler.request import State
from loradock.errors import Unavailable
from tests.support.simulated import BASE, HABITUAL, VOCABULARY, SimulatedEngine, solo_answer, solo_pooled

SIZES = [100, 100, 250, 400, 650, 100, 1200]
BROKEN = 5
TOO_LARGE = 6
TENANTS = ["one", "two", "three"]
OWNERS = [["one"] * len(SIZES), ["one", "one", "two", "one", "three", "two", "one"]]
adapters = st.sampled_from(range(len(SIZES)))
# Three long stems, so that prompts share prefixes.
prompts = st.builds(lambda stem, length: [stem + n % 7 for n in range(length)], st.integers(0, 2), st.integers(1, 50))
invocations = st.sampled_from([99, 99, 1, 2, 9])  # how many of a prompt's last tokens the adapter computes


class SlowFront(SimulatedEngine):
    """Answers a Fetch only when told to, and holds the engine to the protocol."""

    def __init__(self, **options):
        super().__init__(SIZES, **options)
        self.fetching = []
        self.offered = set()
        self.device.pool.instant_copies = False
        self.device.broken_adapters.add(BROKEN)

    def receive(self, event):
        match event:
            case protocol.Fetch(key):
                assert int(key.digest) not in (*self.fetching, *self.offered)
                self.fetching.append(int(key.digest))
            case protocol.Release(key):
                self.offered.remove(int(key.digest))
                assert all(held.copied for held in self.device.pool.slots.values() if held.adapter == int(key.digest))
            case _:
                super().receive(event)  # a second ending, or a token after the first, is a KeyError here

    def offer(self, adapter):
        self.fetching.remove(adapter)
        self.offered.add(adapter)
        self.inbox.append(self.offers[adapter])

    def answer_all(self):
        for adapter in list(self.fetching):
            self.offer(adapter)
        self.device.pool.finish_copies()


class EngineMachine(RuleBasedStateMachine):
    front = None

    @initialize(
        max_batch=st.integers(1, 5),
        max_slots=st.integers(1, 4),
        step_tokens=st.sampled_from([3, 16, 64]),
        kv_pages=st.sampled_from([6, 9, 40]),
        eviction=st.sampled_from(["lru", "fifo"]),
        prefix_cache=st.booleans(),
        spare_states=st.sampled_from([0, 0, 0, 2, 3, 20]),
        spare_samples=st.sampled_from([0, 3, 32, 32]),
        window=st.sampled_from([(0, 0), (0, 0), (5, 3), (16, 5), (20, 4), (33, 12), (9, 40)]),
        rope_switch=st.sampled_from([0, 0, 32, 41]),
        owners=st.sampled_from(OWNERS),
        turn_seconds=st.sampled_from([0.1, 0.02]),  # the quicker lets steps skip their rounds
    )
    def start(self, spare_states, **options):
        if spare_states:
            options |= {"states": options["max_batch"] + spare_states, "window": (0, 0)}
        self.front = SlowFront(slot_wait=0.3, slot_drain=0.4, **options)
        self.owners = options["owners"]
        self.expected = []
        self.pooled = []
        self.may_fail = set()
        self.cancelled = set()
        self.ever_pinned = False

    @rule(
        prompt=prompts,
        adapter=st.none() | adapters,
        length=st.integers(1, 45),
        stop=st.booleans(),
        scores=st.booleans(),
        samples=st.sampled_from([1, 1, 2, 6]),
        tenant=st.sampled_from(TENANTS),
        invocation=invocations,
        priority=st.sampled_from([0, 0, -1, 3]),
        save_at=st.sampled_from([(), (), (20,), (16, 32, 48)]),
        cache_answer=st.booleans(),
    )
    def arrive(self, prompt, adapter, length, stop, scores, samples, tenant, invocation, **others):
        adapter_from = max(len(prompt) - invocation, 0) if adapter is not None else 0
        if adapter is not None:
            tenant = self.owners[adapter]
        stops = frozenset(range(0, VOCABULARY, 10) if stop else ())
        options = {"stop_token_ids": stops, "prompt_logprobs": scores, "adapter_from": adapter_from}
        options |= others | {"seed": HABITUAL}
        if samples == 1:
            answers = [self.front.submit(prompt, adapter, length, tenant, **options)]
        else:
            answers = self.front.submit_samples(samples, prompt, adapter, length, tenant, **options)
        for seed, answer in enumerate(answers):
            solo = solo_answer(
                prompt, BASE if adapter is None else adapter, length, stops, HABITUAL + seed, adapter_from
            )
            self.expected.append((answer, adapter, solo, range(1, len(prompt)) if scores and seed == 0 else None))

    @precondition(lambda self: self.expected)
    @rule(index=st.integers(0, 3), added=st.integers(1, 5), samples=st.sampled_from([1, 2]))
    def continue_a_chat(self, index, added, samples):
        answer, adapter, *_ = self.expected[-1 - index % len(self.expected)]
        prompt = answer.prompt + answer.tokens + [1] * added
        if len(prompt) <= 85:  # so that the smallest KV cache holds it
            self.arrive(prompt, adapter, 10, False, False, samples, TENANTS[0], invocation=999)

    @rule(prompt=prompts, adapter=adapters, mode=st.sampled_from(["last", "none"]), first=st.sampled_from([0, 0, 20]))
    def arrive_to_be_pooled(self, prompt, adapter, mode, first):
        first = len(prompt) - 1 if mode == "last" else min(first, len(prompt) - 1)
        pooling = protocol.Pooling(mode, (), range(first, len(prompt)))
        answer = self.front.submit(prompt, adapter, 0, self.owners[adapter], pooling=pooling)
        self.expected.append((answer, adapter, [], None))
        self.pooled.append((answer, solo_pooled(prompt, adapter, first)))

    @rule(prompts=st.lists(prompts, min_size=2, max_size=4), adapter=adapters, label=st.integers(1, 20))
    def arrive_to_be_scored(self, prompts, adapter, label):
        shared = {"prompt_id": -1 - len(self.expected), "prompt_logprobs": True}
        for prompt in prompts:
            ids = prompt + [3] * label
            answer = self.front.submit(
                ids, adapter, 0, self.owners[adapter], prompt_logprobs_from=len(prompt), **shared
            )
            self.expected.append((answer, adapter, [], range(len(prompt), len(ids))))

    @precondition(lambda self: len(self.front.open) < 8)
    @rule(requests=st.lists(st.tuples(prompts, st.integers(0, 4), invocations), min_size=2, max_size=5))
    def arrive_together(self, requests):
        for prompt, adapter, invocation in requests:
            self.arrive(prompt, adapter, 40, stop=False, scores=False, samples=1, tenant=None, invocation=invocation)

    @rule(turns=st.integers(1, 25), prompt_front=st.booleans(), fast_device=st.booleans())
    def run(self, turns, prompt_front, fast_device):
        self.front.device.fast = fast_device
        for _ in range(turns):
            if prompt_front:
                self.front.answer_all()
            self.front.turn()
            self.books_balance()

    @precondition(lambda self: self.expected)
    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        answer = self.expected[-1 - index % len(self.expected)][0]
        self.cancelled.add(answer.id)
        self.front.inbox.append(protocol.Cancel(answer.id))

    @precondition(lambda self: self.front.fetching)
    @rule(index=st.integers(0, 3), fails=st.booleans())
    def answer_fetch(self, index, fails):
        adapter = self.front.fetching[index % len(self.front.fetching)]
        if not fails:
            return self.front.offer(adapter)
        self.front.fetching.remove(adapter)
        self.may_fail |= {answer.id for answer, used, _, _ in self.expected if used == adapter}
        self.front.inbox.append(protocol.FetchFailed(*self.front.keys(adapter), Unavailable("unreachable")))

    @rule()
    def finish_copies(self):
        self.front.device.pool.finish_copies()

    @rule(adapter=adapters)
    def delete(self, adapter):
        self.front.inbox.append(protocol.Drop(*self.front.keys(adapter)))

    @rule(chosen=st.lists(adapters, max_size=3), message=st.sampled_from([protocol.SetPins, protocol.Preload]))
    def pin_or_preload(self, chosen, message):
        self.ever_pinned |= message is protocol.SetPins
        self.front.inbox.append(message(self.front.keys(*chosen)))

    @invariant()
    def books_balance(self):
        engine, device = self.front.engine, self.front.device
        scheduler, slots = engine.scheduler, engine.slots.pool
        in_flight = engine._in_flight.scheduled.work if engine._in_flight else []
        holders = {*scheduler.running, *(request for request, _ in in_flight)}
        assert all(request.row < 0 and not request.kv.page_table and not request.slot for request in scheduler.queue)
        assert all(request.row == chunk.row for request, chunk in in_flight)
        for request in holders:
            chunks = [chunk for owner, chunk in in_flight if owner is request]
            assert request.num_in_flight_tokens == sum(len(chunk.ids) for chunk in chunks)
            assert request.num_scheduled_tokens <= request.kv.capacity
        assert not any(request.num_scheduled_tokens for request in scheduler.queue)
        rows = [request.row for request in holders] + scheduler._free_rows
        assert sorted(rows) == list(range(device.limits.max_batch))
        if device.states:
            self.states_balance(holders)

        pages, held = (
            scheduler.kv.paged[0].pool,
            Counter(page for request in holders for page in request.kv.page_table),
        )
        assert sorted([*held, *pages._free, *pages._idle]) == list(range(pages.count))
        for tenant in {
            *(one.tenant for one in scheduler.queue.tenants.values()),
            *(request.tenant for request in holders),
        }:
            own = {page for request in holders if request.tenant is tenant for page in request.kv.page_table}
            assert tenant.num_pages == len(own)
        assert pages._holders == [held[page] for page in range(pages.count)]
        if device.limits.window:
            pages = scheduler.kv.paged[1].pool
            held = Counter(page for request in holders for page in request.kv.window_page_table if page != NO_PAGE)
            assert sorted([*held, *pages._free, *pages._idle]) == list(range(pages.count))
            assert pages._holders == [held[page] for page in range(pages.count)]

        users = Counter(request.slot for request in holders if request.slot)
        assert users == Counter({slot: slot.holders for slot in slots.resident.values()})
        placed = {slot.index: (int(slot.key.digest), slot.offset) for slot in slots.resident.values()}
        assert placed == {index: (held.adapter, held.offset) for index, held in device.pool.slots.items()}
        assert slots.free_bytes == slots.size - sum(slot.size for slot in slots.resident.values())

        sharing = [request for samples in scheduler.kv._samples.values() for request in samples]
        assert Counter(sharing) == Counter(request for request in holders if request.prompt_id is not None)
        assert scheduler._leaving == holders - set(scheduler.running)
        self.queue_is_in_order()

    def states_balance(self, holders):
        kv = self.front.engine.scheduler.kv
        states = kv.states.pool
        held = Counter(request.kv.state_route.live for request in holders)
        held.update(save.state for request in holders for save in request.kv.planned_saves)
        held.update(request.kv.restored_state for request in holders)
        del held[None]
        assert sorted([*held, *states._free, *states._idle]) == list(range(states.count))
        assert states._holders == [held[state] for state in range(states.count)]
        assert self.front.device.states.values.keys().isdisjoint(states._free), "a free state is zero"
        assert all(kv.paged[0].pool.find(page_hash) is not None for page_hash in states._page_by_hash)

    def queue_is_in_order(self):
        scheduler = self.front.engine.scheduler
        queue = scheduler.queue
        waiting = [request for request in scheduler.requests.values() if request.state is State.WAITING]
        assert Counter(queue) == Counter(waiting)
        open_by_tenant = Counter(request.tenant for request in scheduler.requests.values())
        assert open_by_tenant == {one.tenant: one.tenant.num_requests for one in queue.tenants.values()}

        reachable = [group for group in queue.slot_turns if group.parked]
        for tenant in queue.tenants.values():
            reachable += tenant.ready + tenant.parked_new + tenant.parked_resuming
            assert tenant.slot_turns == [group for group in queue.slot_turns if group.queue is tenant]
            for line in (tenant.ready, tenant.parked_new):
                order = [group.first.order for group in line]
                assert order == sorted(order)
        assert Counter(request for group in reachable for request in group.requests) == Counter(waiting)

        slots = self.front.engine.slots
        for group in reachable:
            slot = slots.pool.resident.get(group.adapter)
            if group.parked and slot is not None:
                assert slot.loading or slot in slots._closed, "nothing would wake it"

    @invariant()
    def answers_equal_their_solo_runs(self):
        for answer, solo in self.pooled:
            assert answer.reason != "length" or answer.pooled.tolist() == solo
        for answer, adapter, solo, scored in self.expected:
            assert answer.tokens == solo[: len(answer.tokens)]
            if answer.reason in ("stop", "length"):
                assert answer.tokens == solo and adapter not in (BROKEN, TOO_LARGE)
                assert answer.prompt_logprobs == (None if scored is None else answer.prompt[scored.start :])
            elif answer.reason == "cancelled":
                assert answer.id in self.cancelled
            elif answer.reason == "error":
                no_room = answer.error.reason == "POOL_TOO_SMALL" and (self.ever_pinned or adapter == TOO_LARGE)
                assert no_room or adapter == BROKEN or answer.id in self.may_fail

    def teardown(self):
        """Every request ends, and everything is given back, with no turn beyond those that the engine asks for."""
        if (front := self.front) is None:
            return
        progress = None
        for turn in itertools.count():
            front.answer_all()
            if not front.inbox and front.engine.timeout is None:
                break
            front.turn()
            if turn % 300 == 0:
                before = progress
                progress = [len(answer.tokens) for answer in front.open.values()]
                assert progress != before, "the engine is busy, but no request advances"
        assert not front.open and not front.offered
        assert not front.engine.scheduler.queue.tenants
        assert front.engine.scheduler.kv.num_used_pages == 0
        self.books_balance()
        self.answers_equal_their_solo_runs()


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(
    max_examples=150,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # shrinking a run takes many minutes
)

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from loradock.serving.fairness import RoundRobin, TenantLimiter

TENANTS = st.sampled_from("abcd")


@given(st.lists(st.tuples(st.sampled_from(["add", "urgent", "pop", "pop others", "discard"]), TENANTS), max_size=60))
def test_items_come_out_once_in_their_tenants_order_and_nobody_is_served_twice_while_another_waits(events):
    queue = RoundRobin()
    waiting = {tenant: [] for tenant in "abcd"}
    passed_by = {tenant: set() for tenant in "abcd"}  # who was served since the tenant began to wait for its turn
    for number, (action, tenant) in enumerate(events):
        if action in ("add", "urgent"):
            if not waiting[tenant]:
                passed_by[tenant].clear()
            queue.add(tenant, (tenant, number), urgent=action == "urgent")
            waiting[tenant].insert(0 if action == "urgent" else number, (tenant, number))
            queue.add(tenant, waiting[tenant][-1], urgent=True)  # it is queued, so it stays where it is
        elif action == "discard":
            queue.discard(waiting[tenant].pop() if waiting[tenant] else "absent")
        else:
            ready = {one for one in waiting if waiting[one] and (action == "pop" or one != tenant)}
            item = queue.pop(ready.__contains__)
            assert (item is None) == (not ready)
            if item:
                served = item[0]
                assert served in ready and item == waiting[served].pop(0) and item not in queue
                for other in ready - {served}:
                    assert served not in passed_by[other]
                    passed_by[other].add(served)
                passed_by[served].clear()
        assert len(queue) == sum(map(len, waiting.values()))


@given(st.integers(1, 20), st.none() | st.integers(1, 5), st.lists(st.tuples(TENANTS, st.integers(-4, 4)), max_size=60))
def test_tenants_that_ask_first_stay_within_the_limits_and_never_take_everything_from_another(capacity, most, changes):
    limiter = TenantLimiter(capacity, lambda: set("abcd"), most)
    held = Counter()
    for tenant, amount in changes:
        if amount < 0:
            amount = max(amount, -held[tenant])
            limiter.release(tenant, -amount)
        elif limiter.has_room(tenant, amount):
            limiter.acquire(tenant, amount)
        else:
            is_over_equal_part = held[tenant] + amount > min(capacity // 4, most or capacity)
            assert is_over_equal_part or held.total() + amount > capacity
            continue
        held[tenant] += amount
        assert {one: limiter.held(one) for one in limiter.holders()} == +held
        assert limiter.total == held.total() <= capacity
        assert held[tenant] <= min(max(capacity // 2, 1), most or capacity)


def test_a_quota_is_everything_alone_equal_among_busy_tenants_and_never_shrunk_to_nothing_by_idle_ones():
    assert TenantLimiter(8).quota("a") == TenantLimiter(8, lambda: {"a"}).quota("a") == 8
    two = TenantLimiter(8, lambda: {"a", "b"})
    with two.hold("a", 4):
        assert (two.quota("b"), two.quota("b", capacity=4)) == (4, 2)
    assert two.total == 0
    many = TenantLimiter(8, lambda: {"a", "b", "c", *map(str, range(1000))})
    for tenant in "abc":
        many.acquire(tenant, many.quota(tenant))
    assert [many.held(tenant) for tenant in "abc"] == [4, 2, 1]
    assert many.equal_quota("a") == 1


@given(st.integers(1, 12), st.lists(st.tuples(TENANTS, st.integers(1, 3)), max_size=40))
def test_the_overflow_is_bounded_and_only_for_newcomers_and_tenants_within_an_equal_part(capacity, requests):
    limiter = TenantLimiter(capacity)
    for tenant, amount in requests:
        is_new = not limiter.held(tenant)
        if not limiter.has_room_or_overflow(tenant, amount):
            assert limiter.total + amount > (2 * capacity if is_new else capacity)
            continue
        limiter.acquire(tenant, amount)
        assert limiter.total <= 2 * capacity
        assert limiter.total <= capacity or is_new or limiter.held(tenant) * len(limiter.holders()) <= capacity

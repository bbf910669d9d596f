"""Which version a name means, against a store that answers when and how the test says."""

import asyncio
import time

import pytest

from gpu_executor.front.adapters.record import ResolvedVersion, VersionRoute
from gpu_executor.front.adapters.resolver import Resolution, Resolver
from gpu_executor.front.adapters.store_client import store_slow
from loradock.errors import NotFound, Unavailable

OLD, NEW = (ResolvedVersion("acme", "a", number, f"sha256:{number}", 100) for number in (1, 2))


class Store:
    def __init__(self):
        self.reachable = True
        self.calls = asyncio.Queue()

    async def resolve(self, tenant, reference):
        self.calls.put_nowait(answer := asyncio.get_running_loop().create_future())
        found = await answer
        return found if isinstance(found, VersionRoute) else VersionRoute(found)


@pytest.fixture
def store():
    return Store()


async def resolve(resolver, store, answer, reference="a", tenant="acme", canary_key=None):
    resolving = asyncio.create_task(resolver.resolve(tenant, reference, None, canary_key))
    call = await store.calls.get()
    call.set_exception(answer) if isinstance(answer, Exception) else call.set_result(answer)
    return await resolving


async def test_a_request_never_takes_an_answer_that_was_asked_for_before_it_came(store):
    resolver = Resolver(store, 60, lambda version: True)
    early = asyncio.create_task(resolver.resolve("acme", "a"))
    slow_call = await store.calls.get()
    assert await resolve(resolver, store, NEW) == Resolution(NEW, stale=False)
    slow_call.set_result(OLD)
    assert await early == Resolution(OLD, stale=False)
    assert await resolve(resolver, store, Unavailable("unreachable")) == Resolution(NEW, stale=True)


@pytest.mark.parametrize(("max_stale", "held", "tenant"), [(0, True, "acme"), (60, False, "acme"), (60, True, "zeta")])
async def test_the_last_answer_does_not_serve_if_too_old_not_here_or_anothers(store, max_stale, held, tenant):
    resolver = Resolver(store, max_stale, lambda version: held)
    await resolve(resolver, store, OLD)
    with pytest.raises(Unavailable):
        await resolve(resolver, store, Unavailable("unreachable"), tenant=tenant)
    assert resolver.stale_answers == 0


async def test_a_deleted_name_does_not_come_back_in_an_outage_under_any_reference(store):
    resolver, references = Resolver(store, 60, lambda version: True), ("a", "a@1", OLD.digest)
    for reference in references:
        await resolve(resolver, store, OLD, reference)
    with pytest.raises(NotFound):
        await resolve(resolver, store, NotFound("gone"))
    for reference in references:
        with pytest.raises(Unavailable):
            await resolve(resolver, store, Unavailable("unreachable"), reference)


async def test_requests_neither_wait_for_a_hung_store_nor_pile_up_calls(store):
    resolver = Resolver(store, 60, lambda version: True)
    await resolve(resolver, store, OLD)
    store.reachable = False
    assert [await resolver.resolve("acme", "a") for _ in range(100)] == [Resolution(OLD, stale=True)] * 100
    assert (store.calls.qsize(), resolver.stale_answers) == (1, 100)
    store.calls.get_nowait().set_result(NEW)


async def test_a_call_that_times_out_while_the_store_answers_others_gets_no_older_version(store):
    resolver = Resolver(store, 60, lambda version: True)
    await resolve(resolver, store, OLD)
    with pytest.raises(Unavailable):
        await resolve(resolver, store, store_slow("it did not answer in time"))


async def test_a_waiting_request_takes_the_last_answer_once_the_store_counts_as_unreachable(store):
    resolver = Resolver(store, 60, lambda version: True)
    await resolve(resolver, store, OLD)
    waiting = asyncio.create_task(resolver.resolve("acme", "a"))
    call = await store.calls.get()
    store.reachable = False
    assert await waiting == Resolution(OLD, stale=True)
    call.set_result(NEW)


async def test_a_very_tight_deadline_is_not_blamed_on_the_store(store):
    resolver = Resolver(store, 60, lambda version: True)
    waiting = asyncio.create_task(resolver.resolve("acme", "a", time_left=0.0))
    call = await store.calls.get()
    for _ in range(5):
        await asyncio.sleep(0)
    call.set_result(NEW)
    assert await waiting == Resolution(NEW, stale=False)


async def test_a_key_keeps_its_side_of_a_canary_while_the_store_is_unreachable(store):
    resolver = Resolver(store, 60, lambda version: True)

    async def sides(answer):
        return [(await resolve(resolver, store, answer, canary_key=f"user-{n}")).version for n in range(20)]

    before = await sides(VersionRoute(OLD, NEW, 0.5))
    resolver.remember_pin(OLD, time.monotonic())
    assert set(before) == {OLD, NEW}
    assert await sides(Unavailable("unreachable")) == before


async def test_in_an_outage_the_current_version_stands_in_for_a_canary_that_is_not_here(store):
    resolver = Resolver(store, 60, lambda version: version == OLD)
    assert await resolve(resolver, store, VersionRoute(OLD, NEW, 1), canary_key="user") == Resolution(NEW)
    assert await resolve(resolver, store, Unavailable("unreachable"), canary_key="user") == Resolution(OLD, stale=True)


async def test_a_request_for_a_removed_alias_does_not_cost_the_name_its_last_answer(store):
    resolver = Resolver(store, 60, lambda version: True)
    await resolve(resolver, store, NEW)
    await resolve(resolver, store, OLD, "a@old")
    with pytest.raises(NotFound):
        await resolve(resolver, store, NotFound("gone"), "a@old")
    assert await resolve(resolver, store, Unavailable("unreachable")) == Resolution(NEW, stale=True)
    with pytest.raises(Unavailable):
        await resolve(resolver, store, Unavailable("unreachable"), "a@old")

"""Chooses whom to preempt when rows or KV pages run out. `running` is always oldest first.

A tenant takes from another only while that one is left with at least as much. So nothing is taken back and forth, and
no tenant loses its last running request to a newcomer.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from operator import attrgetter

from gpu_executor.core.scheduler.cache_groups import Shortage
from gpu_executor.core.scheduler.request import Request, Tenant


def victim_for_row(running: Sequence[Request], taker: Tenant) -> Request | None:
    """Returns the request whose row a waiting tenant may take, or None if that would be unfair."""
    rows = Counter([request.tenant for request in running])
    richest = max(rows, key=rows.__getitem__, default=taker)
    if rows[richest] - 1 < rows[taker] + 1:
        return None
    return _least_urgent(running, richest)


def victims_for_pages(
    running: Sequence[Request], leaving: Collection[Request], taker: Tenant, shortage: Shortage
) -> list[Request] | None:
    """Returns the requests to preempt, beside those that are leaving, to end the shortage. None if that is unfair."""
    group, needed, missing = shortage
    held = group.held_by_tenant([*running, *leaving])
    released: Counter[int] = Counter()

    def release(request: Request) -> int:
        pages = group.pages_of(request)
        released.update(pages)
        freed = sum(released[page] == group.pool.holders(page) for page in pages)
        held[request.tenant] -= freed
        return freed

    for request in leaving:
        missing -= release(request)
    takers_pages = held.get(taker, 0) + needed
    left = list(running)
    victims = []
    while missing > 0:
        richest = max(held, key=held.__getitem__, default=None)
        if richest is None or held[richest] <= takers_pages:
            return None
        victim = _least_urgent(left, richest)
        missing -= release(victim) + 1  # admission keeps a page spare for each running request
        if held[richest] < takers_pages:
            return None
        left.remove(victim)
        victims.append(victim)
    return victims


def victim_for_growth(running: Sequence[Request]) -> Request:
    """Returns the request that makes room when a running one needs a page and none is left."""
    rows = Counter([request.tenant for request in running])
    with_several = [tenant for tenant, count in rows.items() if count > 1]
    if not with_several:
        return running[-1]
    return _least_urgent(running, max(with_several, key=attrgetter("num_pages")))


def _least_urgent(running: Sequence[Request], tenant: Tenant) -> Request:
    """Returns the youngest of those requests of the tenant that have the highest number as their priority."""
    return max((request for request in reversed(running) if request.tenant is tenant), key=attrgetter("priority"))

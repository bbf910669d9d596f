"""Whom to preempt when rows or KV pages run out. `running` is oldest first.

A tenant takes from another only while that one is left with at least as much, so nothing is taken back and forth,
and no tenant loses its last running request to a newcomer.
"""

from collections import Counter
from collections.abc import Sequence

from gpu_executor.engine.queue import Tenant
from gpu_executor.engine.request import Request


def victim_for_row(running: Sequence[Request], taker: Tenant) -> Request | None:
    rows = Counter([request.tenant for request in running])
    richest = max(rows, key=rows.__getitem__, default=taker)
    if rows[richest] - 1 < rows[taker] + 1:
        return None
    return _youngest(running, richest)


def victims_for_pages(running: Sequence[Request], taker: Tenant, needed: int, shortage: int) -> list[Request]:
    """Requests whose going frees `shortage` pages for one that needs `needed`; none if that would be unfair."""
    pages = _pages_by_tenant(running)
    takers_pages = pages[taker] + needed
    left = list(running)
    victims = []
    while shortage > 0:
        richest = max(pages, key=pages.__getitem__, default=taker)
        if pages[richest] <= takers_pages:
            return []
        victim = _youngest(left, richest)
        pages[richest] -= victim.num_own_pages
        if pages[richest] < takers_pages:
            return []
        left.remove(victim)
        victims.append(victim)
        shortage -= victim.num_own_pages + 1  # admission keeps a page spare for each running request
    return victims


def victim_for_growth(running: Sequence[Request]) -> Request:
    """Who makes room when a running request needs a page and none is left."""
    rows = Counter([request.tenant for request in running])
    with_several = [tenant for tenant, count in rows.items() if count > 1]
    if not with_several:
        return running[-1]
    pages = _pages_by_tenant(running)
    return _youngest(running, max(with_several, key=pages.__getitem__))


def _pages_by_tenant(running: Sequence[Request]) -> Counter[Tenant]:
    pages: Counter[Tenant] = Counter()
    for request in running:
        pages[request.tenant] += request.num_own_pages
    return pages


def _youngest(running: Sequence[Request], tenant: Tenant) -> Request:
    return next(request for request in reversed(running) if request.tenant is tenant)

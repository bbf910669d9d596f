"""Whom to preempt when rows or KV pages run out. `running` is oldest first.

A tenant takes from another only while that one is left with at least as much, so nothing is taken back and forth,
and no tenant loses its last running request to a newcomer.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from gpu_executor.core.scheduler.pages import Pages
from gpu_executor.core.scheduler.queue import Tenant
from gpu_executor.core.scheduler.request import Request

full_pages = attrgetter("pages")


class Shortage(NamedTuple):
    """Of one pool's pages, for a request that waits to start."""

    pool: Pages
    pages_of: Callable[[Request], Sequence[int]]
    needed: int
    missing: int


def victim_for_row(running: Sequence[Request], taker: Tenant) -> Request | None:
    rows = Counter([request.tenant for request in running])
    richest = max(rows, key=rows.__getitem__, default=taker)
    if rows[richest] - 1 < rows[taker] + 1:
        return None
    return _youngest(running, richest)


def victims_for_pages(
    running: Sequence[Request], leaving: Collection[Request], taker: Tenant, shortage: Shortage
) -> list[Request] | None:
    """Requests whose going, with those that are leaving already, ends the shortage. None if that would be unfair."""
    pool, pages_of, needed, missing = shortage
    held = _held_by_tenant([*running, *leaving], shortage)
    released: Counter[int] = Counter()

    def release(request: Request) -> int:
        pages = pages_of(request)
        released.update(pages)
        freed = sum(released[page] == pool.holders(page) for page in pages)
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
        victim = _youngest(left, richest)
        missing -= release(victim) + 1  # admission keeps a page spare for each running request
        if held[richest] < takers_pages:
            return None
        left.remove(victim)
        victims.append(victim)
    return victims


def _held_by_tenant(requests: Sequence[Request], shortage: Shortage) -> dict[Tenant, int]:
    if shortage.pages_of is full_pages:  # these may be very many, so each tenant keeps count
        return {request.tenant: request.tenant.num_pages for request in requests}
    pages: dict[Tenant, set[int]] = {}
    for request in requests:
        pages.setdefault(request.tenant, set()).update(shortage.pages_of(request))
    return {tenant: len(own) for tenant, own in pages.items()}


def victim_for_growth(running: Sequence[Request]) -> Request:
    """Who makes room when a running request needs a page and none is left."""
    rows = Counter([request.tenant for request in running])
    with_several = [tenant for tenant, count in rows.items() if count > 1]
    if not with_several:
        return running[-1]
    return _youngest(running, max(with_several, key=attrgetter("num_pages")))


def _youngest(running: Sequence[Request], tenant: Tenant) -> Request:
    return next(request for request in reversed(running) if request.tenant is tenant)

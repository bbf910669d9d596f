"""Turns a reference into a version.

The store is asked on every request, which makes an update visible at once, and a slow store is waited for. Only while
it is unreachable does its last answer serve, marked as stale. `ChangeFollower` keeps those answers up to date in
between requests.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from typing import NamedTuple

from gpu_executor.front.adapters.record import Gone, ResolvedVersion, VersionRoute
from gpu_executor.front.adapters.store_client import StoreClient, StoreSlow, store_slow, store_unreachable
from loradock.errors import LoradockError, NotFound, Unavailable
from loradock.names import Reference

_MAX_ANSWERS = 65536
_DEADLINE_FRACTION = 0.75  # the rest is for telling the caller that it is the store that is slow
_PROBE_SECONDS = 0.05  # while the store is unreachable: enough for one that is back to answer
_RECHECK_SECONDS = 0.25  # between looks at whether a store that has not answered now counts as unreachable
_MIN_WAIT_SECONDS = 0.25  # a tighter deadline is no fault of the store's, and ends the request as DEADLINE_EXCEEDED
_CACHE_SECONDS = 2.0  # the longest that a store's answer lags behind a change made through another replica

_Question = tuple[str, str]  # tenant and reference
_Lookup = asyncio.Task[VersionRoute | LoradockError]


class Resolution(NamedTuple):
    version: ResolvedVersion
    stale: bool = False  # the store has not confirmed it for this request


class _Answer(NamedTuple):
    route: VersionRoute
    asked: float

    def is_outdated_by(self, revision: int, asked: float) -> bool:
        """Returns whether another answer replaces this one.

        A lower revision comes from a replica's cache, unless it lasts: then the storage was restored.
        """
        return (revision, asked) > (self.route.revision, self.asked) or asked > self.asked + _CACHE_SECONDS


class Remembered(NamedTuple):
    """Holds the last answer to a tenant's reference."""

    tenant: str
    reference: str
    route: VersionRoute

    @property
    def named_reference(self) -> str:
        """Returns the reference. A bare digest gets the name that answered it in front."""
        return self.route.version.reference if self.reference == self.route.version.digest else self.reference


class Resolver:
    def __init__(self, store: StoreClient, max_stale: float, can_serve: Callable[[ResolvedVersion], bool]) -> None:
        """Takes `can_serve`, which says whether a version can be served without the store."""
        self.stale_answers = 0
        self._store = store
        self._max_stale = max_stale
        self._can_serve = can_serve
        self._answers: OrderedDict[_Question, _Answer] = OrderedDict()
        self._asking: dict[_Question, _Lookup] = {}  # the newest open call for each

    async def resolve(
        self, tenant: str, reference: str, time_left: float | None = None, canary_key: str | None = None
    ) -> Resolution:
        """Returns the version that is to answer.

        Without a key, a name means its current version and never its canary.
        """
        question = (tenant, reference)
        if question in self._asking and self._may_fall_back(question, canary_key):
            return self._fall_back(question, canary_key, store_unreachable("it did not answer in time"))
        # An open call is never joined: it may have been answered before an upload that this request must see.
        # It outlives the wait, so that one impatient caller cannot make the store look unreachable to all others.
        call = asyncio.create_task(self._ask(question))
        self._asking[question] = call
        await self._wait(call, lambda: self._may_fall_back(question, canary_key), time_left)
        answer = call.result() if call.done() else store_slow("it did not answer before the request's deadline")
        if isinstance(answer, Unavailable):
            return self._fall_back(question, canary_key, answer)
        if isinstance(answer, LoradockError):
            raise answer
        return Resolution(answer.choices(canary_key)[0])

    def remember_pin(self, version: ResolvedVersion, asked: float) -> None:
        """Lets a pinned name serve in an outage though it has had no request lately.

        A pin has no revision and says nothing of a canary, so it never replaces another answer.
        """
        question = (version.tenant, version.name)
        last = self._answers.get(question)
        if last is None or last.route.version == version:
            self._remember(question, last.route if last else VersionRoute(version), asked)

    def remembered(self, names: Container[tuple[str, str]] | None = None) -> list[Remembered]:
        """Returns the last answers: all of them, or those from these (tenant, name) pairs."""
        return [
            Remembered(tenant, reference, route)
            for (tenant, reference), (route, _) in self._answers.items()
            if names is None or (tenant, route.version.name) in names
        ]

    def correct(self, remembered: Remembered, new: VersionRoute | Gone, asked: float) -> None:
        """Takes the store's new answer to a remembered reference, unless a request has got a newer one meanwhile."""
        question = (remembered.tenant, remembered.reference)
        last = self._answers.get(question)
        if last is None or not last.is_outdated_by(new.revision, asked):
            return
        if isinstance(new, Gone):
            del self._answers[question]
        else:
            self._answers[question] = _Answer(new, asked)

    def retain(self, keep: Callable[[ResolvedVersion], bool]) -> None:
        def is_kept(route: VersionRoute) -> bool:
            return keep(route.version) or bool(route.canary and keep(route.canary))

        for question in [question for question, answer in self._answers.items() if not is_kept(answer.route)]:
            del self._answers[question]

    def _remember(self, question: _Question, route: VersionRoute, asked: float) -> None:
        if question not in self._answers or self._answers[question].is_outdated_by(route.revision, asked):
            self._answers[question] = _Answer(route, asked)
        self._answers.move_to_end(question)
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.popitem(last=False)

    async def _wait(self, call: _Lookup, may_fall_back: Callable[[], bool], time_left: float | None) -> None:
        """Waits until the store answers, the request's time is nearly up, or the last answer may serve."""
        timeout = float("inf") if time_left is None else max(time_left * _DEADLINE_FRACTION, _MIN_WAIT_SECONDS)
        deadline = time.monotonic() + timeout
        pause = _RECHECK_SECONDS if self._store.reachable else _PROBE_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([call], timeout=min(pause, left))
            if call.done() or may_fall_back():
                return
            pause = _RECHECK_SECONDS

    async def _ask(self, question: _Question) -> VersionRoute | LoradockError:
        asked = time.monotonic()
        try:
            route = await self._store.resolve(*question)
        except LoradockError as error:
            if isinstance(error, NotFound):
                self._purge(question)
            return error
        finally:
            if self._asking.get(question) is asyncio.current_task():
                del self._asking[question]
        self._remember(question, route, asked)
        return route

    def _purge(self, question: _Question) -> None:
        """Forgets the answer to a reference that is gone. If it is a bare name, all its versions have gone with it."""
        last = self._answers.pop(question, None)
        if last and Reference.parse(question[1]).is_bare:
            gone = last.route.version
            self.retain(lambda version: (version.tenant, version.name) != (gone.tenant, gone.name))

    def _last_answer(self, question: _Question, canary_key: str | None) -> ResolvedVersion | None:
        answer = self._answers.get(question)
        if answer is None or time.monotonic() - answer.asked > self._max_stale:
            return None
        return next(filter(self._can_serve, answer.route.choices(canary_key)), None)

    def _may_fall_back(self, question: _Question, canary_key: str | None) -> bool:
        return not self._store.reachable and self._last_answer(question, canary_key) is not None

    def _fall_back(self, question: _Question, canary_key: str | None, error: Unavailable) -> Resolution:
        version = self._last_answer(question, canary_key)
        only_slow = isinstance(error, StoreSlow) and self._store.reachable
        if version is None or only_slow:
            raise error
        self.stale_answers += 1
        return Resolution(version, stale=True)

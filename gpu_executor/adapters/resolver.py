"""Turns a reference into a version. The store is asked every time, and a slow one is waited for.

Only while the store is away does its last answer serve, marked as stale.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from gpu_executor.adapters.record import ResolvedVersion, Route
from gpu_executor.adapters.store_client import StoreClient, StoreSlow, store_away, store_slow
from loradock.errors import LoradockError, NotFound, Unavailable

_MAX_ANSWERS = 65536
_DEADLINE_SHARE = 0.75  # the rest is for telling the caller that it is the store that is slow
_PROBE_SECONDS = 0.05  # while the store is away: enough for one that is back to answer
_PATIENCE_SECONDS = 0.25  # between looks at whether a store that has not answered now counts as away
_MIN_WAIT_SECONDS = 0.25  # a tighter deadline is no fault of the store's, and ends the request as DEADLINE_EXCEEDED

_Question = tuple[str, str]  # tenant and reference
_Call = asyncio.Task[Route | LoradockError]


class Resolution(NamedTuple):
    version: ResolvedVersion
    stale: bool = False  # the store has not confirmed it for this request


class _Answer(NamedTuple):
    route: Route
    asked: float


class Resolver:
    def __init__(self, store: StoreClient, max_stale: float, can_serve: Callable[[ResolvedVersion], bool]) -> None:
        """`can_serve` says whether a version can be served without the store."""
        self.stale_answers = 0
        self._store = store
        self._max_stale = max_stale
        self._can_serve = can_serve
        self._answers: OrderedDict[_Question, _Answer] = OrderedDict()
        self._asking: dict[_Question, _Call] = {}  # the newest open call for each

    async def resolve(
        self, tenant: str, reference: str, time_left: float | None = None, canary_key: str | None = None
    ) -> Resolution:
        """Without a key, a name means its current version and never its canary."""
        question = (tenant, reference)
        if question in self._asking and self._may_fall_back(question, canary_key):
            return self._fall_back(question, canary_key, store_away("it did not answer in time"))
        # An open call is never joined: it may have been answered before an upload that this request must see.
        # It outlives the wait, so that one impatient caller cannot make the store look away to all others.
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
        """A pin says which version is current, and nothing of the canary beside it."""
        question = (version.tenant, version.name)
        last = self._answers.get(question)
        self._remember(question, last.route if last and last.route.version == version else Route(version), asked)

    def retain(self, keep: Callable[[ResolvedVersion], bool]) -> None:
        def is_kept(route: Route) -> bool:
            return keep(route.version) or bool(route.canary and keep(route.canary))

        for question in [question for question, answer in self._answers.items() if not is_kept(answer.route)]:
            del self._answers[question]

    def _remember(self, question: _Question, route: Route, asked: float) -> None:
        if question not in self._answers or self._answers[question].asked < asked:
            self._answers[question] = _Answer(route, asked)
        self._answers.move_to_end(question)
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.popitem(last=False)

    async def _wait(self, call: _Call, may_fall_back: Callable[[], bool], time_left: float | None) -> None:
        """Until the store answers, the request's time is nearly up, or the last answer may serve."""
        patience = float("inf") if time_left is None else max(time_left * _DEADLINE_SHARE, _MIN_WAIT_SECONDS)
        deadline = time.monotonic() + patience
        pause = _PATIENCE_SECONDS if self._store.reachable else _PROBE_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([call], timeout=min(pause, left))
            if call.done() or may_fall_back():
                return
            pause = _PATIENCE_SECONDS

    async def _ask(self, question: _Question) -> Route | LoradockError:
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
        if question in self._answers:
            gone = self._answers[question].route.version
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

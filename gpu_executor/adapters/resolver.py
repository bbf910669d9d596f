"""Turns a reference into a version. The store is asked every time; its last answer serves while it is away."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from gpu_executor.adapters.catalog import Version
from gpu_executor.adapters.store_client import READ_SECONDS, StoreClient, store_away
from loradock.errors import LoradockError, NotFound, Unavailable

_MAX_ANSWERS = 65536
_MIN_WAIT_SECONDS = 0.25  # a tight deadline alone is no reason to serve an old version
_PROBE_SECONDS = 0.05  # while the store is away: enough for one that is back to answer

_Question = tuple[str, str]  # tenant and reference


class Resolver:
    def __init__(self, store: StoreClient, max_stale: float, held: Callable[[Version], bool]) -> None:
        """`held` says whether a version can be served without the store."""
        self.stale_answers = 0
        self._store = store
        self._max_stale = max_stale
        self._held = held
        self._answers: OrderedDict[_Question, tuple[Version, float]] = OrderedDict()  # with when it was asked
        self._asking: dict[_Question, asyncio.Task[Version | LoradockError]] = {}  # the newest open call for each

    async def resolve(self, tenant: str, reference: str, time_left: float | None = None) -> Version:
        question = (tenant, reference)
        wait = None if time_left is None or time_left > 2 * READ_SECONDS else max(time_left / 2, _MIN_WAIT_SECONDS)
        if not self._store.reachable and self._last_answer(question):
            if question in self._asking:
                return self._fall_back(question, store_away("it did not answer in time"))
            wait = _PROBE_SECONDS
        # An open call is never joined: it may have been answered before an upload that this request must see.
        # It outlives the wait, so that one impatient caller cannot make the store look away to all others.
        asking = self._asking[question] = asyncio.create_task(self._ask(question))
        await asyncio.wait([asking], timeout=wait)
        answer = asking.result() if asking.done() else store_away("it did not answer in time")
        if isinstance(answer, Unavailable):
            return self._fall_back(question, answer)
        if isinstance(answer, LoradockError):
            raise answer
        return answer

    def remember(self, tenant: str, reference: str, version: Version, asked: float) -> None:
        question = (tenant, reference)
        if question not in self._answers or self._answers[question][1] < asked:
            self._answers[question] = (version, asked)
        self._answers.move_to_end(question)
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.popitem(last=False)

    def retain(self, keep: Callable[[Version], bool]) -> None:
        for question in [question for question, (version, _) in self._answers.items() if not keep(version)]:
            del self._answers[question]

    async def _ask(self, question: _Question) -> Version | LoradockError:
        asked = time.monotonic()
        try:
            version = await self._store.resolve(*question)
        except LoradockError as error:
            if isinstance(error, NotFound):
                self._purge(question)
            return error
        finally:
            if self._asking.get(question) is asyncio.current_task():
                del self._asking[question]
        self.remember(*question, version, asked)
        return version

    def _purge(self, question: _Question) -> None:
        if question in self._answers:
            gone, _ = self._answers[question]
            self.retain(lambda version: (version.tenant, version.name) != (gone.tenant, gone.name))

    def _last_answer(self, question: _Question) -> Version | None:
        version, asked = self._answers.get(question, (None, 0.0))
        return version if version and time.monotonic() - asked <= self._max_stale and self._held(version) else None

    def _fall_back(self, question: _Question, error: Unavailable) -> Version:
        version = self._last_answer(question)
        if version is None:
            raise error
        self.stale_answers += 1
        return version

"""A list of prompts, before an executor that has room for only some of them."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock.client import Generation
from loradock.errors import ResourceExhausted, Unauthenticated
from loradock_gateway import calls
from loradock_gateway.models import BaseCache


class Limited:
    """Each message takes a random number of turns of the event loop, so that answers and refusals overtake others."""

    def __init__(self, room, seed=0, reason="TENANT_LIMIT"):
        self.room = room  # a function of the number of answers so far
        self.open = 0
        self.most_open = 0
        self.answered = []
        self._reason = reason
        self._random = random.Random(seed)

    async def generate(self, prompt, n):
        await self._travel()
        if self.open + n > self.room(len(self.answered)):
            await self._travel()
            raise ResourceExhausted("No room.", self._reason)
        self.open += n
        self.most_open = max(self.most_open, self.open)
        await self._travel()
        self.open -= n
        self.answered.append(prompt)
        await self._travel()
        return Generation((), None, "", 0, (), prompt=prompt)

    async def _travel(self):
        for _ in range(self._random.randrange(20)):
            await asyncio.sleep(0)


async def answers(executor, count, n=1):
    parts = calls.generate_all(executor, list(range(count)), {"n": n}, stream=False)
    return sorted([(number, part.prompt) async for number, part in parts])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(2, 80), st.integers(1, 4), st.integers(0, 20), st.sampled_from(["TENANT_LIMIT", "QUEUE_FULL"]))
def test_every_prompt_is_answered_once_under_any_limit_that_one_of_them_fits(count, n, spare, reason):
    executor = Limited(lambda _: n + spare, seed=count + spare, reason=reason)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_FIRST_PAUSE", 0)
        assert asyncio.run(answers(executor, count, n)) == [(number, number) for number in range(count)]
    assert sorted(executor.answered) == list(range(count))


async def test_a_list_that_finds_no_room_at_all_is_refused_at_once():
    with pytest.raises(ResourceExhausted):
        await answers(Limited(lambda _: 0), 40)


async def test_a_list_that_has_begun_waits_for_room_and_then_widens_again():
    looks = iter(range(10**9))
    executor = Limited(lambda answered: 1 if answered < 3 else 0 if next(looks) < 3 else 64)
    assert len(await answers(executor, 100)) == 100
    assert executor.most_open > 2


async def test_a_list_that_has_begun_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(calls, "MAX_WAIT_SECONDS", 0.05)
    with pytest.raises(ResourceExhausted):
        await answers(Limited(lambda answered: 0 if answered else 1), 5)


@pytest.mark.parametrize("first_fails", [False, True])
async def test_a_burst_of_requests_asks_for_the_base_once_unless_that_fails(first_fails):
    asked = []

    async def status():
        asked.append(number := len(asked))
        await asyncio.sleep(0)
        if first_fails and not number:
            raise Unauthenticated("Another caller's key is wrong.")
        return SimpleNamespace(executor=SimpleNamespace(model_id="base", max_model_len=8))

    cache = BaseCache(())
    calls = [cache.get(SimpleNamespace(status=status)) for _ in range(5)]
    first, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert [base.id for base in others] == ["base"] * 4
    assert (isinstance(first, Unauthenticated), len(asked)) == ((True, 5) if first_fails else (False, 1))

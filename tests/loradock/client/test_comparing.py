"""A comparison, before an executor that has room for fewer calls than its concurrency."""

import threading
from typing import Any

import pytest

from loradock.client import Choice, Comparison, Generation, comparing, limiter
from loradock.client.results import Prompt
from loradock.errors import ResourceExhausted


class Limited:
    """Repeats each prompt. It answers none until it has refused `refusals` calls."""

    def __init__(self, room: int, refusals: int, reason: str = "TENANT_LIMIT") -> None:
        self.refused = 0
        self._room = threading.Semaphore(room)
        self._refusals = refusals
        self._reason = reason
        self._changed = threading.Condition()

    def generate(self, prompt: str, **options: Any) -> Generation:
        with self._changed:
            if not self._room.acquire(blocking=False):
                self.refused += 1
                self._changed.notify_all()
                raise ResourceExhausted("No room.", self._reason)
            assert self._changed.wait_for(lambda: self.refused >= self._refusals, 60)
            self._room.release()
        choice = Choice(0, prompt, (1,), (0.0,), (), None, ())
        return Generation((choice,), None, "", 0, (), prompt=Prompt(prompt, (1,), (), ()))


def compare(executor: Limited, prompts: list[str], concurrency: int) -> Comparison:
    return comparing.compare(executor.generate, None, None, prompts, {}, concurrency)


@pytest.mark.parametrize("reason", ["TENANT_LIMIT", "QUEUE_FULL"])
@pytest.mark.parametrize("room", [1, 3])
def test_every_prompt_is_answered_within_the_room_that_the_executor_has(room: int, reason: str) -> None:
    prompts = [str(number) for number in range(40)]
    executor = Limited(room, 1, reason)
    differences = compare(executor, prompts, 8).differences
    assert [(one.first.text, one.second.text) for one in differences] == list(zip(prompts, prompts, strict=True))
    assert executor.refused


@pytest.mark.parametrize(("reason", "tries"), [("TENANT_LIMIT", 3), ("RESULT_TOO_LARGE", 1)])
def test_a_comparison_that_never_finds_room_fails(monkeypatch: pytest.MonkeyPatch, reason: str, tries: int) -> None:
    monkeypatch.setattr(limiter, "_PAUSES", (0, 0))
    executor = Limited(0, 0, reason)
    with pytest.raises(ResourceExhausted):
        compare(executor, ["one"], 8)
    assert executor.refused == tries

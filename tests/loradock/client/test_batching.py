"""Many inputs, before an executor that takes only so many at once."""

from collections.abc import Sequence
from dataclasses import replace

import pytest

from loradock.client import Embedding, Usage
from loradock.client.batching import in_batches
from loradock.errors import FailedPrecondition, InvalidArgument


class Executor:
    """Embeds a text as its length. Each call promotes a new version."""

    def __init__(self, room: int = 2048, reason: str = "REPLY_TOO_LARGE") -> None:
        self.current = 0
        self._room = room
        self._reason = reason

    def embed(self, texts: Sequence[str], adapter: str) -> Embedding:
        assert len(texts) <= 2048 and sum(len(text.encode()) for text in texts) < 4 << 20
        if len(texts) > self._room:
            raise InvalidArgument("Send fewer.", self._reason)
        if "" in texts:
            raise InvalidArgument(f"search@1: Input {texts.index('')}: It is empty.", "EMPTY_PROMPT")
        self.current += 1
        version = int(adapter.partition("@")[2] or self.current)
        return Embedding(
            vectors=tuple((len(text),) for text in texts),
            usage=Usage(0, 0, 0),
            adapter_name="search",
            adapter_version=version,
            adapter_digest=str(version),
            adapter_stale=False,
        )


@pytest.mark.parametrize(
    ("executor", "texts"),
    [
        (Executor(), ["x" * (1 + n % 7) for n in range(5000)]),
        (Executor(), ["é" * (300_000 + n) for n in range(12)]),
        (Executor(5), ["x" * n for n in range(1, 40)]),
        (Executor(1, "TOO_LONG"), ["x", "xx", "xxx"]),
    ],
    ids=["count", "bytes", "reply", "tokens"],
)
def test_one_version_answers_every_input_in_order(executor: Executor, texts: list[str]) -> None:
    replies = list(in_batches(executor.embed, "search", texts, str))
    assert [vector for reply in replies for vector in reply.vectors] == [(len(text),) for text in texts]
    assert len(replies) > 1 and {reply.adapter_version for reply in replies} == {1}


def test_a_refused_input_is_named_by_its_place_among_all() -> None:
    with pytest.raises(InvalidArgument, match="search@1: Row 2050: It is empty"):
        list(in_batches(Executor().embed, "search", ["x"] * 2050 + [""], "Row {}".format))
    with pytest.raises(InvalidArgument, match="Send fewer"):
        list(in_batches(Executor(0).embed, "search", ["x", "y"], str))


def test_a_version_that_is_replaced_under_its_number_ends_the_run() -> None:
    def embed(texts: Sequence[str], adapter: str) -> Embedding:
        return replace(Executor().embed(texts, adapter), adapter_digest=texts[0])

    with pytest.raises(FailedPrecondition, match="uploaded anew"):
        list(in_batches(embed, "search", ["x", "y"], str, batch_size=1))

"""Sends any number of inputs to `classify` or `embed`, in calls that fit, and has one version answer them all."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from loradock.client.calls import Message
from loradock.client.scores import Scored
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.settings import MIB

Input: TypeAlias = str | Sequence[int] | Sequence[Message]
Reply = TypeVar("Reply", bound=Scored)

MAX_CALL_INPUTS = 2048  # the executor's limit
_MAX_CALL_BYTES = MIB  # a quarter of gRPC's largest message
_REFUSED_INPUT = re.compile(r"(?P<version>\S+: )?Input (?P<index>\d+): (?P<cause>.*)", re.DOTALL)


def in_batches(
    call: Callable[..., Reply],
    adapter: str,
    inputs: Sequence[Input],
    name_input: Callable[[int], str],
    batch_size: int = MAX_CALL_INPUTS,
    repeated_bytes: int = 0,
) -> Iterator[Reply]:
    """Yields the replies of `call(batch, adapter=...)`, in the order of the inputs.

    The version that answers the first call answers the rest, whatever is promoted meanwhile. `name_input(index)` names
    an input that is refused. `repeated_bytes` is what `call` adds to each input, such as a query.
    """
    start = 0
    digest = None
    while start < len(inputs):
        batch = _fitting(inputs[start : start + batch_size], repeated_bytes)
        try:
            reply = call(batch, adapter=adapter)
        except InvalidArgument as error:
            if error.reason == "TOO_MANY_IMAGES" and len(batch) > 1:
                batch_size = len(batch) // 2
                continue
            if refused := _REFUSED_INPUT.fullmatch(error.message):
                place = name_input(start + int(refused["index"]))
                raise InvalidArgument(f"{refused['version'] or ''}{place}: {refused['cause']}", error.reason) from None
            if error.reason not in ("TOO_LONG", "REPLY_TOO_LARGE") or len(batch) == 1:
                raise
            batch_size = len(batch) // 2  # only the executor knows how many tokens and results they make
            continue
        if digest not in (None, reply.adapter_digest):
            raise FailedPrecondition(f"{adapter} was deleted and uploaded anew after {start:,} inputs. Start again.")
        adapter, digest = f"{reply.adapter_name}@{reply.adapter_version}", reply.adapter_digest
        start += len(batch)
        yield reply


def _fitting(inputs: Sequence[Input], repeated_bytes: int) -> Sequence[Input]:
    """Returns as many of the first inputs as fit one request, and at least one."""
    size = 0
    for count, one in enumerate(inputs):
        size += len(repr(one).encode()) + repeated_bytes
        if count and size > _MAX_CALL_BYTES:
            return inputs[:count]
    return inputs

"""What comes from the network gives a frame or a named refusal, and is never run."""

import socket
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.core.model.batch import ImageRun
from gpu_executor.core.parallel.addresses import Address
from gpu_executor.core.parallel.frames import SMALL, Frame, FrameKind, launch_in, receive, step_frame
from gpu_executor.core.runner.shapes import Launch, ScoredRun, StepShape, Variant
from loradock.errors import DataLoss, FailedPrecondition

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
counts = st.integers(0, 65536)
flags = st.booleans()
launches = st.builds(
    Launch,
    st.builds(StepShape, counts, counts, flags, st.builds(Variant, counts, flags, flags, flags)),
    flags,
    flags,
    st.lists(st.builds(ScoredRun, counts, counts, st.integers(-1, 99)), max_size=4),
    st.binary().map(bytearray),
    st.lists(st.builds(ImageRun, *[counts] * 5), max_size=3).map(tuple),
)


def received(data):
    one, other = socket.socketpair()
    with other:
        with one:
            one.sendall(data)
        return receive(other)


@seeded
@given(launches)
def test_a_step_arrives_as_it_was_sent(launch):
    assert launch_in(received(step_frame(launch).encode())) == launch


@seeded
@given(st.binary(max_size=40) | st.binary(max_size=40).map(lambda data: Frame(FrameKind.HELLO, (), data).encode()))
def test_any_bytes_give_an_object_or_a_named_refusal(data):
    with suppress(DataLoss, ConnectionError):
        assert isinstance(received(data).json(), dict)


def test_a_frame_over_the_limit_is_refused_from_its_header():
    with pytest.raises(DataLoss, match="not a rank"):
        received(Frame(FrameKind.HELLO, (), bytes(SMALL + 1)).encode()[:9])


@seeded
@given(st.text(max_size=12) | st.from_regex(r"(\[::1\]|[a-z0-9.@/]{0,9}):[0-9]{0,6}", fullmatch=True))
def test_an_address_is_read_back_as_it_is_shown_or_refused(text):
    with suppress(FailedPrecondition):
        address = Address.parse(text)
        assert 0 < address.port < 65536 and Address.parse(str(address)) == address

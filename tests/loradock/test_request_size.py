"""Images are told from the rest of a request, on the wire and in JSON, without parsing either."""

import base64
import json

from hypothesis import given
from hypothesis import strategies as st

from loradock.serving.request_size import count_image_bytes
from loradock.v1 import executor_pb2 as pb
from loradock_gateway import images
from tests.support.fuzzing import fuzz

_SIZES = st.integers(256, 20_000)
_PARTS = st.lists(_SIZES.map(bytes) | _SIZES.map(lambda size: "t" * size) | st.text(max_size=3), max_size=4)


def chat_of(messages):
    parts = [[{"image" if isinstance(part, bytes) else "text": part} for part in own] for own in messages]
    return {"messages": [{"role": "user", "parts": own} for own in parts]}


@fuzz
@given(messages=st.lists(_PARTS, max_size=4), seed=st.integers(-(2**63), 2**63 - 1))
def test_exactly_the_images_are_counted(messages, seed):
    chat = chat_of(messages)
    generate = pb.GenerateRequest(chat=chat, temperature=0.5, seed=abs(seed) >> 1, stop=["s" * 300])
    expected = sum(len(part) for own in messages for part in own if isinstance(part, bytes))
    for request in (generate, pb.GenerateStreamRequest(request=generate), pb.ClassifyRequest(inputs=[{"chat": chat}])):
        assert count_image_bytes(request.SerializeToString(), request.DESCRIPTOR) == expected


@fuzz
@given(place=st.integers(0, 40), noise=st.binary(max_size=12), end=st.integers(0, 1200))
def test_damaged_bytes_count_as_no_more_than_they_are(place, noise, end):
    data = pb.GenerateRequest(chat=chat_of([[bytes(500), bytes(500)]])).SerializeToString()
    data = (data[:place] + noise + data[place + len(noise) :])[:end]
    assert 0 <= count_image_bytes(data, pb.GenerateRequest.DESCRIPTOR) <= len(data)


def test_the_search_gives_up_on_a_flood_of_fields():
    request = pb.GenerateRequest(chat=chat_of([[]] * 60_000 + [[bytes(500)]]))
    assert count_image_bytes(request.SerializeToString(), request.DESCRIPTOR) == 0


@fuzz
@given(contents=st.lists(st.binary(max_size=50), max_size=3), text=st.text(), indent=st.sampled_from([None, 2]))
def test_exactly_the_base64_of_a_body_is_counted(contents, text, indent):
    data = [base64.b64encode(content).decode() for content in contents]
    parts = [[{"url": f"data:image/png;base64,{one}"}, {"text": text}, {"data": one}] for one in data]
    assert images.count_image_bytes(json.dumps(parts, indent=indent).encode()) == 2 * sum(map(len, data))

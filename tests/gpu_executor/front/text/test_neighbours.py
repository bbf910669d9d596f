"""Reading one caller's prompt holds up no other tenant's, and ends when that caller has left."""

import asyncio
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.sandboxes import SANDBOXES_PER_TENANT
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.formats.profile import TextProfile
from loradock.text import templates
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.tokenizers import byte_level

GEMMA4 = (Path(find_spec("trl").origin).parent / "chat_templates/gemma4_v10.jinja").read_text()
PLAIN = "{{ messages }}"
ENDLESS_IF_LONG = (
    "{% if messages | length > 100 %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}" + PLAIN
)
LONG_TEXT = GenerateRequest(prompt="a" * 300_000)


def chat(count):
    return [{"role": "assistant" if n % 2 else "user", "content": "go on"} for n in range(count)]


@pytest.fixture
def reader_of():
    readers = []

    def reader_of(template):
        readers.append(Reader(TextHandling(Tokenizer(byte_level()), 300, {"default": template}), 400_000))
        return readers[-1]

    yield reader_of
    for reader in readers:
        reader.sandboxes.close()


async def test_the_longest_chat_under_gemma_4s_template_is_served_for_the_base_and_for_an_adapters_copy(reader_of):
    reader = reader_of(GEMMA4)
    own = reader.text.with_profile(TextProfile({"default": GEMMA4 + "{# saved #}"}), reader.text.tokenizer)
    ids = await reader.chat(chat(4095))
    assert reader.text.tokenizer.decode(ids).count("go on") == 4095
    assert await reader.chat(chat(4095), own) == ids


async def test_a_bases_slow_template_ends_with_its_callers_and_leaves_another_tenants_sandbox_alone(reader_of):
    reader = reader_of(ENDLESS_IF_LONG)
    await reader.chat(chat(20), tenant="other")
    theirs = reader.sandboxes._idle[-1]._process
    idle = len(reader.sandboxes._idle)
    slow = [asyncio.create_task(reader.chat(chat(4000), tenant="slow")) for _ in range(SANDBOXES_PER_TENANT + 1)]
    while len(reader.sandboxes._idle) > idle - SANDBOXES_PER_TENANT:
        await asyncio.sleep(0.01)
    busy = set(reader.sandboxes._users) - set(reader.sandboxes._idle)
    assert await reader.chat(chat(20), tenant="other")
    assert not any(task.done() for task in slow)

    for task in slow:
        task.cancel()
    while len(reader.sandboxes._idle) < idle:
        await asyncio.sleep(0.01)
    assert [sandbox._process for sandbox in busy] == [None, None]  # one that ran into its limit would still have it
    assert theirs.poll() is None
    assert await reader.chat(chat(20), tenant="slow")


async def test_only_short_chats_without_tools_are_rendered_in_the_front(reader_of, monkeypatch):
    reader = reader_of(PLAIN)
    in_front = []
    compile = templates._compile
    monkeypatch.setattr(templates, "_compile", lambda template: in_front.append(template) or compile(template))
    await reader.chat(chat(17))
    await reader.chat([{"role": "user", "content": "a" * 20_000}])
    await reader.chat([{"role": "assistant", "tool_calls": [{"name": "f"}]}])
    assert not in_front
    await reader.chat(chat(16))
    assert in_front


async def test_a_long_text_holds_up_no_other_tenants_and_stops_when_its_caller_has_left(reader_of, monkeypatch):
    reader = reader_of(PLAIN)
    pieces = []
    began, may_go_on, ended = threading.Event(), threading.Event(), threading.Event()

    def count(tokenizer, text, limit, rehearse):
        if began.is_set():
            return False
        try:
            for piece in range(10):
                rehearse(tokenizer, "")
                pieces.append(piece)
                began.set()
                may_go_on.wait(60)
        finally:
            ended.set()

    monkeypatch.setattr("gpu_executor.front.text.encoding.has_more_tokens", count)
    stuck = asyncio.create_task(reader.read(LONG_TEXT, tenant="stuck"))
    await asyncio.to_thread(began.wait)
    assert len((await reader.read(LONG_TEXT, tenant="other")).prompt) == 300_000
    assert not ended.is_set()
    stuck.cancel()
    await asyncio.wait([stuck])
    may_go_on.set()
    await asyncio.to_thread(ended.wait)
    assert pieces == [0]

"""Both clients, and the examples, against a real server."""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from loradock.client import AsyncClient, Generation
from loradock.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, Unauthenticated
from testkit.clients import CHAT, GREEDY
from testkit.models import Reference
from testkit.services import program

EXAMPLES = Path(__file__).parents[3] / "examples/clients"


def test_an_answer_is_the_adapters_and_a_stream_adds_up_to_it(served, tiny_llama, tiny_adapters):
    client, prompt = served.client, [5, 6, 7]
    options = {"adapter": "a@1", "top_logprobs": 2, "token_texts": True, "prompt_logprobs": True, **GREEDY}
    answer = client.generate(prompt, **options)
    Reference(tiny_llama, tiny_adapters["a"]).assert_greedy(prompt, answer.token_ids, answer.logprobs)
    assert (answer.finish_reason, answer.usage.completion_tokens, len(answer.prompt_logprobs)) == ("length", 8, 2)
    assert (answer.adapter_digest, answer.adapter_version) == (client.resolve("a").digest, 1)
    assert tuple(top[0].token_id for top in answer.choices[0].top_logprobs) == answer.token_ids
    assert Generation.join(client.stream(prompt, **options)) == answer


def test_an_adapters_life(served, tiny_adapters, tmp_path):
    client, progress = served.client, []
    first = client.upload("life", tiny_adapters["b"], progress=lambda *both: progress.append(both))
    assert (first.version.version, first.version.ranks, first.report.fp8_error) == (1, (8,), None)
    assert progress[-1][0] == progress[-1][1] > 0
    assert client.upload("life", tiny_adapters["b"]).unchanged
    second = client.upload("life", tiny_adapters["c"], fp8=True)
    assert second.version.dtype == "float8_e4m3" and 0 < second.report.fp8_error < 0.1
    assert client.get("life").versions == (first.version, second.version)
    assert client.rollback("life") == first.version
    assert client.pull("life@2", tmp_path / "packed") == second.version
    assert f"sha256:{hashlib.sha256((tmp_path / 'packed').read_bytes()).hexdigest()}" == second.version.digest
    page = client.list_page(page_size=1)
    names = [adapter.name for adapter in page.adapters + client.list_page(page_token=page.next_page_token).adapters]
    assert "life" in names and names == [adapter.name for adapter in client.adapters()]
    client.delete("life")
    with pytest.raises(NotFound):
        client.pull("life", tmp_path / "gone")
    with pytest.raises(FailedPrecondition, match="Cannot write"):
        client.pull("a", tmp_path / "no" / "folder")
    assert os.listdir(tmp_path) == ["packed"]


async def test_the_asyncio_client_gives_the_same_results(served, tiny_adapters, tmp_path):
    async with AsyncClient(served.address, api_key=served.key) as client:
        version = (await client.upload("awaited", tiny_adapters["a"])).version
        assert await client.pull("awaited", tmp_path / "packed") == version
        assert version in [adapter.current async for adapter in client.adapters()]
        answers = await asyncio.gather(*(client.generate(CHAT, adapter=name, **GREEDY) for name in ("awaited", "b")))
        streamed = Generation.join([part async for part in client.stream(CHAT, adapter="awaited", **GREEDY)])
        assert (await client.ready(), await client.models()) == (True, ("tiny-llama",))
        await client.delete("awaited")
    assert [one.text for one in answers] == [served.client.generate(CHAT, adapter=name, **GREEDY).text for name in "ab"]
    assert streamed.token_ids == answers[0].token_ids != answers[1].token_ids


def test_a_refused_upload_lists_its_problems(served, tiny_adapters, tmp_path):
    config = shutil.copytree(tiny_adapters["a"], tmp_path / "dora") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with pytest.raises(InvalidArgument, match="DoRA") as refusal:
        served.client.upload("dora", config)
    assert "DORA" in [problem.reason for problem in refusal.value.problems]


def test_a_failure_while_sending_is_raised_and_stores_nothing(served, tiny_adapters):
    with pytest.raises(ZeroDivisionError):
        served.client.upload("cut", tiny_adapters["a"], progress=lambda sent, total: 1 / 0)
    with pytest.raises(NotFound):
        served.client.get("cut")


def test_an_s3_source_is_left_to_the_store(served):
    with pytest.raises(PermissionDenied, match="--import-prefix"):
        served.client.upload("imported", "s3://bucket/adapter")


def test_keys_decide_what_a_client_may_do(served, tiny_adapters):
    with pytest.raises(Unauthenticated):
        served.client.with_api_key(None).generate("x")
    with pytest.raises(PermissionDenied):
        served.client.with_api_key(served.other_key).upload("x", tiny_adapters["a"])


def test_the_python_and_grpcurl_examples_run(served, tiny_adapters):
    env = os.environ | served.env | {"PATH": f"{Path(program('grpcurl')).parent}:{os.environ['PATH']}"}
    expected = served.client.generate(CHAT, adapter="c", temperature=0, max_tokens=32)
    python = subprocess.check_output([sys.executable, EXAMPLES / "quickstart.py", tiny_adapters["c"]], env=env).decode()
    assert f"\n{expected.text}\nNOT_FOUND" in python and f"example: {expected.text!r}" in python
    grpcurl = subprocess.check_output([EXAMPLES / "grpcurl.sh"], env=env).decode()
    assert '"SERVING"' in grpcurl and '"name": "example"' in grpcurl
    assert f'"{expected.adapter_digest}"' in grpcurl.partition('"choices"')[2] and "FINISH_REASON_" in grpcurl

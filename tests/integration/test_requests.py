"""What a caller gets from `loradock serve`: answers, refusals, versions, overload and visibility."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from google.protobuf import json_format
from transformers import AutoTokenizer

from loradock.client import Generation
from loradock.errors import DeadlineExceeded, FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from loradock.v1 import executor_pb2 as pb
from loradock.v1.executor_pb2_grpc import ExecutorServiceStub
from testkit.faults import private_memory
from testkit.models import make_adapter
from testkit.services import program
from testkit.stack import Serve, eventually
from testkit.traffic import (
    PROMPT,
    ask,
    check,
    is_idle,
    open_stream,
    reference,
    resident,
    streams_running,
    variant,
)

CAPACITY = 48


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama, tiny_adapters):
    model = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("sampling") / tiny_llama.name)
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.7, "top_k": 3}))
    limits = {"max_slots": 4, "max_batch": 16, "max_queue": CAPACITY - 16, "max_backlog": 200, "max_rank": 128}
    with Serve(model, **limits, host_cache_size="768KiB", log_level="debug") as server, server.client() as client:
        for name, folder in tiny_adapters.items():
            client.upload(name, folder)
        yield server


@pytest.fixture
def client(server):
    with server.client(retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


def test_text_and_chat_are_tokenised_and_decoded_as_transformers_does(client, tokenizer, tiny_llama, tiny_adapters):
    chat = [{"role": "user", "content": "Grüße 🦜"}]
    chat_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for prompt, ids in ("Grüße 🦜", tokenizer.encode("Grüße 🦜")), (chat, chat_ids):
        answer = ask(client, "a", prompt, max_tokens=64)
        check(answer, tiny_llama, tiny_adapters["a"], ids)
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 64)
        assert answer.finish_reason == "length"


def test_a_truncated_prompt_keeps_its_last_tokens(client):
    context = client.status().executor.max_model_len
    long = [n % 200 for n in range(2 * context)]
    assert ask(client, "a", long, truncate_prompt_tokens=9).token_ids == ask(client, "a", long[-9:]).token_ids
    assert ask(client, prompt="abcdef", truncate_prompt_tokens=2, echo=True).prompt.text == "ef"
    assert ask(client, prompt=long, truncate_prompt_tokens=-1).usage.prompt_tokens == context - 12
    assert ask(client, truncate_prompt_tokens=context).usage.prompt_tokens == len(PROMPT)
    with pytest.raises(InvalidArgument, match="truncate_prompt_tokens must be from -1"):
        ask(client, truncate_prompt_tokens=-2)


def test_allowed_tokens_bad_words_and_included_stops_shape_the_text(client, tokenizer):
    letters = tokenizer.convert_tokens_to_ids(list("abc"))
    text = ask(client, allowed_token_ids=letters, max_tokens=30).text
    assert len(text) == 30 and set(text) <= set("abc")
    word = text[2:5]
    assert word not in ask(client, allowed_token_ids=letters, max_tokens=30, bad_words=[word]).text
    start = text.index(word)
    for include, end in (False, start), (True, start + 3):
        assert ask(client, allowed_token_ids=letters, stop=word, include_stop_str_in_output=include).text == text[:end]
    at_token = ask(client, allowed_token_ids=letters, stop_token_ids=letters, include_stop_str_in_output=True)
    assert at_token.text == text[0]
    for impossible in {"bad_words": list("abc")}, {"regex": "z+"}, {"stop_token_ids": letters, "min_tokens": 2}:
        with pytest.raises(InvalidArgument) as refusal:
            ask(client, allowed_token_ids=letters, **impossible)
        assert refusal.value.reason == "BAD_TOKEN_FILTER"


def test_a_salt_or_a_reset_keeps_a_request_from_the_cached_prefix(client):
    def cached(**options):
        return ask(client, "a", range(100, 140), max_tokens=1, **options).usage.cached_tokens

    assert [cached(), cached(), cached(cache_salt="x"), cached(cache_salt="x")] == [0, 32, 0, 32]
    client.reset_prefix_cache()
    assert [cached(), cached(cache_salt="x"), cached()] == [0, 0, 32]


def test_a_scored_prompt_has_ranks_and_its_own_number_of_candidates(client, tiny_llama):
    answer = ask(client, echo=True, prompt_logprobs=True, prompt_top_logprobs=3, top_logprobs=1, max_tokens=1)
    logprobs = reference(tiny_llama).logprobs(PROMPT)
    expected = [1 + int((row > row[token]).sum()) for row, token in zip(logprobs, PROMPT[1:], strict=False)]
    assert list(answer.prompt.ranks) == expected
    assert {len(top) for top in answer.prompt.top_logprobs} == {3} and len(answer.choices[0].top_logprobs[0]) == 1
    assert ask(client, temperature=1, top_k=1, processed_logprobs=True).logprobs == (0.0,) * 12


def test_a_stream_adds_up_to_the_whole_answer(client):
    options = {"max_tokens": 520, "top_logprobs": 2, "token_texts": True, "prompt_logprobs": True}
    whole, parts = ask(client, "b", **options), list(open_stream(client, "b", **options))
    joined = Generation.join(parts)
    assert (joined.text, joined.token_ids) == (whole.text, whole.token_ids)
    assert joined.prompt_logprobs == pytest.approx(whole.prompt_logprobs, abs=1e-4)
    assert len(joined.choices[0].top_logprobs) == len(whole.choices[0].token_texts) == 520
    assert parts[0].adapter_digest == joined.adapter_digest == client.resolve("b").digest
    assert [part.usage is not None for part in parts] == [False] * (len(parts) - 1) + [True]


def test_top_and_prompt_logprobs_are_the_references(client, tiny_llama, tiny_adapters):
    answer = ask(client, "c", max_tokens=1, top_logprobs=5, prompt_logprobs=True)
    expected = reference(tiny_llama, tiny_adapters["c"]).logprobs(PROMPT)
    values, ids = expected[-1].topk(5)
    (top,) = answer.choices[0].top_logprobs
    assert [candidate.token_id for candidate in top] == ids.tolist()
    assert [candidate.logprob for candidate in top] == pytest.approx(values.tolist(), abs=1e-3)
    of_prompt = expected[:-1].gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]
    assert answer.prompt_logprobs == pytest.approx(of_prompt.tolist(), abs=1e-3)


def test_a_stop_string_ends_text_tokens_and_usage_together(client, tokenizer):
    free = ask(client, "a", max_tokens=200)
    stop = next(pair for n in range(8, len(free.text)) if (pair := free.text[n : n + 2]).isascii())
    count = next(n for n in range(200) if stop in tokenizer.decode(free.token_ids[:n], skip_special_tokens=True))
    for answer in ask(client, "a", max_tokens=900, stop=stop), Generation.join(open_stream(client, "a", stop=stop)):
        assert (answer.text, answer.finish_reason) == (free.text[: free.text.index(stop)], "stop")
        assert answer.token_ids == free.token_ids[:count]
        assert len(answer.logprobs) == answer.usage.completion_tokens == count


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(client, tokenizer):
    free = ask(client, "a").token_ids
    end = free.index(free[5])
    answer = ask(client, "a", stop_token_ids=[free[5]])
    assert (answer.token_ids, answer.finish_reason) == (free[: end + 1], "stop")
    assert answer.text == tokenizer.decode(free[:end], skip_special_tokens=True)


def test_samples_differ_repeat_with_their_seed_and_start_with_the_single_one(client):
    options = {"temperature": 1.0, "seed": -5, "max_tokens": 16}
    whole, streamed = ask(client, "a", n=4, **options), Generation.join(open_stream(client, "a", n=4, **options))
    samples = [choice.token_ids for choice in whole.choices]
    assert samples == [choice.token_ids for choice in streamed.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert len(set(samples)) == 4
    assert samples[0] == ask(client, "a", **options).token_ids
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(PROMPT), 64)


def test_the_models_generation_config_fills_what_a_request_leaves_unset(client):
    def sample(**options):
        return ask(client, "a", max_tokens=32, seed=1, top_logprobs=3, **{"temperature": None} | options).choices[0]

    default = sample()
    assert default.token_ids == sample(temperature=0.7, top_k=3).token_ids
    for token_id, top in zip(default.token_ids, default.top_logprobs, strict=True):
        assert token_id in [candidate.token_id for candidate in top]
    assert len({default.token_ids, sample(temperature=0).token_ids, sample(top_k=0).token_ids}) == 3


def test_bad_requests_are_refused_and_no_stream_notices(client, tmp_path, tiny_llama, tiny_adapters):
    client.upload("wide", make_adapter(tmp_path / "wide", tiny_llama, r=144, target_modules=["q_proj"]), promote=False)
    client.upload("large", make_adapter(tmp_path / "large", tiny_llama, r=128), promote=False)
    with streams_running(client, tiny_llama, {None: None, "a": tiny_adapters["a"]}):
        for name in "aa", "A", "a@2", "sha256:" + "0" * 64:
            with pytest.raises(NotFound):
                ask(client, name)
        for options in {"temperature": float("nan")}, {"max_tokens": 1024}, {"prompt": [272]}, {"prompt": "x" * 10**6}:
            with pytest.raises(InvalidArgument):
                ask(client, "a", **options)
        with pytest.raises(FailedPrecondition, match=r"rank 144 .* Raise --max-rank"):
            ask(client, "wide@1")
        with pytest.raises(FailedPrecondition, match=r"needs 936 KiB, .* has 768 KiB. Raise --host-cache-size"):
            ask(client, "large@1")


def test_a_refused_upload_leaves_no_trace_for_a_good_one_of_another_type(client, tmp_path, tiny_llama, tiny_adapters):
    dora = shutil.copytree(tiny_adapters["a"], tmp_path / "dora") / "adapter_config.json"
    dora.write_text(json.dumps(json.loads(dora.read_text()) | {"use_dora": True}))
    with pytest.raises(InvalidArgument, match="DoRA"):
        client.upload("retried", dora.parent, fp8=True)
    with pytest.raises(NotFound):
        ask(client, "retried")
    version = client.upload("retried", tiny_adapters["b"]).version
    assert (version.version, version.dtype) == (1, "bfloat16")
    check(ask(client, "retried"), tiny_llama, tiny_adapters["b"])


def test_a_replaced_adapter_answers_anew_while_running_streams_keep_theirs(server, client, tiny_llama, tiny_adapters):
    old = client.upload("moving", tiny_adapters["a"]).version
    stream = open_stream(client, "moving", max_tokens=200)
    first = next(stream)
    with server.engine_frozen():
        new = client.upload("moving", tiny_adapters["c"]).version
    answer = ask(client, "moving")
    assert (answer.adapter_digest, answer.adapter_version) == (new.digest, 2)
    check(answer, tiny_llama, tiny_adapters["c"])
    check(Generation.join([first, *stream]), tiny_llama, tiny_adapters["a"])
    for fixed in "moving@1", old.digest, f"moving@{old.digest}":
        check(ask(client, fixed), tiny_llama, tiny_adapters["a"])
    client.rollback("moving")
    check(ask(client, "moving"), tiny_llama, tiny_adapters["a"])


def test_delete_stops_new_requests_and_lets_running_ones_finish(server, client, tmp_path, tiny_llama, tiny_adapters):
    folder = variant(tiny_adapters["a"], tmp_path, 1)
    client.upload("doomed", folder)
    stream = open_stream(client, "doomed", max_tokens=200)
    first = next(stream)
    with server.engine_frozen():
        client.delete("doomed")
        with pytest.raises(NotFound):
            ask(client, "doomed")
    check(Generation.join([first, *stream]), tiny_llama, folder)
    eventually(lambda: "doomed" not in resident(client))


def test_queued_requests_share_one_early_pull_and_a_full_queue_refuses_at_once(
    server, client, tmp_path, tiny_llama, tiny_adapters
):
    folder = variant(tiny_adapters["a"], tmp_path, 2)
    client.upload("crowded", folder)
    pulls = "loradock_adapter_load_seconds_count{tier=store}"
    before = server.metrics()[pulls]
    with ThreadPoolExecutor(CAPACITY) as threads:
        with server.engine_frozen():
            answers = [threads.submit(ask, client, "crowded") for _ in range(CAPACITY)]
            eventually(lambda: server.metrics()["loradock_open_requests"] == CAPACITY)
            eventually(lambda: server.metrics()[pulls] > before)
            with pytest.raises(ResourceExhausted, match="--max-queue"):
                ask(client)
        for answer in answers:
            check(answer.result(), tiny_llama, folder)
    assert server.metrics()[pulls] == before + 1
    assert server.metrics()["loradock_refusals_total{reason=QUEUE_FULL}"] >= 1


def test_more_adapters_than_slots_and_host_cache_hold_are_all_served(client, tmp_path, tiny_llama, tiny_adapters):
    folders = {f"many{n}": variant(tiny_adapters["c"], tmp_path / str(n), n) for n in range(1, 13)}
    for name, folder in folders.items():
        client.upload(name, folder)
    before = client.status().executor.host_cache_misses
    with ThreadPoolExecutor(len(folders)) as threads:
        for answer, folder in zip(threads.map(lambda name: ask(client, name), folders), folders.values(), strict=True):
            check(answer, tiny_llama, folder)
    assert client.status().executor.host_cache_misses - before <= 2 * len(folders)


def test_a_deadline_frees_the_request(server, client):
    before = server.metrics()["loradock_generated_tokens_total"]
    with server.engine_frozen():
        with pytest.raises(DeadlineExceeded):
            ask(client, "a", max_tokens=1000, timeout=0.5)
        eventually(lambda: server.metrics()["loradock_open_requests"] == 0)
    steps = client.status().executor.steps
    ask(client, max_tokens=1)
    eventually(lambda: client.status().executor.steps > steps and is_idle(client))
    assert client.status().executor.steps < steps + 500
    assert server.metrics()["loradock_generated_tokens_total"] == before + 1


def test_a_client_that_stops_reading_is_cut_off_and_slows_no_one(server, client, tiny_llama):
    request = pb.GenerateRequest(prompt_ids={"ids": PROMPT}, max_tokens=1000, ignore_eos=True, top_logprobs=20, n=2)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(server.address, small_window) as channel:
        stalled = ExecutorServiceStub(channel).GenerateStream(pb.GenerateStreamRequest(request=request))
        next(stalled)
        check(ask(client), tiny_llama)
        eventually(lambda: is_idle(client))
        with pytest.raises(grpc.RpcError, match="--max-backlog") as raised:
            list(stalled)
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_an_answer_too_large_for_one_message_says_to_stream(client):
    with pytest.raises(ResourceExhausted, match="GenerateStream"):
        ask(client, max_tokens=1000, top_logprobs=20, n=16, temperature=1)


def test_grpcurl_generates_through_reflection(server, client):
    def grpcurl(*words):
        return subprocess.run([program("grpcurl"), "-plaintext", *words], capture_output=True, check=True).stdout

    assert b"loradock.v1.AdapterStoreService" in grpcurl(server.address, "list")
    for service in "", "loradock.v1.ExecutorService", "loradock.v1.AdapterStoreService":
        health = grpcurl("-d", json.dumps({"service": service}), server.address, "grpc.health.v1.Health/Check")
        assert json.loads(health) == {"status": "SERVING"}
    body = json.dumps({"prompt": "Hi", "adapter": "a", "max_tokens": 12, "temperature": 0, "ignore_eos": True})
    reply = grpcurl("-d", body, server.address, "loradock.v1.ExecutorService/Generate")
    assert (
        tuple(json_format.Parse(reply, pb.GenerateResponse()).choices[0].token_ids) == ask(client, "a", "Hi").token_ids
    )


def test_metrics_count_what_happened_and_name_no_adapter(server, client, tmp_path, tiny_adapters):
    client.upload("counted", variant(tiny_adapters["a"], tmp_path, 3))
    eventually(lambda: is_idle(client))
    before = server.metrics()
    cached = sum(ask(client, "counted", range(100)).usage.cached_tokens for _ in range(2))
    expected = {
        "prompt_tokens_total": 200,
        "cached_tokens_total": cached,
        "generated_tokens_total": 24,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 22,
        "queue_wait_seconds_count": 2,
        "slot_wait_seconds_count": 2,
        "slot_hits_total": 1,
        "slot_misses_total": 1,
        "host_cache_hits_total": 0,
        "host_cache_misses_total": 1,
        "adapter_load_seconds_count{tier=store}": 1,
        "adapter_load_seconds_count{tier=host}": 1,
    }
    after = eventually(
        lambda: (m := server.metrics())["loradock_slot_hits_total"] > before["loradock_slot_hits_total"] and m
    )
    assert {name: after[f"loradock_{name}"] - before[f"loradock_{name}"] for name in expected} == expected
    assert cached > 0
    assert not any("counted" in name for name in after)


def test_the_front_runs_without_torch_and_the_engine_without_transformers(server, client):
    ask(client, prompt=[{"role": "user", "content": "Hi"}])
    assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
    assert "/regex/" not in Path(f"/proc/{server.engine().pid}/maps").read_text()  # which transformers would import


@pytest.mark.parametrize("cycles", [200, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_returns_after_uploads_generations_and_deletes(cycles, server, client, tmp_path, tiny_adapters):
    def cycle(number):
        name = f"cycle{number}"
        client.upload(name, variant(tiny_adapters["a"], tmp_path / str(number), number))
        ask(client, name, max_tokens=1)
        client.delete(name)
        shutil.rmtree(tmp_path / str(number))

    def memory_after(numbers):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(cycle, numbers))
        empty = ("known_adapters", "used_slots", "pool_used_bytes", "host_cache_used_bytes", "kv_used_pages")
        eventually(lambda: not any(map(server.metrics().get, (f"loradock_{name}" for name in empty))))
        processes = psutil.Process(server.pid), server.engine()
        return list(map(private_memory, processes)), sum(process.num_fds() for process in processes)

    for adapter in list(client.adapters()):
        client.delete(adapter.name)
    try:
        memory, files = memory_after(range(100))
        memory_now, files_now = memory_after(range(100, 100 + cycles))
        assert all(now < 1.05 * then for now, then in zip(memory_now, memory, strict=True)), (memory, memory_now)
        assert files_now <= files + 2
        assert os.stat(f"/proc/{server.engine().pid}/fd/{server.engine().cmdline()[-1]}").st_blocks == 0
    finally:
        for name, folder in tiny_adapters.items():
            client.upload(name, folder)


def test_a_model_that_the_engine_refuses_is_one_paragraph_and_exit_1(tiny_llama):
    server = Serve(tiny_llama, kv_cache_size="1KiB", log_level="error")
    ended = subprocess.run(server.command(), cwd=server.folder, capture_output=True, text=True, timeout=120)
    server.close()
    assert ended.returncode == 1
    assert "--kv-cache-size" in ended.stderr
    assert "Traceback" not in ended.stderr

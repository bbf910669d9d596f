"""One model on several processes, through upload and gRPC, and what becomes of them when one fails."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import psutil
import pytest

from loradock.errors import Unavailable
from loradock_cli.main import run
from testkit.faults import is_gone
from testkit.models import make_model
from testkit.services import free_port
from testkit.stack import Ranks, Serve, eventually
from testkit.traffic import ask, check, open_stream, variant
from tests.support.trained import TrainedReference, train

CHAT = [{"role": "user", "content": "What is 12 + 30? <think>"}]
DAYS = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"], "additionalProperties": False}
STEP_TIMEOUT = 8


def descendants(*servers):
    return [process for server in servers for process in psutil.Process(server.pid).children(recursive=True)]


def rank_processes(server):
    return [process for process in descendants(server) if "gpu_executor.core.rank_worker" in process.cmdline()]


def assert_right_under_churn(client, base, source, folder):
    """Six adapters take turns in two slots."""
    adapters = {f"v{number}": variant(source, folder / str(number), number) for number in range(6)}
    for name, adapter in adapters.items():
        client.upload(name, adapter)
    names = [*adapters, None, *adapters]
    with ThreadPoolExecutor(len(names)) as threads:
        answers = list(threads.map(lambda name: ask(client, name, max_tokens=6), names))
    for name, answer in zip(names, answers, strict=True):
        check(answer, base, adapters.get(name))
    eventually(lambda: client.status().executor.evictions >= 4)


@contextmanager
def everything_ends(client, server, cause, *others):
    processes = descendants(server, *others)
    stream = open_stream(client, n=8)
    next(stream)
    yield
    with pytest.raises(Unavailable, match="engine failed"):
        list(stream)
    assert [one.wait() for one in (server, *others)] == [1] * (1 + len(others))
    assert any(cause in event.get("cause", "") for event in server.events()), server.log
    eventually(lambda: all(map(is_gone, processes)))


def test_two_ranks_need_one_flag_stay_on_loopback_and_end_when_one_hangs(tiny_llama, tiny_adapters, tmp_path):
    with (
        Serve(tiny_llama, tensor_parallel=2, max_slots=2, step_timeout=STEP_TIMEOUT) as server,
        server.client() as client,
    ):
        assert_right_under_churn(client, tiny_llama, tiny_adapters["a"], tmp_path)
        assert client.status().executor.ranks == 2
        sockets = [one for process in descendants(server) for one in process.net_connections()]
        assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
        with everything_ends(client, server, f"Rank 1 hangs: it has been silent for {STEP_TIMEOUT} seconds"):
            rank_processes(server)[0].suspend()


def test_four_ranks_on_two_kv_heads_with_two_started_apart_and_all_end_when_one_dies(tiny_adapters, tmp_path):
    base = make_model(tmp_path / "base", vocab_size=258)
    trained = train("trainable_tokens", str(base), tmp_path)
    address = f"127.0.0.1:{free_port()}"
    flags = {"tensor_parallel": 4, "local_ranks": 2, "rendezvous": address, "max_slots": 2}
    others = Ranks(address, 2, local_ranks=2, model=shutil.copytree(base, tmp_path / "elsewhere"))
    with others, Serve(base, **flags) as server, server.client() as client:
        assert_right_under_churn(client, base, tiny_adapters["b"], tmp_path)

        client.upload("trained", trained)
        answer = client.generate(CHAT, adapter="trained", max_tokens=6, temperature=0)
        reference = TrainedReference(str(base), trained)
        prompt = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert max(prompt) >= 258
        reference.assert_greedy(prompt, answer.token_ids, answer.logprobs)

        answer = client.generate(CHAT, adapter="v1", max_tokens=200, seed=0, json_schema=DAYS)
        jsonschema.validate(json.loads(answer.text), DAYS)
        with everything_ends(client, server, "is gone", others):
            rank_processes(others)[0].kill()


@pytest.mark.slow
def test_a_rank_with_other_weights_is_refused_and_one_with_another_number_may_try_again(tiny_llama, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    server = Serve(tiny_llama, tensor_parallel=2, local_ranks=1, rendezvous=address)
    with ThreadPoolExecutor(1) as threads:
        starting = threads.submit(server.start)
        with Ranks(address, 5) as misnumbered:
            assert misnumbered.wait() == 1 and "waits for no rank '5', but for these: 1." in misnumbered.log
        with Ranks(address, 1, model=make_model(tmp_path, seed=1)) as other:
            assert other.wait() == 1 and "fingerprint of the weights" in other.log
        with pytest.raises(RuntimeError, match="Rank 1 failed: Its fingerprint of the weights"):
            starting.result()
    server.close()


@pytest.mark.slow
def test_a_rank_ends_as_it_should_with_its_executor_and_as_a_failure_if_that_hangs(tiny_llama):
    address = f"127.0.0.1:{free_port()}"
    flags = {"tensor_parallel": 2, "local_ranks": 1, "rendezvous": address, "step_timeout": STEP_TIMEOUT}
    with Ranks(address, 1) as rank, Serve(tiny_llama, **flags) as server:
        server.terminate()
        assert (server.wait(), rank.wait()) == (0, 0)
        rank.start()
        with server.start().client() as client, everything_ends(client, server, "The engine hangs", rank):
            server.engine().suspend()
        assert "Rank 0 hangs" in rank.log


@pytest.mark.slow
def test_the_check_command_runs_on_every_rank(tiny_llama, capfd):
    assert run(["check", "--model", str(tiny_llama), "--device", "cpu", "--tensor-parallel", "2", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["settings"]["tensor_parallel"] == 2 and "all-reduce" in {one["name"] for one in report["comparisons"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-parallel 3", "These counts can: 1, 2, 4."),
        ("--tensor-parallel 2 --local-ranks 1", "need --rendezvous"),
        ("--tensor-parallel 2 --local-ranks 4", "more than --tensor-parallel 2"),
        ("--tensor-parallel 2 --rendezvous 29500", "is not HOST:PORT"),
        ("--tensor-parallel 2 --local-ranks 1 --rendezvous 127.0.0.1:{port} --join-timeout 1", "did not join"),
    ],
)
def test_a_start_that_cannot_work_says_why(flags, message, tiny_llama, capfd):
    assert run(["check", "--model", str(tiny_llama), "--device", "cpu", *flags.format(port=free_port()).split()]) == 1
    assert message in capfd.readouterr().err

"""The engine on several gloo ranks. integration/test_models.py has every family and kind of adapter on them."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from gpu_executor.core.parallel.peers import Peer
from gpu_executor.protocol import Drop, Preload
from loradock.settings import KIB
from testkit.engine import LocalEngine
from testkit.models import Reference, make_adapter, make_model
from testkit.odd_adapters import CASES
from testkit.stack import eventually
from tests.support.four_bit import make_pair
from tests.support.ranks import ThreadTeam

PROMPT = list(range(40, 60))


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def split(start):
    return lambda *args, ranks=2, **settings: start(*args, **{"team": ThreadTeam, "tensor_parallel": ranks} | settings)


def runners(engine):
    return [engine.runner, *(runtime.runner for runtime in engine.team.runtimes.values())]


def collectives(engine, *args, **options):
    calls = engine.runtime.ranks.group.calls
    calls.clear()
    engine.generate(*args, max_tokens=3, **options)
    return calls.copy()


@pytest.mark.parametrize("case", ["all-biases", "tied-embedding-and-head", "norms", "qwen3_5-experts"])
def test_adapters_add_no_collective(case, split, tmp_path):
    model = CASES[case].make_base(tmp_path / "model")
    engine = split({"a": CASES[case].build(tmp_path / "a", model)[0]}, model)
    without = collectives(engine, PROMPT)
    assert collectives(engine, PROMPT, "a") == without
    # For each of three steps: the tokens, the embedding, two for each of two layers, and the logits.
    assert [name for name, _ in without] == ["broadcast", *["allreduce"] * 6] * 3


def test_each_rank_holds_only_its_share_of_an_adapter_and_zeroes_its_own_slot(split, start, tiny_adapters):
    adapters = {"c": tiny_adapters["c"]}
    engine = split(adapters, ranks=4)
    engine.generate(PROMPT, "c")
    # Of each module, one factor is whole, and a quarter or so of the other is there.
    assert engine.offers["c"].size / 4 < 0.7 * start(adapters).offers["c"].size
    assert all(runner.pool.memory.any() and runner.pool.table.any() for runner in runners(engine))
    engine.inbox.append(Drop(engine.offers["c"].key))
    engine.run()
    eventually(lambda: not any(runner.pool.memory.any() or runner.pool.table.any() for runner in runners(engine)))


def test_each_rank_zeroes_its_own_recurrent_state(split, tmp_path):
    engine = split(model=make_model(tmp_path, "qwen3_5_text"))
    answer = engine.submit(PROMPT, max_tokens=4)
    while not answer.tokens:
        engine.turn()
    assert all(runner.states.tensors_of(0)[1].any() for runner in runners(engine))
    engine.run()
    eventually(lambda: not any(tensor.any() for runner in runners(engine) for tensor in runner.states.tensors_of(0)))


def test_each_rank_saves_its_state_and_copies_its_page_for_the_next_turn(split, check, tmp_path):
    model = make_model(tmp_path, "qwen3_5_text")
    engine = split(model=model)
    first = engine.generate(list(range(20)), max_tokens=36)
    answers = [engine.generate([*prompt, 3]) for prompt in (first.prompt + first.tokens, first.prompt)]
    assert answers[0].started.cached_tokens >= 55 and answers[1].started.cached_tokens == 16
    for answer in answers:
        check(answer, model=model)


def test_steps_go_on_while_an_adapter_is_on_its_way_and_its_slot_may_move_meanwhile(
    split, check, tiny_adapters, monkeypatch
):
    engine = split(tiny_adapters, max_slots=3)
    sizes = {name: offer.size for name, offer in engine.offers.items()}
    engine = split(tiny_adapters, max_slots=3, pool_size=(sizes["b"] + sizes["c"]) // 2 + KIB)
    engine.generate(PROMPT, "a")
    may_send = threading.Event()
    send = Peer._send_adapter
    monkeypatch.setattr(Peer, "_send_adapter", lambda *args: may_send.wait(60) and send(*args))

    held_up = engine.submit(PROMPT, "b")
    beside = engine.submit(PROMPT, "a")
    while beside.reason is None:
        engine.turn()
    last = engine.submit(PROMPT, "c")  # it fits only once `a` has gone, and `b` has moved down
    while not engine.engine.counters.compactions:
        engine.turn()
    assert held_up.started is None
    may_send.set()
    engine.run()
    for name, answer in (("a", beside), ("b", held_up), ("c", last)):
        check(answer, tiny_adapters[name])


def test_collectives_run_inside_the_graphs_and_every_rank_replays_the_same_one(check, tiny_adapters, tiny_llama):
    """On a CPU a graph is a call of the forward pass on a padded step, with its inputs at fixed addresses."""
    inside = []

    def capture(calls, forward):
        def replay():
            before = len(calls)
            forward()
            inside.extend(calls[before:])

        return replay

    class GraphTeam(ThreadTeam):
        def lead(self, runner, host_cache):
            runner.prepare(partial(capture, self.group.calls))
            return super().lead(runner, host_cache)

    team = partial(GraphTeam, prepare=lambda runtime: runtime.runner.prepare(lambda forward: forward))
    engine = LocalEngine(tiny_llama, team=team, tensor_parallel=2, max_batch=4, max_step_tokens=32)
    engine.add("a", tiny_adapters["a"])
    engine.inbox.append(Preload((engine.offers["a"].key,)))
    calls = engine.team.group.calls
    calls.clear()
    answers = [engine.submit(PROMPT[:length], name) for length, name in ((20, "a"), (3, None), (1, "a"))]
    engine.run()
    engine.close()
    assert calls == inside and engine.engine.counters.graph_steps == engine.engine.counters.steps
    for answer, adapter in zip(answers, (tiny_adapters["a"], None, tiny_adapters["a"]), strict=True):
        check(answer, adapter)


@pytest.mark.parametrize("form", ["awq", "gptq act-order"])
def test_a_four_bit_base_under_an_adapter_equals_peft(form, split, check, tiny_llama, tiny_adapters, tmp_path):
    narrow, wide = make_pair(tmp_path, tiny_llama, form)
    check(split({"a": tiny_adapters["a"]}, narrow).generate(PROMPT, "a"), tiny_adapters["a"], wide)


def test_an_fp8_base_and_adapter_are_as_close_to_peft_as_on_one_rank(split, start, tiny_llama, tmp_path):
    adapter = make_adapter(tmp_path, tiny_llama)
    expected = Reference(tiny_llama, adapter).prompt_logprobs(range(100))

    def error(engine):
        engine.add("a", adapter, fp8=True)
        found = engine.generate(range(100), "a", prompt_logprobs=True).prompt_logprobs
        return (expected - expected.new_tensor(found)).square().mean().sqrt()

    assert 0 < error(split(quantization="fp8")) < 1.25 * error(start(quantization="fp8"))


@pytest.mark.parametrize(("model_type", "ranks"), [("gpt_oss", 4), ("qwen3_5_moe_text", 2)])
def test_every_rank_runs_the_self_check_and_answers_are_right_after_it(model_type, ranks, split, check, tmp_path):
    model = make_model(tmp_path, model_type)
    engine = split(model=model, ranks=ranks, self_check=True)
    assert {"all-reduce", "broadcast", "add_up"} <= engine.report.comparisons.keys() and engine.report.left_out == []
    check(engine.generate(PROMPT), model=model)


@pytest.mark.gpu
def test_two_gpus_equal_peft_from_their_graphs(check, tiny_llama, tiny_adapters):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    engine = LocalEngine(tiny_llama, device="cuda", tensor_parallel=2, pool_size=1 << 24, kv_cache_size=1 << 24)
    engine.add("a", tiny_adapters["a"])
    check(engine.generate(PROMPT, "a"), tiny_adapters["a"])
    assert engine.engine.counters.graph_steps == engine.engine.counters.steps
    engine.close()


def test_a_rank_whose_device_finishes_no_step_falls_silent_though_its_host_is_well(tiny_llama, monkeypatch):
    """As on a GPU, where a step is only queued."""
    monkeypatch.setattr("tests.support.ranks.PATIENCE", 3)
    failures = []

    def never_finish(runtime):
        runtime.runner.mark = lambda: SimpleNamespace(query=lambda: False)

    engine = LocalEngine(
        tiny_llama,
        team=lambda settings, _: ThreadTeam(settings, failures.append, prepare=never_finish),
        tensor_parallel=2,
    )
    engine.generate(PROMPT, max_tokens=1)
    assert eventually(lambda: failures)[0].startswith("Rank 1 hangs")
    engine.close()

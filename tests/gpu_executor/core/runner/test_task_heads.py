"""Classifiers and embedding adapters in the engine, against transformers with PEFT."""

import numpy as np
import pytest
import torch

from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.protocol import Cancel, Drop, Preload
from loradock.settings import KIB, MIB
from testkit.engine import LocalEngine
from testkit.heads import HeadReference, make_head_adapter
from testkit.models import Reference, make_adapter, make_model
from testkit.odd_adapters import FUSED_EXPERTS, read_adapter, write_adapter
from tests.support.ranks import ThreadTeam
from tests.support.recording import Streams

LONG = [(7 * n) % 250 for n in range(150)]  # three chunks
ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
FAMILIES = {
    "llama": {},
    "qwen3_moe": ATTENTION | {"target_parameters": FUSED_EXPERTS},
    "qwen3_5": {},
    "gpt_oss": ATTENTION,
}
TASKS = {"sequence": "SEQ_CLS", "tokens": "TOKEN_CLS", "vectors": "FEATURE_EXTRACTION"}


class Heads:
    """One adapter of each kind for a model, with their references."""

    def __init__(self, folder, model, **config):
        self.folders = {
            name: make_head_adapter(folder / name, model, task, seed=seed, **config)
            for seed, (name, task) in enumerate(TASKS.items())
        }
        self.references = {name: HeadReference(model, folder) for name, folder in self.folders.items()}

    def add_to(self, engine):
        for name, folder in self.folders.items():
            engine.add(name, folder, pooling="mean" if name == "vectors" else "")
        return engine

    def check(self, name, answer, tolerance=1e-3):
        expected = self.references[name](answer.prompt)
        expected = expected.mean(0) if name == "vectors" else expected
        assert (answer.reason, answer.tokens) == ("length", [])
        np.testing.assert_allclose(answer.pooled, np.atleast_2d(expected), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def heads(tmp_path_factory, tiny_llama):
    return Heads(tmp_path_factory.mktemp("heads"), tiny_llama)


@pytest.mark.parametrize("family", FAMILIES)
def test_heads_equal_peft_alone_beside_generation_in_chunks_and_from_the_cache(family, start, tmp_path):
    model = make_model(tmp_path / "model", family)
    heads = Heads(tmp_path, model, **FAMILIES[family])
    chat = make_adapter(tmp_path / "chat", model, **ATTENTION)
    engine = heads.add_to(start({"chat": chat}, model))
    for name in TASKS:
        alone = engine.submit_pooled(LONG[:5], name)
        engine.run()
        heads.check(name, alone)
    for _ in range(2):
        generated = [engine.submit(LONG[:9], name, max_tokens=20) for name in ("chat", None)]
        pooled = [(name, engine.submit_pooled(LONG[:n], name)) for n in (150, 1, 17, 33) for name in TASKS]
        engine.run()
        for name, answer in pooled:
            heads.check(name, answer)
        for answer, adapter in zip(generated, (chat, None), strict=True):
            Reference(model, adapter).assert_greedy(answer.prompt, answer.tokens, answer.logprobs)
        assert engine.engine.scheduler.kv.num_used_pages == 0
    cached = [answer.started.cached_tokens for _, answer in pooled[:3]]
    assert cached == [144, 0, 0]


@pytest.mark.parametrize("first", [0, 70])
def test_each_way_to_pool_is_carried_across_chunks(start, heads, first):
    engine = heads.add_to(start())
    hidden = heads.references["vectors"](LONG)[first:]
    weights = np.arange(first + 1, len(LONG) + 1)
    expected = {
        "last": hidden[-1],
        "mean": hidden.mean(0),
        "max": hidden.max(0),
        "sqrt_mean": hidden.sum(0) / np.sqrt(len(hidden)),
        "weighted_mean": weights @ hidden / weights.sum(),
    }
    answers = {mode: engine.submit_pooled(LONG, "vectors", mode, first) for mode in expected}
    engine.run()
    for mode, answer in answers.items():
        np.testing.assert_allclose(answer.pooled[0], expected[mode], atol=1e-3, rtol=0, err_msg=mode)


def test_a_mean_inherits_nothing_from_a_cancelled_one_in_its_row(start, heads):
    engine = heads.add_to(start(max_batch=1))
    cancelled = engine.submit_pooled(LONG, "vectors")
    while not cancelled.started:
        engine.turn()
    engine.inbox.append(Cancel(cancelled.id))
    later = engine.submit_pooled(LONG[::-1], "vectors")
    engine.run()
    assert (cancelled.reason, cancelled.pooled) == ("cancelled", None)
    heads.check("vectors", later)


def test_pooled_positions_take_no_room_in_the_prefix_cache(start, heads):
    engine = heads.add_to(start())
    for name in ("tokens", "vectors"):
        engine.submit_pooled(LONG, name)
    engine.run()
    assert not engine.engine.scheduler.kv.paged[0].pool._idle


def test_a_head_moves_with_its_slot_and_is_zeroed_with_it(start, heads):
    sizes = {name: offer.size for name, offer in heads.add_to(start()).offers.items()}
    engine = heads.add_to(start(pool_size=sizes["sequence"] + sizes["tokens"], max_slots=3))
    keys = {name: offer.key for name, offer in engine.offers.items()}
    for commands in (
        [Preload((keys["vectors"], keys["sequence"]))],
        [Drop(keys["vectors"])],
        [Preload((keys["tokens"],))],
    ):
        engine.inbox += commands
        engine.run()
    answers = {name: engine.submit_pooled(LONG[:20], name) for name in ("sequence", "tokens")}
    engine.run()
    assert engine.engine.counters.compactions == 1
    for name, answer in answers.items():
        heads.check(name, answer)
    engine.inbox += map(Drop, keys.values())
    engine.run()
    assert not engine.runner.pool.memory.any()


def test_an_output_that_overflows_fails_its_own_request_alone(start, heads, tmp_path):
    tensors, config = read_adapter(heads.folders["sequence"])
    tensors["base_model.model.score.weight"].fill_(3e38)
    engine = heads.add_to(start({"huge": write_adapter(tmp_path, tensors, config)}))
    failed, fine = (engine.submit_pooled(LONG[:20], name) for name in ("huge", "sequence"))
    engine.run()
    assert (failed.reason, failed.error.reason, failed.pooled) == ("error", "NOT_FINITE", None)
    heads.check("sequence", fine)


def test_several_ranks_give_the_same_outputs(heads, tiny_llama):
    sizes = {"pool_size": 16 * MIB, "kv_cache_size": 512 * KIB, "max_step_tokens": 64, "self_check": False}
    engine = heads.add_to(LocalEngine(tiny_llama, team=ThreadTeam, tensor_parallel=2, **sizes))
    try:
        answers = [(name, engine.submit_pooled(LONG[:n], name)) for name in TASKS for n in (100, 3)]
        engine.run()
    finally:
        engine.close()
    for name, answer in answers:
        heads.check(name, answer)


def test_labels_share_their_prompt_and_score_only_their_own_tokens(start, tiny_llama, tiny_adapters):
    engine = start(tiny_adapters, prefix_cache=False)
    prompts = [LONG[:100] + question for question in ([1, 2], LONG[:30])]
    scoring = {"max_tokens": 0, "prompt_id": 7, "prompt_logprobs": True}
    answers = [
        (len(prompt), engine.submit(prompt + label, "a", prompt_logprobs_from=len(prompt), **scoring))
        for prompt in prompts
        for label in ([5], [6, 7, 8])
    ]
    engine.run()
    reference = Reference(tiny_llama, tiny_adapters["a"])
    for first, answer in answers:
        expected = reference.prompt_logprobs(answer.prompt)[first - 1 :]
        assert answer.prompt_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert [answer.started.cached_tokens for _, answer in answers] == [0, 96, 96, 128]


@pytest.mark.interpreter
def test_a_last_token_head_keeps_the_step_in_its_graph(tiny_adapters, heads, tiny_llama, monkeypatch, check):
    streams = Streams()
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)
    hardware = Hardware(torch.device("cpu"), "interpreter", triton=True, fp8=True)
    engine = heads.add_to(LocalEngine(tiny_llama, hardware, max_batch=3, max_slots=2, max_step_tokens=20, max_rank=16))
    engine.add("a", tiny_adapters["a"])
    engine.runner.capture_on_first_use(lambda forward: streams.record(forward).replay)
    generated = engine.submit(LONG[:3], "a", max_tokens=2)
    classified = [engine.submit_pooled(LONG[:length], "sequence") for length in (1, 6)]
    engine.run()
    check(generated, tiny_adapters["a"])
    for answer in classified:
        heads.check("sequence", answer)
    assert engine.engine.counters.graph_steps == engine.engine.counters.steps

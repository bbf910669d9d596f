"""Chats with images on each family's tiny model, against transformers with PEFT."""

import itertools
import json
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from gpu_executor import protocol
from gpu_executor.core.runner.memory import ModelNeeds
from gpu_executor.core.runner.tower_plan import plan_tower, plan_with_tower
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.settings import GIB
from testkit.engine import LocalEngine
from testkit.images import FAMILIES, VisionReference, ask, make_vision_model, picture
from testkit.models import make_adapter
from tests.support.images import ChatReader, connector_adapter, tower_adapter

CAT, DOG, TALL = picture(0), picture(1), picture(2, (14, 50))
ONE = [ask("What is on ", CAT, " this photograph of mine?")]
SEVERAL = [ask(DOG, TALL, "Compare them."), {"role": "assistant", "content": "They differ."}, ask("And this?", CAT)]
TEXT = [{"role": "user", "content": "No picture here, only a question that takes a few pages."}]
KINDS = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4")  # the others differ from these in little
SMALL = {"max_model_len": 512, "kv_cache_size": 1 << 24, "pool_size": 1 << 24, "cuda_graphs": False}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        base = make_vision_model(folder / "base", model_type)
        adapters = {
            "tower": tower_adapter(folder / "tower", base),
            "other": tower_adapter(folder / "other", base, seed=1, r=6, lora_bias=model_type == "qwen3_5", bias="all"),
            "connector": connector_adapter(folder / "connector", base),
            "text": make_adapter(folder / "text", base, target_modules=r".*(language|text)_model.*v_proj"),
        }
        reference = cache(lambda name: VisionReference(base, adapters.get(name)))
        reader = ChatReader(base)

        def start(**settings):
            engine = LocalEngine(base, **SMALL | settings)
            for name, adapter in adapters.items():
                engine.add(name, adapter)
            return engine

        def check(engine, requests, **options):
            answers = [reader.submit(engine, chat, name, **options) for chat, name in requests]
            engine.run()
            for (chat, name), answer in zip(requests, answers, strict=True):
                assert answer.error is None
                assert reference(name).assert_answers(chat, answer.tokens, answer.logprobs) == answer.prompt
            return answers

        return SimpleNamespace(base=base, reader=reader, start=start, check=check)

    return make


MIXED = [(ONE, "tower"), (TEXT, "tower"), (ONE, "other"), (SEVERAL, "connector"), (ONE, None), (SEVERAL, "text")]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_batch_of_tower_adapters_and_text_equals_peft(family, model_type):
    served = family(model_type)
    answers = served.check(served.start(), MIXED)
    assert len({tuple(answer.logprobs) for answer in answers}) == len(answers)


@pytest.mark.parametrize("model_type", [*KINDS, "gemma4_unified"])
def test_chunked_prefill_and_preemption_change_no_answer(family, model_type):
    served = family(model_type)
    engine = served.start(max_step_tokens=80 if "gemma" in model_type else 23, image_cache_size=0)
    scheduler = engine.engine.scheduler
    turn = engine.turn
    preempted = set()

    def preempting_turn():
        turn()
        for request in scheduler.running.copy():
            stage = (request.id, request.num_computed_tokens > request.prompt_length + 2)
            if request.num_computed_tokens > 30 and stage not in preempted:
                preempted.add(stage)
                scheduler.kv.withdraw(request)
                scheduler._preempt(request)

    engine.turn = preempting_turn
    served.check(engine, MIXED)
    assert engine.engine.counters.preemptions >= 2 * len(MIXED) - 1


@pytest.mark.parametrize("model_type", KINDS)
def test_prefixes_are_reused_only_behind_the_same_picture_and_the_tower_runs_once(family, model_type):
    served = family(model_type)
    engine = served.start(cuda_graphs=True, speculation=True)
    counters = engine.engine.counters

    def asked(image, question="What is it, and where might it have been taken?", name="tower", **options):
        before = counters.encoded_images
        (answer,) = served.check(engine, [([ask("Look at this one: ", image, question)], name)], **options)
        return answer.started.cached_tokens, counters.encoded_images - before

    assert asked(CAT) == (0, 1)
    cached, runs = asked(CAT)
    assert cached > 48 and runs == 0
    assert asked(CAT, "Its colour?")[1] == 0
    cached, runs = asked(DOG)
    assert cached <= 32 and runs == 1
    assert asked(CAT, name="other") == (0, 1)
    assert asked(CAT, tenant="another") == (0, 1)
    assert asked(CAT, cache_salt="mine") == (0, 1)
    assert asked(CAT, name=None) == (0, 1)
    assert asked(CAT, name="text") == (0, 0)
    engine.inbox.append(protocol.Drop(engine.offers["tower"].key))
    (answer,) = served.check(engine, [([ask(CAT)], "tower")])
    assert counters.encoded_images == 7 and answer.started.cached_tokens == 0


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3"])
def test_two_ranks_give_the_same(family, model_type):
    served = family(model_type)
    engine = served.start(tensor_parallel=2)
    try:
        served.check(engine, MIXED[:4])
    finally:
        engine.close()


def test_a_stream_waits_for_at_most_one_run_of_the_tower(family):
    served = family("idefics3")
    engine = served.start(images="on")
    stream = engine.submit([1, 2, 3], max_tokens=60)
    while len(stream.tokens) < 2:
        engine.turn()
    for tenant in range(4):
        served.reader.submit(engine, SEVERAL, tenant=str(tenant))
    counters = engine.engine.counters
    while counters.encoded_images < 12:
        tokens, runs = len(stream.tokens), counters.encoded_images
        engine.turn()
        assert counters.encoded_images - runs <= 1 == len(stream.tokens) - tokens


def test_the_tower_loads_with_the_first_image_and_a_cancel_need_not_wait_for_it(family):
    served = family("idefics3")
    engine = served.start()
    engine.generate([1, 2, 3], "tower")
    assert engine.runtime.tower._encoder is None and engine.runtime.tower._loading is None
    answer = served.reader.submit(engine, ONE)
    engine.inbox.append(protocol.Cancel(answer.id))
    engine.run()
    assert answer.reason == "cancelled" and engine.engine.counters.encoded_images == 0


def test_an_image_that_the_tower_cannot_take_fails_alone(family):
    served = family("idefics3")
    engine = served.start()
    prompt = served.reader.read(ONE)
    (image,) = prompt.images
    other_model = family("qwen3_vl").reader.read(ONE).images[0].pixels
    broken = [
        replace(image, key=b"1", pixels=other_model),
        replace(image, key=b"2", runs=image.runs[1:]),
        replace(image, key=b"3", pixels=image.pixels._replace(inode=0)),
    ]
    failed = [engine.submit(prompt.token_ids, "tower", images=(one,)) for one in broken]
    served.check(engine, MIXED[:3])
    assert [answer.error.reason for answer in failed] == ["TOWER_FAILED", "TOWER_FAILED", "CANCELLED"]
    assert engine.engine.scheduler.kv.num_used_pages == 0


def test_an_image_that_would_outlast_the_step_timeout_fails_alone(family, monkeypatch):
    served = family("idefics3")
    engine = served.start(step_timeout=10)
    with monkeypatch.context() as patch:
        patch.setattr("gpu_executor.core.runner.tower.time", SimpleNamespace(monotonic=itertools.count().__next__))
        answer = served.reader.submit(engine, ONE, "tower")
        served.check(engine, [(TEXT, "tower")])
    assert "takes over 5 s" in answer.error.message
    served.check(engine, [(ONE, None)])


def test_an_image_that_attends_both_ways_must_fit_a_step(family):
    served = family("gemma3")
    engine = served.start(max_step_tokens=35)
    answer = served.reader.submit(engine, ONE)
    engine.run()
    assert "36 tokens in one step" in answer.error.message and "--max-step-tokens" in answer.error.message


def test_such_an_image_gets_its_step_beside_streams_and_with_few_window_pages(family):
    served = family("gemma3")
    engine = served.start(max_step_tokens=38, max_model_len=256, kv_cache_size=1 << 18, prefix_cache=False)
    assert engine.runner.limits.window
    streams = [engine.submit([1, 2, n], max_tokens=12, tenant="busy") for n in range(6)]
    served.check(engine, [(SEVERAL, "tower"), (ONE, None)])
    assert all(len(stream.tokens) == 12 for stream in streams)


def test_a_tower_is_that_of_the_start_although_the_file_is_replaced(family, tmp_path):
    served = family("idefics3")
    base = shutil.copytree(served.base, tmp_path / "base")
    engine = LocalEngine(base, **SMALL)
    weights = base / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, tmp_path / "new")
    (tmp_path / "new").replace(weights)
    served.check(engine, [(ONE, None)])


def test_why_images_are_refused(family, tiny_llama, tmp_path):
    base = family("idefics3").base
    assert "--images off" in LocalEngine(base, images="off", **SMALL).runtime.image_refusal
    with pytest.raises(FailedPrecondition, match=r"--images on: .* no images with this base model \(llama\)"):
        LocalEngine(tiny_llama, images="on", **SMALL)
    copy = shutil.copytree(base, tmp_path / "base")
    config = json.loads((copy / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] = 3
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(FailedPrecondition, match=r"vision tower does not fit config\.json"):
        LocalEngine(copy, images="on", **SMALL)
    assert LocalEngine(copy, images="on", random_weights=True, **SMALL).runtime.tower.is_loaded()
    tensors = load_file(copy / "model.safetensors")
    save_file(
        {name: tensor for name, tensor in tensors.items() if "text_model" in name or "head" in name},
        copy / "model.safetensors",
    )
    assert "lacks its vision tower" in LocalEngine(copy, **SMALL).runtime.image_refusal


def test_a_gpu_keeps_room_for_the_tower_unless_that_takes_a_third_of_what_is_left(family):
    files = ModelFiles.open(str(family("idefics3").base))

    def plan(images, left):
        return plan_tower(RuntimeSettings(model="", images=images), files, describe(files.config()), 2, left)

    weights = 2 * plan("auto", None).checkpoint.num_values
    assert plan("auto", 80 * GIB).reserved_bytes == weights + 2 * GIB
    assert plan("auto", 8 * weights).reserved_bytes == 2 * weights
    assert plan("auto", 4 * weights)[:2] == (None, 0) and "--images on" in plan("auto", 4 * weights).refusal
    assert plan("on", 4 * weights).reserved_bytes == 1.5 * weights
    assert plan("off", 80 * GIB).reserved_bytes == 0

    needs = ModelNeeds(describe(files.config()), 1024, 2, 0)
    settings = RuntimeSettings(model="", kv_cache_size=17 * GIB, pool_size=3 * GIB)
    tower = plan("auto", 80 * GIB)
    assert plan_with_tower(settings, needs, tower, True, 32 * GIB)[2] is tower
    assert "leave no room" in plan_with_tower(settings, needs, tower, True, 23 * GIB)[2].refusal
    with pytest.raises(FailedPrecondition, match=r"does not fit.*--images on keeps 2"):
        plan_with_tower(replace(settings, images="on"), needs, tower, True, 23 * GIB)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_images_between_graphs_on_a_gpu(family, model_type):
    served = family(model_type)
    engine = served.start(device="cuda", cuda_graphs=True, self_check=False, max_batch=4, max_step_tokens=128)
    try:
        served.check(engine, MIXED[:3], max_tokens=3)
        assert 0 < engine.engine.counters.graph_steps < engine.engine.counters.steps
    finally:
        engine.close()

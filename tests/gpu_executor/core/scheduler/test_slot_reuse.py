"""An adapter's answer does not depend on what held its slot before, or on what shares its batch."""

import pytest
import torch

from gpu_executor.protocol import Drop
from testkit.models import PROJECTIONS, Reference, make_adapter

PROMPT = list(range(40, 60))


def assert_only_adapters_occupy_the_pool(engine):
    pool = engine.runner.pool
    torch.get_device_module(pool.memory.device).synchronize()
    memory, table = pool.memory.clone(), pool.table.clone()
    for slot in engine.engine.slots.pool.resident.values():
        memory[slot.offset : slot.offset + slot.size] = 0
        table[slot.index] = 0
    assert not memory.any() and not table.any()


def test_narrow_adapter_inherits_nothing_from_evicted_wide_one(start, check, tiny_llama, tiny_adapters, tmp_path):
    few = make_adapter(tmp_path, tiny_llama, r=4, target_modules=["v_proj"], layers_to_transform=[1])
    engine = start({"wide": tiny_adapters["c"], "few": few}, max_slots=1)
    engine.generate(PROMPT, "wide")
    answer = engine.generate(PROMPT, "few")
    check(answer, few)
    assert answer.logprobs == start({"few": few}).generate(PROMPT, "few").logprobs
    assert_only_adapters_occupy_the_pool(engine)
    engine.inbox.append(Drop(engine.offers["few"].key))
    engine.run()
    assert not engine.engine.slots.pool.resident
    assert_only_adapters_occupy_the_pool(engine)


@pytest.mark.parametrize("slots", [1, 6])
def test_any_rank_after_rank_64_and_all_ranks_in_one_batch(slots, start, check, tiny_llama, tmp_path):
    adapters = {
        r: make_adapter(tmp_path / str(r), tiny_llama, seed=r, r=r, lora_alpha=r) for r in (64, 1, 4, 8, 10, 32)
    }
    engine = start(adapters, max_slots=slots)
    answers = {rank: engine.submit(PROMPT, rank) for rank in adapters}
    engine.run()
    for rank, answer in answers.items():
        check(answer, adapters[rank])
    assert engine.engine.counters.evictions == 6 - slots


@pytest.mark.parametrize("order", [(None, "a", None), ("a", "b", "a")])
def test_first_answer_equals_last_through_one_slot(order, start, check, tiny_adapters):
    engine = start(tiny_adapters, max_slots=1, prefix_cache=False)
    first, middle, last = (engine.generate(PROMPT, name) for name in order)
    assert first.logprobs == last.logprobs != middle.logprobs
    check(last, tiny_adapters.get(order[0]))


@pytest.mark.parametrize("module", [*PROJECTIONS, "embed_tokens", "lm_head"])
def test_each_module_alone_changes_prefill_and_decode(module, start, check, tiny_llama, tmp_path):
    adapter = make_adapter(tmp_path, tiny_llama, target_modules=[module])
    answer = start({"one": adapter}).generate(PROMPT, "one")
    check(answer, adapter)
    base = Reference(tiny_llama).logprobs(PROMPT + answer.tokens)[len(PROMPT) - 1 :]
    differences = [abs(base[n, token] - answer.logprobs[n]) for n, token in enumerate(answer.tokens)]
    assert differences[0] > 2e-3 and max(differences[1:]) > 2e-3


def test_absent_parts_of_a_fused_site_add_nothing(start, check, tiny_llama, tiny_adapters, tmp_path):
    partial = make_adapter(tmp_path, tiny_llama, target_modules=r".*0.*(q|k|up)_proj|.*1.*(v|gate)_proj")
    engine = start({"partial": partial, "a": tiny_adapters["a"]})
    engine.generate(PROMPT, "a")  # leaves a delta in every column of the buffers
    answer, neighbour = engine.submit(PROMPT, "partial"), engine.submit(PROMPT, "a")
    engine.run()
    check(answer, partial)
    check(neighbour, tiny_adapters["a"])


def test_head_adapters_follow_their_prompts_of_unequal_length(start, check, tiny_llama, tmp_path):
    adapters = {
        "lora": make_adapter(tmp_path / "lora", tiny_llama, target_modules=["lm_head"]),
        "whole": make_adapter(tmp_path / "whole", tiny_llama, seed=1, modules_to_save=["lm_head"]),
    }
    engine = start(adapters)
    for name in adapters:
        engine.generate(PROMPT, name)
    mix = [("whole", 3), (None, 7), ("lora", 1), ("whole", 90), ("lora", 18)]
    answers = [engine.submit(range(100, 100 + length), name) for name, length in mix]
    engine.run()
    for (name, _), answer in zip(mix, answers, strict=True):
        check(answer, adapters.get(name))


def test_fp8_adapter_whose_scale_takes_it_past_448_shares_a_batch(start, tiny_llama, tiny_adapters, check, tmp_path):
    from safetensors.torch import load_file, save_file

    # alpha/r is 2^16, and A is as much smaller: the delta is ordinary, but no factor may absorb the scale.
    loud = make_adapter(tmp_path, tiny_llama, std=0.03, lora_alpha=2**20)
    tensors = load_file(loud / "adapter_model.safetensors")
    save_file({k: v / 2**16 if "lora_A" in k else v for k, v in tensors.items()}, loud / "adapter_model.safetensors")
    engine = start(tiny_adapters)
    engine.add("loud", loud, fp8=True)
    answer, neighbour = engine.submit(PROMPT, "loud", prompt_logprobs=True), engine.submit(PROMPT, "a")
    engine.run()
    check(neighbour, tiny_adapters["a"])
    exact, base = (Reference(tiny_llama, folder).prompt_logprobs(PROMPT) for folder in (loud, None))
    # Each of two factors keeps 4 bits, so the delta is off by about 4%.
    assert (torch.tensor(answer.prompt_logprobs) - exact).norm() < 0.1 * (base - exact).norm()


def test_load_that_fits_no_gap_compacts_under_running_streams(start, check, tiny_llama, tiny_adapters, tmp_path):
    adapters = {n: make_adapter(tmp_path / str(n), tiny_llama, seed=n) for n in range(4)} | {"big": tiny_adapters["c"]}
    engine = start(adapters, pool_size=4 * start(adapters).offers[0].size)
    for name in range(4):
        engine.generate(PROMPT, name)
    running = {name: engine.submit(PROMPT, name, max_tokens=30) for name in (1, 3)}
    while not running[3].tokens:
        engine.turn()
    running["big"] = engine.submit(PROMPT, "big")
    engine.run()
    assert engine.engine.counters.compactions == 1
    for name, answer in running.items():
        check(answer, adapters[name])
    assert_only_adapters_occupy_the_pool(engine)

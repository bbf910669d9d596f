"""Qwen3.5, dense and MoE, and text models inside vision checkpoints, equal transformers with PEFT."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from adapter_store.validation import PackOptions, validate
from gpu_executor import protocol
from gpu_executor.core.runner.caches import state_bytes
from gpu_executor.front.text.base import read_base_text
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.fingerprint import fingerprint
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.unapplied import unapplied
from testkit.engine import LocalEngine
from testkit.heads import make_head_adapter
from testkit.models import EOS, VOCAB_SIZE, make_adapter, make_model
from testkit.odd_adapters import adapter_files, read_adapter, tinker_experts, write_adapter
from testkit.shapes import QWEN3_5_27B, write_config
from testkit.towers import untrained_tower, written_config
from tests.support.resized import make_resized_adapter

PROMPT = [5, 200, 17, 3, *(n % 251 for n in range(0, 500, 7)), 5]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("moe"), "qwen3_5_moe_text")


@pytest.fixture(scope="module")
def trained(hybrid, tmp_path_factory):
    """On every linear layer, the vision tower's too."""
    return make_adapter(tmp_path_factory.mktemp("trained"), hybrid, r=4, target_modules="all-linear")


def assert_equals(reference, answer):
    assert answer.prompt_logprobs == pytest.approx(reference.prompt_logprobs(answer.prompt).tolist(), abs=1e-3)
    reference.assert_greedy(answer.prompt, answer.tokens, answer.logprobs)


def states_are_zero(engine):
    """Whether all are, except those that are saved."""
    free = engine.engine.scheduler.kv.states.pool._free
    assert len(free) + engine.engine.scheduler.kv.num_saved_states == engine.runner.limits.states
    return not any(tensor[free].any() for state in engine.runner.states.layers for tensor in state)


def test_padded_steps_of_several_adapters_equal_peft_and_touch_no_other_state(start, device, check, moe, tmp_path):
    adapters = {
        n: make_adapter(tmp_path / str(n), moe, seed=n, r=4 + 16 * n, target_modules="all-linear") for n in (0, 1)
    }
    engine = start(adapters, moe, max_step_tokens=32)
    if device == "cpu":
        engine.runner.prepare(lambda forward: forward)  # pads every step as a graph would
    # Row 0, which padding names, is live throughout.
    requests = [(0, 2, 12), (None, 45, 3), (1, 7, 5), (0, 1, 2), (1, 20, 7)]
    answers = [(name, engine.submit(PROMPT[:length], name, max_tokens)) for name, length, max_tokens in requests]
    engine.run()
    assert engine.engine.counters.graph_steps == engine.engine.counters.steps
    assert states_are_zero(engine)
    for name, answer in answers:
        check(answer, adapters.get(name), moe)


@pytest.mark.parametrize("size", [VOCAB_SIZE + 5, VOCAB_SIZE - 8])
def test_a_resized_vocabulary_equals_peft(size, start, hybrid, tmp_path):
    kind = {"target_modules": ["in_proj_qkv"], "modules_to_save": ["embed_tokens", "lm_head"]}
    reference = make_resized_adapter(tmp_path, hybrid, size, **kind)
    engine = start({"a": tmp_path}, hybrid)
    assert_equals(reference, engine.generate([*PROMPT[:9], size - 1, 4], "a", prompt_logprobs=True))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
        {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 6, "layer_types": None}
        | {"full_attention_interval": 2},
    ],
    ids=["yarn", "others"],
)
def test_option_equals_transformers(config, start, check, tmp_path):
    model = make_model(tmp_path, "qwen3_5_text", **config)
    check(start(model=model).generate(PROMPT), model=model)


@pytest.mark.parametrize("step_tokens", [2, 17])
def test_a_prompt_gives_the_same_however_it_is_chunked(step_tokens, start, check, hybrid):
    engine = start(model=hybrid, max_step_tokens=step_tokens)
    answers = [engine.submit(PROMPT[:length], max_tokens=4) for length in (1, 35, 2)]
    engine.run()
    for answer in answers:
        check(answer, model=hybrid)


def test_requests_that_are_preempted_for_pages_equal_transformers(start, check, hybrid):
    page_bytes = 2 * 16 * 32 * 4
    engine = start(model=hybrid, kv_cache_size=7 * page_bytes)
    answers = [engine.submit(PROMPT[n : n + 14], max_tokens=36) for n in range(3)]
    engine.run()
    assert engine.engine.counters.preemptions and states_are_zero(engine)
    for answer in answers:
        check(answer, model=hybrid)


def test_samples_and_repeated_prompts_equal_transformers(start, check, hybrid):
    engine = start(model=hybrid, max_batch=3)
    answers = engine.submit_samples(4, PROMPT, max_tokens=4)
    engine.run()
    answers += [engine.generate(PROMPT), engine.generate(PROMPT[:40] + PROMPT[:9])]
    assert [answer.started.cached_tokens for answer in answers] == [0, 64, 64, 64, 64, 0]
    for answer in answers:
        check(answer, model=hybrid)
    assert states_are_zero(engine)


@pytest.mark.parametrize("states", [None, 4], ids=["plenty", "scarce"])
def test_chats_that_start_from_saved_states_equal_peft(states, start, check, hybrid, tmp_path):
    """The second adapter stands for a replaced version, which has another digest."""
    adapters = {n: make_adapter(tmp_path / str(n), hybrid, seed=n, target_modules=["in_proj_qkv"]) for n in (0, 1)}
    size = states and states * state_bytes(describe(ModelFiles(hybrid).config()).delta_nets)
    engine = start(adapters, hybrid, max_step_tokens=48, state_cache_size=size)
    prompt = PROMPT[:50]
    for turn in range(3):
        cancelled = engine.submit(prompt[:-1] + [9] * 60, 0)
        answers = {name: engine.submit(prompt, name, max_tokens=37) for name in adapters}
        while not cancelled.started:
            engine.turn()
        engine.inbox.append(protocol.Cancel(cancelled.id))
        engine.run()
        for name, answer in answers.items():
            check(answer, adapters[name], hybrid)
        if turn and not states:  # only the first has seen this chat's last answer
            assert answers[0].started.cached_tokens == len(prompt) - 3 > answers[1].started.cached_tokens > 0
        prompt = prompt + answers[0].tokens + [7, 8]
        assert states_are_zero(engine)


def test_an_activated_lora_and_a_classifier_start_from_saved_states(start, hybrid, tmp_path):
    activated = make_adapter(tmp_path / "a", hybrid, target_modules=["in_proj_qkv"])
    classifier = make_head_adapter(tmp_path / "c", hybrid, "SEQ_CLS")
    outputs = []
    for prefix_cache in (True, False):
        engine = start({"a": activated, "c": classifier}, hybrid, prefix_cache=prefix_cache)
        text = PROMPT + engine.generate(PROMPT, max_tokens=30).tokens
        judged = engine.generate([*text, 1, 2], "a", adapter_from=len(text))
        for length in (50, 70):
            classified = engine.submit_pooled(PROMPT[:length], "c")
            engine.run()
        cached = [judged.started.cached_tokens, classified.started.cached_tokens]
        assert cached == ([len(text) - 1, 48] if prefix_cache else [0, 0])
        outputs.append([*judged.tokens, *judged.logprobs, *classified.pooled[0]])
    assert outputs[0] == pytest.approx(outputs[1], abs=1e-3)


def test_a_row_inherits_nothing_from_a_request_that_stopped_was_cancelled_or_failed(start, check, hybrid):
    engine = start(model=hybrid, max_batch=1)
    stopped = engine.generate(PROMPT[:9], stop_token_ids=frozenset(range(VOCAB_SIZE)))
    assert stopped.reason == "stop" and states_are_zero(engine)
    for ending in ("cancelled", "error"):
        answer = engine.submit(PROMPT[:9], max_tokens=50)
        while not answer.tokens:
            engine.turn()
        if ending == "cancelled":
            engine.inbox.append(protocol.Cancel(answer.id))
        else:
            engine.runner.states.layers[0].memory[0].fill_(torch.nan)
        following = engine.generate(PROMPT[:5])
        assert answer.reason == ending
        check(following, model=hybrid)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer_types": ["linear_attention"] * 64}, "layer_types has no full_attention"),
        ({"layer_types": ["sliding_attention"] * 64}, "layer_types"),
        ({"linear_num_value_heads": 40}, "linear_num_value_heads"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        ({"model_type": "qwen3_vl_moe"}, "qwen3_vl_moe"),
        ({"model_type": "qwen3_next"}, "qwen3_next"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_without_any_weights(changes, named, tmp_path):
    written = written_config(changes.get("model_type", "qwen3_5"), QWEN3_5_27B | changes)
    with pytest.raises(FailedPrecondition, match=named):
        LocalEngine(write_config(tmp_path, written))


def rewritten(source, folder, rename):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(rename(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def test_only_the_tower_and_the_draft_model_are_left_out_of_a_checkpoint(start, check, hybrid, tmp_path):
    others = {name: torch.ones(2) for name in ("mtp.fc.weight", "model.language_model.visual.pos_embed.weight")}
    with_draft = rewritten(hybrid, tmp_path / "draft", lambda tensors: tensors | others)
    check(start(model=with_draft).generate(PROMPT[:5]), model=hybrid)
    assert unapplied(ModelFiles(with_draft)) == []
    stray = {"model.language_model.layers.0.linear_attn.conv1d.bias": torch.ones(2)}
    with pytest.raises(FailedPrecondition, match=r"does not use, such as .*conv1d\.bias"):
        start(model=rewritten(hybrid, tmp_path / "stray", lambda tensors: tensors | stray))


@pytest.mark.parametrize("root", ["model.", "model.language_model."])
def test_the_text_model_saved_by_itself_is_the_same_base(root, start, check, hybrid, tmp_path):
    def rename(tensors):
        bare = {name.replace("model.language_model.", "model."): tensor for name, tensor in tensors.items()}
        return {name.replace("model.", root, 1): tensor for name, tensor in bare.items()}

    AutoModelForCausalLM.from_pretrained(hybrid).save_pretrained(tmp_path / "saved")
    text = rewritten(tmp_path / "saved", tmp_path / "text", rename)
    assert fingerprint(ModelFiles(text)) == fingerprint(ModelFiles(hybrid))
    adapter = make_adapter(tmp_path / "adapter", text, target_modules="all-linear", modules_to_save=["norm", "lm_head"])
    for base in (text, hybrid):
        check(start({"a": adapter}, base).generate(PROMPT[:9], "a"), adapter, text)


@pytest.mark.parametrize("changed", ["A_log", "conv1d.weight", "in_proj_qkv.weight", "linear_attn.norm.weight"])
def test_fingerprint_follows_a_delta_nets_weights(changed, hybrid, tmp_path):
    def change(tensors):
        return {name: tensor + 1 if name.endswith(changed) else tensor for name, tensor in tensors.items()}

    assert fingerprint(ModelFiles(rewritten(hybrid, tmp_path, change))) != fingerprint(ModelFiles(hybrid))


def test_end_token_and_unread_keys_are_found_in_the_text_config(hybrid, tmp_path):
    written = json.loads((hybrid / "config.json").read_text())
    written["text_config"]["final_logit_softcapping"] = 30.0
    files = ModelFiles(write_config(tmp_path, written))
    assert read_base_text(files).listed_end_ids == (EOS,)
    with pytest.raises(FailedPrecondition, match=r"--ignore config\.json:final_logit_softcapping"):
        unapplied(files)


def test_text_only_drops_a_trained_tower_and_reports_it(start, check, hybrid, trained):
    verdict = validate(adapter_files(trained), str(hybrid), PackOptions(text_only=True))
    assert any("--text-only" in note and "visual.blocks.0" in note for note in verdict.notes)
    engine = start(model=hybrid)
    engine.add("a", trained, text_only=True)
    check(engine.generate(PROMPT, "a"), trained, hybrid)


def test_untrained_factors_of_the_tower_are_dropped_with_a_note_and_need_no_flag(hybrid, trained, tmp_path):
    tensors, config = read_adapter(trained)
    untrained_tower(tensors, config)
    verdict = validate(adapter_files(write_adapter(tmp_path, tensors, config)), str(hybrid))
    assert any("vision tower that are untrained" in note for note in verdict.notes)
    assert verdict.digest == validate(adapter_files(trained), str(hybrid), PackOptions(text_only=True)).digest


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("visual.merger.norm.weight", r"the base needs \[16\]"),
        ("language_model.layers.0.linear_attn.dt_bias", "dt_bias cannot be adapted"),
        ("language_model.layers.0.linear_attn.conv1d.lora_A.weight", "conv1d, A_log"),
        ("language_model.layers.1.linear_attn.out_proj.lora_A.weight", "no such module"),
    ],
)
def test_a_tensor_that_would_not_be_applied_is_refused(key, named, hybrid, trained, tmp_path):
    tensors, config = read_adapter(trained)
    untrained_tower(tensors, config)
    tensors[f"base_model.model.model.{key}"] = torch.zeros(6)
    with pytest.raises(InvalidArgument, match=named):
        validate(adapter_files(write_adapter(tmp_path, tensors, config)), str(hybrid))


def test_an_adapter_of_the_tower_alone_is_refused_even_as_text_only(hybrid, trained, tmp_path):
    tensors, config = read_adapter(trained)
    tower = {key: tensor for key, tensor in tensors.items() if ".visual." in key}
    with pytest.raises(InvalidArgument, match="only a tower"):
        validate(adapter_files(write_adapter(tmp_path, tower, config)), str(hybrid), PackOptions(text_only=True))


@pytest.mark.parametrize(
    ("key", "shape", "named"),
    [
        ("w1.lora_B", (2, 48, 2), r"w1\.lora_B.*it stacks 2 experts"),
        ("w1.lora_B", (48, 2), "does not say which values are whose"),
        ("w1.lora_B", (3, 0, 2), "it is empty"),
        ("w2.lora_A", (3, 2, 40), r"the base needs \[3, 2, 48\]"),
        ("1.up_proj.lora_A", (2, 64), "it is the same weight as"),
    ],
)
def test_a_stack_of_experts_factors_that_does_not_fit_is_refused(key, shape, named, moe, tmp_path):
    tensors, config = read_adapter(tinker_experts(tmp_path, moe)[0])
    tensors[f"base_model.model.model.layers.0.mlp.experts.{key}.weight"] = torch.ones(shape)
    with pytest.raises(InvalidArgument, match=named):
        validate(adapter_files(write_adapter(tmp_path, tensors, config)), str(moe))

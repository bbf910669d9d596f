"""Each kind of output that a chunk can ask for, against transformers with PEFT."""

from array import array

import pytest
import torch

from gpu_executor.core.runner.step import Chunk, Score, Step
from gpu_executor.core.scheduler.request import Request, Tenant
from gpu_executor.protocol import Pooling, Sampling, Submit, Tokens
from loradock_kernels.table import NO_SLOT
from testkit.models import Reference

PROMPT = list(range(40, 60))


def chunk(slot, row, ids, sampling=None, position=0, **outputs):
    return Chunk(slot, row, position, ids, array("i", [2 * row, 2 * row + 1]), sampling, **outputs)


@pytest.fixture
def loaded(start, tiny_adapters):
    """An engine, and the slot that holds adapter a."""
    engine = start(tiny_adapters)
    engine.generate(PROMPT[:1], "a", max_tokens=1)
    return engine, engine.engine.slots.pool.resident[engine.offers["a"].key].index


def run(engine, *chunks):
    return engine.runner.sample(engine.runner.forward(Step(list(chunks), extras=False))).result()


def test_one_step_pools_scores_and_samples(loaded, tiny_llama, tiny_adapters):
    engine, slot = loaded
    result = run(
        engine,
        chunk(NO_SLOT, 0, PROMPT[:5], readout=Score(PROMPT[3:6], first=2)),
        chunk(slot, 1, PROMPT, Sampling(1), readout=Score(PROMPT[1:])),
        chunk(slot, 2, PROMPT, readout=Pooling("mean", (), range(13, 20))),
    )
    base, adapted = Reference(tiny_llama), Reference(tiny_llama, tiny_adapters["a"])
    with torch.no_grad():
        hidden = adapted.model(input_ids=torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1][0]

    assert result.readouts[0].logprobs == pytest.approx(base.prompt_logprobs(PROMPT)[2:5].tolist(), abs=1e-3)
    assert result.readouts[2][0] == pytest.approx(hidden[-7:].mean(0).numpy(), abs=1e-3)
    assert result.readouts[1].logprobs == pytest.approx(adapted.prompt_logprobs(PROMPT).tolist(), abs=1e-3)
    assert list(result.tokens) == [1]
    adapted.assert_greedy(PROMPT, *zip(*result.tokens[1], strict=True))


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 7}], ids=["greedy", "seeded"])
@pytest.mark.parametrize("right_guesses", [0, 2, 3])
def test_several_sampled_positions_give_the_tokens_of_as_many_steps_up_to_a_wrong_guess(loaded, options, right_guesses):
    engine, slot = loaded
    expected = engine.generate(PROMPT, "a", max_tokens=4, **options)
    guesses = [token + (n >= right_guesses) for n, token in enumerate(expected.tokens[:3])]
    sampling = Sampling(8, **options)
    guessing = chunk(slot, 1, PROMPT + guesses, sampling, num_sampled=4)
    result = run(engine, chunk(NO_SLOT, 0, PROMPT[:3], Sampling(1)), guessing)

    request = Request(Submit(0, "default", None, PROMPT, sampling), Tenant("default", 0, 0), 0, 0.0)
    new = Tokens([], [], [], {})
    assert request.take_tokens(guessing, result, new) is None
    assert new.token_ids == expected.tokens[: right_guesses + 1]
    assert new.logprobs == pytest.approx(expected.logprobs[: right_guesses + 1], abs=1e-3)
    assert request.num_accepted_tokens == right_guesses

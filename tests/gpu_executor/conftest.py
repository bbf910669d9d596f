import functools

import pytest

from loradock.settings import MIB


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def start(device, tiny_llama, poisoned_memory):
    """Starts fp32 engines: with the CPU's kernels on a CPU, and with Triton kernels and CUDA graphs on a GPU."""
    from testkit.engine import LocalEngine

    started = []

    def start_engine(adapters=None, model=tiny_llama, **settings):
        small = {"max_batch": 8, "max_step_tokens": 64, "pool_size": 16 * MIB, "kv_cache_size": 4 * MIB}
        started.append(LocalEngine(model, device=device, **({"self_check": False} | small | settings)))
        for name, folder in (adapters or {}).items():
            started[-1].add(name, folder)
        return started[-1]

    yield start_engine
    for engine in started:
        engine.close()


@pytest.fixture(scope="session")
def check(tiny_llama):
    """Holds a finished greedy answer to transformers with PEFT."""
    from testkit.models import Reference

    reference = functools.cache(Reference)

    def check_answer(answer, adapter=None, model=tiny_llama):
        assert (answer.reason, answer.error) == ("length", None)
        reference(model, adapter).assert_greedy(answer.prompt, answer.tokens, answer.logprobs)

    return check_answer

"""Every family and every kind of adapter, through upload and gRPC, equals transformers with PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from loradock.model.families import served_families
from testkit.engine import LocalEngine
from testkit.models import Reference
from testkit.odd_adapters import BASES, CASES, Case
from testkit.stack import Serve
from tests.support.ranks import ThreadTeam

# With the tokens whose rows the adapters replace, and longer than Mistral's window.
PROMPT = [5, 200, 17, 3, *range(40, 66), 5]
SERVED_IN_CI = ("tied", "qwen3_moe")


def test_each_family_has_a_case():
    assert {BASES[case.base][0] for case in CASES.values()} == set(served_families())


def through_a_server(model, folders, ranks):
    flags = {"dtype": "float32", "max_step_tokens": 100, "cuda_graphs": True}
    with Serve(model, tensor_parallel=ranks, **flags) as server, server.client() as client:
        for name, folder in folders.items():
            client.upload(name, folder)
        options = {"max_tokens": 10, "temperature": 0, "ignore_eos": True, "prompt_logprobs": True}
        with ThreadPoolExecutor(1 + len(folders)) as threads:
            answers = threads.map(lambda name: client.generate(PROMPT, adapter=name, **options), [None, *folders])
            return [(answer.prompt_logprobs, answer.token_ids, answer.logprobs) for answer in answers]


def in_this_process(model, folders, ranks):
    """Through the store's packing and the engine, which spares the ten seconds that a server takes to start."""
    team = {"team": ThreadTeam, "tensor_parallel": ranks} if ranks > 1 else {}
    engine = LocalEngine(model, max_step_tokens=100, **team)
    for name, folder in folders.items():
        engine.add(name, folder)
    answers = [engine.submit(PROMPT, name, 10, prompt_logprobs=True) for name in (None, *folders)]
    engine.run()
    engine.close()
    return [(answer.prompt_logprobs, answer.tokens, answer.logprobs) for answer in answers]


def ways():
    """Each base runs whole and split. Four ranks outnumber the KV heads, and leave the dense block's runs uneven."""
    for base in BASES:
        ranks = 2 if base.startswith(("qwen3_5", "phi4")) else 4
        if base in SERVED_IN_CI:
            yield pytest.param(base, [(through_a_server, 1), (in_this_process, ranks)], id=base)
        else:
            yield pytest.param(base, [(in_this_process, 1), (in_this_process, ranks)], id=base)
        served = [(through_a_server, 1), (through_a_server, ranks)]
        yield pytest.param(base, served, id=f"{base}-served", marks=pytest.mark.slow)


@pytest.mark.parametrize(("base", "runs"), list(ways()))
def test_all_kinds_of_adapter_in_one_batch_equal_peft(base, runs, tmp_path):
    model = Case(base, None).make_base(tmp_path / "model")
    folders = {}
    references = {None: Reference(model)}
    for name, case in CASES.items():
        if case.base == base:
            folders[name], references[name] = case.build(tmp_path / name, model)
    for run, ranks in runs:
        for (name, reference), answer in zip(references.items(), run(model, folders, ranks), strict=True):
            prompt_logprobs, token_ids, logprobs = answer
            assert prompt_logprobs == pytest.approx(reference.prompt_logprobs(PROMPT).tolist(), abs=1e-3), (name, ranks)
            reference.assert_greedy(PROMPT, token_ids, logprobs)

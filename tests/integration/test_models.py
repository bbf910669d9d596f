"""Every family and every kind of adapter, through upload and gRPC, equals transformers with PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from loradock.model.families import served_families
from tests.support.models import Reference
from tests.support.odd_adapters import BASES, CASES, ENGINE_BASES, Case
from tests.support.stack import Serve

# With the tokens whose rows the adapters replace, and longer than Mistral's window.
PROMPT = [5, 200, 17, 3, *range(40, 66), 5]


def test_each_family_has_a_case():
    assert {BASES[case.base][0] for case in CASES.values()} == set(served_families())


@pytest.mark.parametrize("base", [base for base in BASES if base not in ENGINE_BASES])
def test_all_kinds_of_adapter_in_one_batch_equal_peft(base, tmp_path):
    model = Case(base, None).make_base(tmp_path / "model")
    references = {None: Reference(model)}
    with Serve(model, dtype="float32", max_step_tokens=100) as server, server.client() as client:
        for name, case in CASES.items():
            if case.base == base:
                folder, references[name] = case.build(tmp_path / name, model)
                client.upload(name, folder)
        options = {"max_tokens": 10, "temperature": 0, "ignore_eos": True, "prompt_logprobs": True}
        with ThreadPoolExecutor(len(references)) as threads:
            answers = list(threads.map(lambda name: client.generate(PROMPT, adapter=name, **options), references))
    for (name, reference), answer in zip(references.items(), answers, strict=True):
        assert answer.prompt_logprobs == pytest.approx(reference.prompt_logprobs(PROMPT).tolist(), abs=1e-3), name
        reference.assert_greedy(PROMPT, answer.token_ids, answer.logprobs)

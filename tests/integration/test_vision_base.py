"""A Qwen3.5 vision checkpoint through the command, the store and an executor."""

import pytest

from loradock.errors import InvalidArgument
from loradock_cli.main import run
from testkit.models import Reference, make_adapter, make_model
from testkit.stack import Serve

PROMPT = list(range(40, 80))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "qwen3_5")


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model, r=4, target_modules="all-linear")


def test_the_command_names_text_only_and_reports_what_it_dropped(model, adapter, capsys):
    assert run(["validate", str(adapter), "--model", str(model)]) == 1
    assert "--text-only" in capsys.readouterr().err
    assert run(["validate", str(adapter), "--model", str(model), "--text-only"]) == 0
    assert "Dropped what was trained" in capsys.readouterr().out


@pytest.mark.slow
def test_an_adapter_with_a_trained_tower_is_served_once_it_is_uploaded_as_text_only(model, adapter):
    with Serve(model, dtype="float32") as server, server.client() as client:
        with pytest.raises(InvalidArgument, match="vision tower"):
            client.upload("a", adapter)
        assert any("vision tower" in note for note in client.upload("a", adapter, text_only=True).report.notes)
        answers = [client.generate(PROMPT, adapter="a", max_tokens=6, temperature=0, ignore_eos=True) for _ in range(2)]
    reference = Reference(model, adapter)
    for answer in answers:
        reference.assert_greedy(PROMPT, answer.token_ids, answer.logprobs)

"""Frameworks, an evaluation harness and a load generator, unchanged, against a real model."""

import json
from pathlib import Path

import pytest

from testkit.clients import SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("environment")]

PROGRAMS = Path(__file__).parent / "programs"
# Model-written. Some right answers are ones that so small a model misses, so that no score is trivially 1.
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "Rome", "a fish"], "label": 0},
    {"text": "Two and two make", "choices": ["seven", "four"], "label": 1},
    {"text": "The opposite of hot is", "choices": ["cold", "warm", "crème brûlée"], "label": 0},
    {"text": "The capital of Burkina Faso is", "choices": ["Paris", "Ouagadougou"], "label": 1},
    {"text": "Seventeen times three is", "choices": ["three", "fifty-one"], "label": 1},
]
ANSWER = "{{choices[label]}}"
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " " + ANSWER,
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text}} " + ANSWER},
}


def assert_usable(found):
    assert "Paris" in found["answer"] and found["streamed"] == found["answer"]
    assert found["parsed"] == {"city": "Paris"}
    assert found["call"] == ["weather", {"city": "Paris"}]
    assert found["after_call"]
    assert found["overflows"]


def test_langchain(run, gateway):
    found = json.loads(run("python", PROGRAMS / "with_langchain.py", f"{gateway.url}/v1", SMOLLM))
    assert_usable(found["chat"])
    assert_usable(found["responses"])
    assert found["batch"] == found["one_by_one"] and len(set(found["batch"])) == 2


def test_litellm(run, gateway):
    found = json.loads(run("python", PROGRAMS / "with_litellm.py", f"{gateway.url}/v1", SMOLLM))
    assert_usable(found["openai"])
    assert_usable(found["hosted_vllm"])


def test_anthropics_sdk(run, gateway):
    found = json.loads(run("python", PROGRAMS / "anthropic_details.py", gateway.url, SMOLLM))
    assert len(found["pieces"]) > 1 and "".join(found["pieces"]) == '{"city": "Paris"}'
    assert found["call"] == ["tool_use", {"city": "Paris"}]
    counted, computed, cached = found["tokens"]
    assert counted == computed + cached
    assert (found["stop"], found["refusal"]) == (["stop_sequence", "Paris"], "not_found_error")


def test_lm_eval_scores_as_its_transformers_back_end_does(run, gateway, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "tasks").mkdir()
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"tasks/{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": "text", **source, **task})
        )

    def evaluate(back_end, arguments):
        output = tmp_path / back_end
        tasks = ["--tasks", ",".join(TASKS), "--include_path", "tasks", "--batch_size", "4", "--device", "cpu"]
        run("lm_eval", "--model", back_end, "--model_args", arguments, *tasks, "--log_samples", "--output_path", output)
        (results,) = output.rglob("results_*.json")
        answers = {}
        for name in TASKS:
            (samples,) = output.rglob(f"samples_{name}_*.jsonl")
            answers[name] = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        return json.loads(results.read_text())["results"], answers

    expected_scores, expected = evaluate("hf", f"pretrained={SMOLLM},dtype=float32")
    scores, answers = evaluate("local-completions", f"model={SMOLLM},base_url={gateway.url}/v1/completions")
    assert 0 < scores["pick"]["acc,none"] < 1
    assert scores["pick"] == expected_scores["pick"]
    assert scores["write"] == expected_scores["write"]
    for metric in ("word_perplexity,none", "bits_per_byte,none"):
        assert scores["read"][metric] == pytest.approx(expected_scores["read"][metric], rel=1e-4)
    assert answers["write"] == expected["write"]
    for question, expected_question in zip(answers["pick"], expected["pick"], strict=True):
        for (logprob, is_greedy), (expected_logprob, expected_greedy) in zip(question, expected_question, strict=True):
            assert float(logprob) == pytest.approx(float(expected_logprob), abs=1e-3)
            assert is_greedy == expected_greedy


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(run, gateway, tmp_path, route, monkeypatch):
    # guidellm drops its last result if one of its polls ends just as that request does. Fewer polls make that rare.
    monkeypatch.setenv("GUIDELLM__MP_POLL_INTERVAL", "2")
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={gateway.url},request_format={route}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=4",
        "--data=kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        "--output=kind=json,path=report.json",
        "--disable-progress",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 4

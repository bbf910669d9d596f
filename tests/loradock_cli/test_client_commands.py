"""The client commands against a real server."""

import os
import pty
import shutil
import subprocess
from collections import Counter

import pytest

from loradock.client import Usage
from loradock_cli.bench import Load, Timing, plan, summarise
from testkit.clients import COMMAND, GREEDY


@pytest.fixture(autouse=True)
def _point_at_the_server(monkeypatch, served, loradock):
    for name, value in served.env.items():
        monkeypatch.setenv(name, value)


def test_generate_prints_the_answer(loradock, served):
    expected = served.client.generate([1, 2, 3], adapter="a", **GREEDY)
    flags = ["--adapter", "a@1", "--prompt-ids", "1,2,3", "--max-tokens", "8", "--temperature", "0", "--ignore-eos"]
    found = loradock("generate", *flags, "--logprobs", "2", "--json").json
    assert (found["text"], found["token_ids"]) == (expected.text, list(expected.token_ids))
    assert (found["finish_reason"], found["adapter_digest"]) == ("length", expected.adapter_digest)
    assert found["logprobs"] == pytest.approx(expected.logprobs, abs=1e-5)
    assert [len(top) for top in found["top_logprobs"]] == [2] * 8
    table = loradock("generate", *flags, "--logprobs", "2", "-n", "2").out
    assert "--- sample 2 ---" in table and f"{expected.logprobs[0]:.3f}" in table
    assert "misspelt" in loradock("generate", "x", "--adapter", "misspelt", code=1).err


def test_an_answer_that_ends_at_once_points_to_chat(loradock, served):
    first = served.client.generate("Why?", **GREEDY).token_ids[0]
    flags = ["generate", "Why?", "--temperature", "0", "--max-tokens", "8"]
    assert "--chat" in loradock(*flags, "--stop-token-ids", first).err
    assert loradock(*flags, "--ignore-eos").err == ""


def test_an_adapters_life(loradock, tiny_adapters):
    report = loradock("upload", "cli", tiny_adapters["b"]).out
    assert report.startswith("Uploaded cli@1\n") and "q_proj" in report and "Note" in report
    assert loradock("upload", "cli", tiny_adapters["b"]).out.startswith("Unchanged")
    assert "FP8 error" in loradock("upload", "cli", tiny_adapters["c"], "--fp8", "--model", "tiny-llama").out
    assert [row.split()[1:3] for row in loradock("list").out.splitlines() if row[:4] == "cli "] == [
        ["2", "float8_e4m3"]
    ]
    assert "now version 1" in loradock("rollback", "cli").out
    assert loradock("rollback", "cli@2", "--json").json["version"]["version"] == 2
    loradock("pin", "cli")
    assert "cli@2 (pinned)" in loradock("show", "cli").out
    loradock("unpin", "cli")
    shown = loradock("show", "cli", "--json").json
    assert (shown["pinned"], len(shown["versions"])) == (False, 2)
    assert "--yes" in loradock("delete", "cli", code=1).err
    assert "all its versions" in loradock("pin", "cli@1", code=1).err
    loradock("delete", "cli", "--yes")
    assert "cli" not in [adapter["name"] for adapter in loradock("list", "--json").json["adapters"]]
    assert loradock("gc", "--dry-run").out.startswith("Would remove")


@pytest.mark.parametrize("answer, code", [(b"\n", 1), (b"y\n", 0)])
def test_delete_asks_on_a_terminal(served, tiny_adapters, answer, code):
    served.client.upload("asked", tiny_adapters["a"])
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    done = subprocess.run([*COMMAND, "delete", "asked"], stdin=terminal, capture_output=True, text=True)
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == code and "Delete asked and its 1 version for good?" in done.stderr
    assert ("asked" in [adapter.name for adapter in served.client.adapters()]) == bool(code)


def test_validate_gives_the_stores_verdict(loradock, served, tiny_llama, tiny_adapters, tmp_path):
    archive = shutil.make_archive(tmp_path / "a", "zip", tiny_adapters["a"])
    assert (
        loradock("validate", archive, "--model", tiny_llama, "--json").json["digest"]
        == served.client.resolve("a").digest
    )
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "broken")
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    refusal = loradock("validate", folder, "--model", tiny_llama, code=1).err
    assert "IA3" in refusal and refusal == loradock("upload", "broken", folder, code=1).err


def test_report_and_show_say_what_the_text_profile_changes(loradock, tiny_llama, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "a")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for command in (("upload", "templated", folder), ("validate", folder, "--model", tiny_llama)):
        (folder / "mm_projector.bin").write_bytes(b"")
        assert "mm_projector.bin" in loradock(*command, code=1).err
        (folder / "mm_projector.bin").unlink()
        assert "chat template" not in loradock(*command, "--base-text").out
        report = loradock(*command).out
        assert "its own chat template" in report
    assert "its own chat template" in loradock("show", "templated").out
    versions = loradock("show", "templated", "--json").json["versions"]
    assert [version["text_changes"] for version in versions] == [[], ["its own chat template"]]


def test_status_shows_each_slot(loradock, served):
    served.client.generate("x", adapter="b", **GREEDY)
    shown = loradock("status").out
    assert shown.startswith("● ready  tiny-llama") and "b@1" in shown
    loradock("status", "--api-key", "wrong", code=1)


def test_bench_counts_what_the_server_did(loradock):
    flags = ["--requests", "6", "--concurrency", "3", "--prompt-tokens", "40", "--max-tokens", "4", "--mix", "distinct"]
    report = loradock("bench", *flags, "-a", "a", "-a", "b", "--json").json
    counts = [
        report[key] for key in ("completed", "failed", "adapters", "prompt_tokens", "output_tokens", "cached_tokens")
    ]
    assert counts == [6, 0, 2, 240, 24, 0]
    assert 0 < report["first_token_ms"]["p50"] <= report["request_ms"]["max"] <= 1000 * report["seconds"]
    assert "First token" in loradock("bench", *flags).out
    assert "3 of 6 requests failed" in loradock("bench", *flags, "-a", "a", "-a", "absent", code=1).err


def test_bench_mixes_and_percentiles():
    def shares(mix, base_share=0):
        load = Load(6000, 1, 1, 1, mix, zipf_exponent=1, base_share=base_share, seed=0, timeout=1)
        return {name: count / 6000 for name, count in Counter(plan("abc", load)).items()}

    assert shares("zipf") == pytest.approx({"a": 6 / 11, "b": 3 / 11, "c": 2 / 11}, abs=0.02)
    assert shares("uniform") == pytest.approx(shares("distinct"), abs=0.02)
    assert shares("identical", 0.25) == pytest.approx({"a": 0.75, None: 0.25}, abs=0.02)
    report = summarise([Timing("a", n, n + 8, Usage(1, 5, 0)) for n in range(100, 0, -1)], seconds=10)
    assert report["first_token_ms"] == {"p50": 50_000, "p90": 90_000, "p99": 99_000, "max": 100_000}
    assert (report["between_tokens_ms"]["max"], report["output_tokens_per_second"]) == (2000, 50)

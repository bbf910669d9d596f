"""`loradock tune`, and the file that it leaves. Times are made up here, so that the winner is known."""

import json
from dataclasses import asdict, replace

import pytest

from gpu_executor.core.tune.trials import Trial
from loradock_cli.main import run
from loradock_kernels import tuning
from loradock_kernels.cpu.ops import CpuOps
from testkit.engine import LocalEngine
from testkit.models import make_model

SMALL = ["--device=cpu", "--pool-size=16MiB", "--kv-cache-size=4MiB", "--max-batch=2", "--max-step-tokens=80"]
LORA = "lora, up to 512 tokens"


def tune(capsys, model, folder, *flags):
    assert run(["tune", "--model", str(model), "--tuning-dir", str(folder), *SMALL, *flags]) == 0
    return capsys.readouterr().out


def make_up_times(patch):
    """Narrower blocks of the delta are faster, and nothing else matters."""
    patch.setattr(Trial, "time", lambda trial: [trial._runner._choices.lora(1).block_n / 1e5] * len(trial._steps))


def used_by(model, folder, **settings):
    kernels = LocalEngine(model, tuning_dir=str(folder), **settings).runtime.kernels
    return kernels.tuned is not None, kernels.choices.lora(1).block_n


@pytest.fixture
def tuned(tiny_llama, tmp_path):
    file = LocalEngine(tiny_llama, tuning_dir=str(tmp_path)).runtime.tuning_file
    file.write({LORA: asdict(replace(tuning.LORA_SMALL, block_n=128))})
    return file


def test_the_fastest_right_option_wins_and_an_engine_then_uses_it(
    tiny_llama, tiny_adapters, tmp_path, capsys, monkeypatch
):
    make_up_times(monkeypatch)
    real = CpuOps.expand
    wrong = lambda self, sums, *rest: real(sums * (2 if rest[2].tuning.block_n == 128 else 1), *rest)  # noqa: E731
    monkeypatch.setattr(CpuOps, "expand", wrong)
    report = json.loads(tune(capsys, tiny_llama, tmp_path, "--json"))
    choices = {one["choice"]: one for one in report["choices"]}
    assert choices.keys() >= {LORA, "panel_matmul, decode", "panel_matmul, prefill"} and not report["not_reached"]
    lora = choices.pop(LORA)
    assert lora["changes"] == {"block_n": 256} and lora["after"] == pytest.approx(lora["before"] / 2)
    (why,) = lora["rejected"]
    assert why.startswith("{'block_n': 128}: expand, tiles of 16 is off")
    assert all(one["changes"] == {} and not one["rejected"] for one in choices.values())
    assert all(step["after"] == pytest.approx(step["before"] / 2) for step in report["steps"])
    assert used_by(tiny_llama, tmp_path) == (True, 256)


def test_real_steps_are_timed_and_printed_and_the_file_is_named(tiny_llama, tmp_path, capsys):
    output = tune(capsys, tiny_llama, tmp_path)
    (file,) = tmp_path.iterdir()
    assert json.loads(file.read_text())["format"] == 1
    assert "decode 2, adapters 2" in output and "prefill 1 x 80" in output and file.name in output.replace("\n", "")


def test_when_the_time_is_up_it_names_what_is_left_and_keeps_earlier_winners(tiny_llama, tuned, capsys, monkeypatch):
    make_up_times(monkeypatch)
    monkeypatch.setattr("loradock_cli.tune.time", type("Clock", (), {"monotonic": lambda: -1e9}))
    report = json.loads(tune(capsys, tiny_llama, tuned.folder, "--json"))
    assert report["choices"] == [] and LORA in report["not_reached"]
    assert used_by(tiny_llama, tuned.folder) == (True, 128)


def test_the_file_is_only_for_its_own_shape_and_types(tiny_llama, tuned, tmp_path_factory):
    wider = make_model(tmp_path_factory.mktemp("wider"), intermediate_size=256)
    assert used_by(wider, tuned.folder) == used_by(tiny_llama, tuned.folder, kv_cache_dtype="fp8") == (False, 512)
    assert used_by(tiny_llama, tuned.folder, max_batch=3) == (True, 128)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace("Numba", "Other"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_the_defaults_serve(damage, tiny_llama, tuned, caplog):
    tuned.path.write_text(damage(tuned.path.read_text()))
    assert used_by(tiny_llama, tuned.folder) == (False, 512)
    assert f"{tuned.path} is not used" in caplog.text


def test_a_setting_that_is_no_candidate_is_never_launched(tiny_llama, tuned):
    tuned.write({LORA: asdict(replace(tuning.LORA_SMALL, block_n=0)), "unknown": 3})
    assert used_by(tiny_llama, tuned.folder) == (True, 512)


def test_a_folder_that_cannot_be_made_is_refused_before_tuning(tiny_llama, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert run(["tune", "--model", str(tiny_llama), "--tuning-dir", str(tmp_path / "file" / "x"), *SMALL]) == 1
    assert "Set --tuning-dir" in capsys.readouterr().err

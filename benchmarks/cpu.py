"""On a CPU in fp32, with random weights of SmolLM2-135M's shape: against PEFT's mixed batch, and the prefix cache."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from peft import PeftModel

from benchmarks.report import Row, chart, finish
from benchmarks.workloads import Request, Setup, run_on, start_engine, timed
from loradock.settings import GIB
from testkit.models import load_model, make_model
from testkit.shapes import SMOLLM2_135M, random_adapter, write_peft

SETUP = Setup(SMOLLM2_135M, {"device": "cpu", "dtype": "float32"}, GIB, prompt=32, short=2, long=18)
BATCH, ANSWER = 16, 32


def run_peft(model: PeftModel, requests: Sequence[Request]) -> list[list[int]]:
    ids, length = torch.tensor([request.prompt for request in requests]), requests[0].max_tokens
    names = ["__base__" if request.adapter is None else f"a{request.adapter}" for request in requests]
    options = {"max_new_tokens": length, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), adapter_names=names, **options)[
        :, -length:
    ].tolist()


def rows(folder: Path) -> Iterator[Row]:
    sizes = {key: value for key, value in SETUP.config.items() if key != "model_type"}
    model = make_model(folder / "model", initializer_range=0.04, **sizes)
    engine, peft = start_engine(model, SETUP), None
    for number in range(BATCH):
        adapter = write_peft(folder / str(number), random_adapter(engine.runtime.model, number))
        engine.add(number, adapter)
        if peft is None:
            peft = PeftModel.from_pretrained(load_model(model), adapter, "a0").eval()
        else:
            peft.load_adapter(adapter, f"a{number}")
    runs = {"loradock": partial(run_on, engine), "transformers + PEFT": partial(run_peft, peft)}

    batch = SETUP.batch(BATCH, BATCH, 8)
    assert [answer.tokens for answer in run_on(engine, batch)] == run_peft(peft, batch)
    rounds = [[timed(run, SETUP.batch(BATCH, BATCH, ANSWER)) for run in runs.values()] for _ in range(SETUP.repeats)]
    ours, theirs = (BATCH * ANSWER / statistics.median(times) for times in zip(*rounds, strict=True))
    remark = f"{ours:.0f} against {theirs:.0f} output tokens/s"
    yield Row("16 requests on 16 adapters, against PEFT", ours / theirs, "times", at_least=1.5, remark=remark)

    brief = replace(SETUP, prompt=4)  # so that the prompts' noise does not drown the difference
    lines: dict[str, list[tuple[int, float]]] = {name: [] for name in runs}
    for count, name in product((0, 1, 4, 8, 16), runs):
        lines[name].append((count, brief.decode_ms(runs[name], BATCH, count)))
    chart("cpu-step-time", f"16 requests, 135M shape, fp32, {torch.get_num_threads()} CPU cores", lines)
    for (count, step), (_, other) in zip(*lines.values(), strict=True):
        yield Row(f"Decode step, 16 requests, {count} adapters", step, "ms", remark=f"PEFT: {other:.0f}")

    cold, warm = [], []
    for ((_, prefix, _),) in (SETUP.requests([0], 2000, 1) for _ in range(SETUP.repeats)):
        for times, (_, question, _) in zip((cold, warm), SETUP.requests([0, 0], 20, 1), strict=True):
            times.append(timed(runs["loradock"], [Request(0, prefix + question, 1)]))
    slow, fast = statistics.median(cold), statistics.median(warm)
    remark = f"{slow * 1e3:,.0f} ms cold, {fast * 1e3:,.0f} ms cached"
    yield Row("First token after a repeated 2,000-token prefix", slow / fast, "times sooner", at_least=5, remark=remark)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))

"""64 texts on 16 classifiers, on a CPU in fp32, with random weights of SmolLM2-135M's shape.

Each text joins 1 to 12 tickets of examples/tickets.tsv, n of them with a weight of 1/n, in SmolLM2's own tokens.
Each classifier has rank 16 on every projection and gets four texts, and the texts arrive in a random order. Everything
is tokenised and loaded before the clock starts, and all runs are in this process, with no prefix cache. The runs take
turns, and each figure is the median of three rounds.

The target is against PEFT as a server would run it: it takes the texts in their order of arrival, calls `set_adapter`
when the adapter changes, and runs one forward pass for each. The other rows let PEFT see all texts first and reorder
them. Our own prefill runs the same texts on the same LoRA factors without their heads, and samples one token each.
"""

import csv
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from benchmarks.report import Row, finish, seconds
from benchmarks.workloads import Request, Setup, run_on, start_engine
from loradock.settings import GIB
from testkit.engine import LocalEngine
from testkit.heads import load_for
from testkit.models import make_model
from testkit.shapes import SMOLLM2_135M, random_adapter, write_classifier, write_peft

SETUP = Setup(SMOLLM2_135M, {"device": "cpu", "dtype": "float32", "prefix_cache": False}, GIB, repeats=3)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS, CLASSIFIERS, LABELS = 64, 16, 4
MOST_TICKETS = 12
MIXED_BATCH = 8  # texts of similar length, so that little of a batch is padding
PAD = 0  # a special token, which no text has
TOLERANCE = 1e-3

Batches = Sequence[Sequence[int]]  # of indices into the requests


def make_requests() -> list[Request]:
    with open(Path(__file__).parents[1] / "examples/tickets.tsv", newline="") as file:
        tickets = [row["text"] for row in csv.DictReader(file, delimiter="\t")]
    tokenizer, rng = AutoTokenizer.from_pretrained(TOKENIZER), random.Random(0)
    sizes = range(1, MOST_TICKETS + 1)
    counts = rng.choices(sizes, [1 / size for size in sizes], k=TEXTS)
    adapters = rng.sample([f"c{n % CLASSIFIERS}" for n in range(TEXTS)], TEXTS)
    texts = (" ".join(rng.sample(tickets, count)) for count in counts)
    return [Request(adapter, tokenizer.encode(text), 1) for adapter, text in zip(adapters, texts, strict=True)]


def load(folder: Path) -> tuple[LocalEngine, PeftModel]:
    """Gives both sides the classifiers `cN`. The engine also gets `generating cN`, the same without a head."""
    sizes = {key: value for key, value in SETUP.config.items() if key != "model_type"}
    model = make_model(folder / "model", initializer_range=0.04, **sizes)
    engine, peft = start_engine(model, SETUP), None
    for number in range(CLASSIFIERS):
        name, factors = f"c{number}", random_adapter(engine.runtime.model, number)
        score = 0.04 * np.random.default_rng(number).standard_normal((LABELS, sizes["hidden_size"]), np.float32)
        classifier = write_classifier(folder / name, factors, score)
        engine.add(name, classifier)
        engine.add(f"generating {name}", write_peft(folder / f"generating {name}", factors))
        if peft is None:
            base = load_for("SEQ_CLS", model, LABELS)
            base.config.pad_token_id = PAD
            peft = PeftModel.from_pretrained(base, classifier, name)
        else:
            peft.load_adapter(classifier, name)
    assert peft is not None
    return engine, peft.eval()


def classify(engine: LocalEngine, requests: Sequence[Request]) -> np.ndarray:
    answers = [engine.submit_pooled(request.prompt, request.adapter) for request in requests]
    engine.run()
    assert not any(answer.error for answer in answers), [answer.error for answer in answers if answer.error]
    return np.concatenate([answer.pooled for answer in answers])


@torch.no_grad()
def run_peft(model: PeftModel, requests: Sequence[Request], batches: Batches, mixed: bool = False) -> np.ndarray:
    """Runs one padded forward pass for each batch. Unless it is `mixed`, a batch has a single adapter."""
    logits = np.zeros((len(requests), LABELS), np.float32)
    for batch in batches:
        names = [requests[index].adapter for index in batch]
        prompts = [torch.tensor(requests[index].prompt) for index in batch]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=PAD)
        if not mixed and model.active_adapter != names[0]:
            model.set_adapter(names[0], inference_mode=True)
        options = {"adapter_names": names} if mixed else {}
        logits[list(batch)] = model(input_ids=ids, attention_mask=ids != PAD, use_cache=False, **options).logits
    return logits


def peft_runs(model: PeftModel, requests: Sequence[Request]) -> dict[str, Callable[[], np.ndarray]]:
    """Returns the ways to run PEFT. The first is the one with a target."""
    run, indices = partial(run_peft, model, requests), range(len(requests))
    adapters = dict.fromkeys(request.adapter for request in requests)
    groups = [[index for index in indices if requests[index].adapter == adapter] for adapter in adapters]
    by_length = sorted(indices, key=lambda index: len(requests[index].prompt))
    mixed = [by_length[start : start + MIXED_BATCH] for start in indices[::MIXED_BATCH]]
    return {
        "switching adapters, text by text in their order of arrival": partial(run, [[index] for index in indices]),
        "grouped by adapter, in padded batches": partial(run, groups),
        "grouped by adapter, text by text": partial(run, [[index] for group in groups for index in group]),
        f"sorted by length, in mixed batches of {MIXED_BATCH}": partial(run, mixed, mixed=True),
    }


def rows(folder: Path) -> Iterator[Row]:
    requests = make_requests()
    engine, peft = load(folder)
    generating = [request._replace(adapter=f"generating {request.adapter}") for request in requests]
    baselines = peft_runs(peft, requests)

    # This round also warms up each run, and loads the adapters into their slots.
    run_on(engine, generating)
    found = classify(engine, requests)
    error = max(float(np.abs(found - run()).max()) for run in baselines.values())
    yield Row("Largest difference from PEFT's logits", error, "", at_most=TOLERANCE)
    assert error <= TOLERANCE

    runs = [partial(classify, engine, requests), partial(run_on, engine, generating), *baselines.values()]
    rounds = [[seconds(run) for run in runs] for _ in range(SETUP.repeats)]
    ours, prefill, *theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    lengths = [len(request.prompt) for request in requests]
    remark = f"{sum(lengths):,} tokens, {min(lengths)} to {max(lengths)} a text; {torch.get_num_threads()} threads"
    yield Row(f"{TEXTS} texts on {CLASSIFIERS} classifiers", TEXTS / ours, "texts/s", remark=remark)
    for index, (method, other) in enumerate(zip(baselines, theirs, strict=True)):
        target, remark = 3 if index == 0 else None, f"{ours:.2f} against {other:.2f} s"
        yield Row(f"Against PEFT, {method}", other / ours, "times as fast", at_least=target, remark=remark)
    remark = f"{ours:.2f} against {prefill:.2f} s"
    yield Row("Against our prefill on generating adapters", ours / prefill, "times as long", at_most=1.1, remark=remark)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))

"""Speed with speculation over speed without, on a CPU, with the demo's model and its `json` adapter.

No measured prompt has been asked of its adapter before. All times include the prefill. The questions and passages
beside this file are model-written. If scripts/build_llama_cpp.sh has built llama.cpp, it quotes the same passages.
"""

import csv
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.llama_server import PEER, LlamaServer
from benchmarks.report import OUT, Row, finish, seconds
from benchmarks.workloads import Request
from testkit.engine import Answer, LocalEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
ADAPTERS = 16
EARLIER_QUESTIONS = 50
TASKS = ("Repeat this text word for word.", "Correct any spelling mistakes in this text.")
PEER_METHODS = ("ngram-simple", "ngram-map-k", "ngram-mod")


class Timed(NamedTuple):
    without: float
    drafting: float
    answers: list[Answer]


class Pair:
    """Two engines that differ only in speculation, and take turns to go first."""

    def __init__(self, model: str) -> None:
        self.plain, self.drafting = self._engines = [
            LocalEngine(model, host_cache_size=256 << 20, overlap=False, speculation=on) for on in (False, True)
        ]
        for engine in self._engines:
            for number in range(ADAPTERS):
                engine.add(number, EXAMPLES / "adapters/json")

    def time(self, batch: Sequence[Request], **sampling: Any) -> Timed:
        self._engines = self._engines[::-1]
        answers, times = {}, {}
        for engine in self._engines:
            answers[engine] = submit(engine, batch, **sampling)
            times[engine] = seconds(engine.run)
        same = [one.tokens == other.tokens for one, other in zip(*answers.values(), strict=True)]
        assert sum(same) >= 0.9 * len(same), "only a near tie may change an answer"
        return Timed(times[self.plain], times[self.drafting], answers[self.drafting])


def submit(engine: LocalEngine, batch: Sequence[Request], **sampling: Any) -> list[Answer]:
    return [
        engine.submit(prompt, adapter, max_tokens, seed=hash(tuple(prompt)), **sampling)
        for adapter, prompt, max_tokens in batch
    ]


def row(what: str, rounds: Sequence[Timed], target: float) -> Row:
    without, drafting, batches = zip(*rounds, strict=True)
    answers = [answer for batch in batches for answer in batch]
    tokens = sum(len(answer.tokens) for answer in answers)
    accepted, drafted = sum(answer.accepted for answer in answers), sum(answer.drafted for answer in answers)
    remark = f"{tokens / sum(drafting):.0f} against {tokens / sum(without):.0f} tokens/s; "
    remark += f"{accepted:,} of {drafted:,} drafts accepted, in {tokens:,} tokens"
    ratio = statistics.median(one.without / one.drafting for one in rounds)
    return Row(what, ratio, "times as fast", at_least=target, remark=f"median of {len(rounds)}; {remark}")


def peer_row(model: Path, tokenizer: Any, quoted: Sequence[Answer]) -> Row:
    """Each of llama.cpp's methods runs with its default settings, and writes as many tokens as we did."""
    from benchmarks.gguf_files import Converter

    OUT.mkdir(parents=True, exist_ok=True)
    weights = Converter(model).write_base((OUT / "speculation.gguf").absolute())
    requests = [Request(None, answer.prompt, len(answer.tokens)) for answer in quoted]
    times = {}
    for method in ("none", *PEER_METHODS):
        with closing(LlamaServer(weights, [], tokenizer.backend_tokenizer, ["--spec-type", method])) as server:
            server.start()
            times[method] = [seconds(partial(server.ask, request)) for request in requests]
    ratios = {name: statistics.median(map(float.__truediv__, times["none"], times[name])) for name in PEER_METHODS}
    best = max(ratios, key=ratios.__getitem__)
    tokens = sum(request.max_tokens for request in requests)
    remark = f"{best}; {tokens / sum(times[best]):.0f} against {tokens / sum(times['none']):.0f} tokens/s"
    return Row("The same in llama.cpp, with its best n-gram method", ratios[best], "times as fast", remark=remark)


def rows() -> Iterator[Row]:
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(model)
    until_end = {"stop_token_ids": frozenset([tokenizer.eos_token_id])}
    pair = Pair(model)

    def ask(adapter: int | None, question: str, max_tokens: int = 64) -> Request:
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        return Request(adapter, ids, max_tokens)

    with open(EXAMPLES / "questions.tsv", newline="") as file:
        known = [line["question"] for line in csv.DictReader(file, delimiter="\t")]
    for number in range(EARLIER_QUESTIONS):
        batch = [ask(adapter, known[(number * 7 + adapter) % len(known)]) for adapter in range(ADAPTERS)]
        if number < 4:  # so that both engines have recorded their steps
            pair.time(batch, **until_end)
        else:
            submit(pair.drafting, batch, **until_end)
            pair.drafting.run()
    unseen = (HERE / "questions.txt").read_text().splitlines()

    passages = (HERE / "passages.txt").read_text().splitlines()
    quoting = [ask(None, f"{TASKS[number % 2]}\n\n{passage}", 120) for number, passage in enumerate(passages)]
    rounds = [pair.time([request], cache_salt=str(number), **until_end) for number, request in enumerate(quoting)]
    yield row("Quoting or editing the prompt, 1 request", rounds, 2)
    if PEER.exists():
        yield peer_row(Path(model), tokenizer, [one.answers[0] for one in rounds])

    rounds = [pair.time([ask(0, question)], **until_end) for question in unseen[::2]]
    yield row(f"The `json` adapter after {EARLIER_QUESTIONS} other questions", rounds, 1.5)

    unseen_by = [unseen[1::2]] + [unseen[adapter * 3 :] + unseen[: adapter * 3] for adapter in range(1, ADAPTERS)]
    batches = [[ask(adapter, own[number * 2]) for adapter, own in enumerate(unseen_by)] for number in range(12)]
    yield row("16 requests on 16 such adapters", [pair.time(batch, **until_end) for batch in batches], 1.1)

    for size, length in ((1, 64), (16, 24), (64, 12)):
        stories = [[ask(None, f"Write story {number}.{n}.", length) for n in range(size)] for number in range(11)]
        rounds = [pair.time(batch, temperature=1.3, cache_salt="stories") for batch in stories]
        yield row(f"Unpredictable text, {size} at once", rounds, 0.97)


if __name__ == "__main__":
    finish(rows())

"""What JSON schemas cost a step of 64 requests, of which 32 have one.

llguidance and its masks are real, over a made-up vocabulary of Llama 3's size. Without a GPU the device computes
nothing, takes as long as an H100 at the targets, and draws answers that were found beforehand.
"""

import gc
import json
import random
import string
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from llguidance import LLTokenizer
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from benchmarks.idle import paced_runtime
from benchmarks.report import Row, finish
from benchmarks.workloads import REFERENCE, Setup, start_engine, without_gpu
from gpu_executor.core.constraints.compiler import GrammarCompiler
from gpu_executor.core.runner import startup
from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.front.structure.compiling import make_grammar
from gpu_executor.front.structure.grammar import for_constraint
from gpu_executor.protocol import Constraint
from testkit.engine import LocalEngine
from testkit.shapes import write_config

RUNNING = 64
CONSTRAINED = 32
ANSWER_TOKENS = 300
RUNS = 3
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "member", "guest"]},
        "note": {"type": "string", "maxLength": 100},
    },
    "required": ["name", "age", "role", "note"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": ANSWER_TOKENS}
GRAMMAR = make_grammar(for_constraint("json_schema", json.dumps(SCHEMA), None, "", {}.get))
# How often an answer takes a quotation mark where it may. Without that, every string runs into its maxLength.
CLOSING_CHANCES = {"strings of a few words": 0.25, "every string as long as allowed": 0.0}


def made_up_tokenizer(size: int) -> str:
    """Words, of which every other follows a space, and a few runs of punctuation."""
    chance = random.Random(0)
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(tokens) < size - 1:
        alphabet = string.punctuation if chance.random() < 0.03 else string.ascii_lowercase
        tokens[chance.choice(["", "Ġ"]) + "".join(chance.choices(alphabet, k=chance.randint(2, 9)))] = None
    tokenizer = Tokenizer(BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer.to_str()


def random_answers(tokenizer_json: str, closing_chance: float) -> list[list[int]]:
    tokenizer = LLTokenizer(tokenizer_json)
    constraints = GrammarCompiler(tokenizer_json, tokenizer.vocab_size)
    (quote,) = tokenizer.tokenize_str('"')
    chance = random.Random(0)
    answers: list[list[int]] = [[] for _ in range(CONSTRAINED)]
    for answer in answers:
        matcher = constraints.matcher(Constraint(GRAMMAR), frozenset())
        while len(answer) < ANSWER_TOKENS:
            allowed = np.unpackbits(constraints.masks([0], [matcher]).bits.view(np.uint8), bitorder="little")
            closes = allowed[quote] and chance.random() < closing_chance
            answer.append(quote if closes else int(chance.choice(allowed.nonzero()[0])))
            matcher.consume(answer[-1])
    return answers


def script(engine: LocalEngine, answers: list[list[int]], prompt_length: int) -> None:
    """Makes the device that computes nothing sample these answers. A request's seed says which."""
    device = engine.runner
    sample = device.sample

    def scripted_sample(forwarded, masks=None):
        launched = sample(forwarded, masks)

        def result():
            found = launched.result()
            for chunk in forwarded.step.chunks:
                if masks and chunk.row in masks.rows:
                    sampled = chunk.position + len(chunk.ids) - prompt_length
                    found.tokens[chunk.row] = [(answers[chunk.sampling.seed][sampled], 0.0)]
            return found

        return SimpleNamespace(replayed=True, done=launched.done, result=result)

    device.sample = scripted_sample


def step_ms(engine: LocalEngine, setup: Setup, constrained: int) -> tuple[float, float]:
    """The mean time of a decode step, and the host's processor time within it."""
    answers = [
        engine.submit(prompt, None, length, seed=n, constraint=Constraint(GRAMMAR) if n < constrained else None)
        for n, (_, prompt, length) in enumerate(setup.batch(RUNNING, 0, ANSWER_TOKENS))
    ]
    while not all(answer.tokens for answer in answers):
        engine.turn()
    gc.freeze()  # as the engine's process does
    steps = engine.engine.counters.steps
    began = time.perf_counter()
    host_began = time.process_time()
    while not any(answer.reason for answer in answers):
        engine.turn()
    steps = engine.engine.counters.steps - steps
    times = (time.perf_counter() - began) / steps * 1e3, (time.process_time() - host_began) / steps * 1e3
    gc.unfreeze()
    engine.run()
    assert all(answer.reason == "length" for answer in answers), [answer.error for answer in answers]
    return times


def rows(folder: Path) -> Iterator[Row]:
    has_gpu = find_hardware("auto").gpu
    setup = REFERENCE if has_gpu else without_gpu()
    tokenizer_json = made_up_tokenizer(setup.config["vocab_size"])
    with mock.patch.object(startup, "start_runtime", startup.start_runtime if has_gpu else paced_runtime):
        engine = start_engine(write_config(folder, setup.config), setup, tokenizer_json=tokenizer_json)
    if has_gpu:
        yield from compare(engine, setup, "random answers")
        return
    answers: list[list[int]] = []
    script(engine, answers, setup.prompt)
    for name, closing_chance in CLOSING_CHANCES.items():
        answers[:] = random_answers(tokenizer_json, closing_chance)
        yield from compare(engine, setup, name)


def compare(engine: LocalEngine, setup: Setup, name: str) -> Iterator[Row]:
    runs = [[step_ms(engine, setup, count) for count in (0, CONSTRAINED)] for _ in range(RUNS)]
    (free, free_host), (masked, masked_host) = np.median(runs, 0)
    remark = f"{masked:.2f} ms against {free:.2f}"
    yield Row(f"What 32 schemas add to a step, {name}", (masked / free - 1) * 100, "%", 5, remark=remark)
    if not engine.runtime.hardware.gpu:  # there the host spins while it waits
        yield Row("The host's further processor time, beside the forward pass", masked_host - free_host, "ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))

"""What quantising costs on SmolLM2-135M-Instruct with the demo's adapters: mean KL from transformers + PEFT in fp32.

The text is each adapter's own greedy answers to questions that it was not trained on. The engine scores every token of
the vocabulary. On a CPU the torch fallbacks round as the FP8 kernels do; on a GPU the rest of the model is bf16.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.report import Row, finish
from loradock.settings import GIB
from testkit.engine import LocalEngine
from testkit.models import Reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = {name: Path(__file__).parents[1] / "examples/adapters" / name for name in ("json", "pirate", "shouting")}
# --quantization, --kv-cache-dtype, and the kinds of adapter.
CASES = [
    ("none", "auto", ("16-bit", "FP8", "no")),
    ("fp8", "auto", ("16-bit", "FP8")),
    ("none", "fp8", ("16-bit",)),
    ("fp8", "fp8", ("FP8",)),
    ("nf4", "auto", ("16-bit",)),
    ("int8", "auto", ("16-bit",)),
]
QUESTIONS = [
    "What do owls eat?",
    "Who wrote Hamlet?",
    "How does a compass work?",
    "Why do onions make people cry?",
    "What is a prime number?",
    "Give me a tip for learning to juggle.",
    "Where do penguins live?",
    "What is glass made of?",
]


def engine_logprobs(engine: LocalEngine, adapter: object, ids: list[int]) -> torch.Tensor:
    """The distribution after each token but the last. It is taken from the head as the prompt is scored."""
    decoder, found = engine.runner._decoder, []

    def logits(hidden: torch.Tensor, *args: torch.Tensor) -> None:
        type(decoder).logits(decoder, hidden, *args)
        found.append(args[-1][:, : engine.runtime.model.vocab_size].float().log_softmax(-1).cpu())

    decoder.logits = logits
    assert engine.generate(ids, adapter, 1, prompt_logprobs=True).reason == "length"
    del decoder.logits
    return torch.cat(found[1:])  # the first is the row that is drawn from


def rows() -> Iterator[Row]:
    tokenizer, texts = AutoTokenizer.from_pretrained(MODEL), []
    for name, folder in ADAPTERS.items():
        reference = Reference(MODEL, folder)
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            ids = reference.model.generate(**prompt, max_new_tokens=48, do_sample=False)[0].tolist()
            texts.append((name, ids, reference.logprobs(ids[:-1])[prompt["input_ids"].shape[1] - 1 :]))

    cases = [(*case, "auto") for case in CASES if case[0] != "int8" or not torch.cuda.is_available()]
    if not torch.cuda.is_available():  # by default, a CPU rounds the inputs of these
        cases += [(*case, "float32") for case in CASES if case[0] in ("nf4", "int8")]
    for quantization, kv_cache, kinds, dtype in cases:
        sizes = {"pool_size": GIB, "kv_cache_size": GIB}
        engine = LocalEngine(
            MODEL,
            device="auto",
            dtype=dtype,
            self_check=True,
            quantization=quantization,
            kv_cache_dtype=kv_cache,
            **sizes,
        )
        for name, folder in ADAPTERS.items():
            engine.add((name, "16-bit"), folder)
            engine.add((name, "FP8"), folder, fp8=True)
        for kind in kinds:
            divergences, same = [], []
            for name, ids, exact in texts:
                found = engine_logprobs(engine, None if kind == "no" else (name, kind), ids)[-len(exact) :]
                divergences.append((exact.exp() * (exact - found)).sum(1))
                same.append(exact.argmax(1) == found.argmax(1))
            agreement = torch.cat(same)
            base = engine.runtime.dtype if quantization == "none" else quantization.upper()
            limit = 1e-4 if (base, kv_cache, kind) == ("float32", "auto", "FP8") else None
            remark = f"the same first choice for {agreement.float().mean():.1%} of {len(agreement)} tokens"
            what = f"{base} base, {kind} adapter" + ", FP8 KV cache" * (kv_cache == "fp8")
            what += ", fp32 inputs" * (dtype == "float32")
            yield Row(what, float(torch.cat(divergences).mean()), "KL", limit, remark=remark)
        engine.close()


if __name__ == "__main__":
    finish(rows())

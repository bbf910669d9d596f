"""The digests and the answers of the made-up adapters."""

from adapter_store.validation import PackOptions, pack
from testkit.engine import LocalEngine
from tests.released import made_up

# With the tokens whose rows adapters replace, and longer than a KV page and than Mistral's window.
PROMPT = [*made_up.TRAINED_TOKENS, *range(40, 66), 5]
ANSWER_TOKENS = 6
SAMPLED_TOKENS = 12
DECIMALS = 5

_FORMS = {"": {}, " --fp8": {"fp8": True, "pad": True}}
_PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
_SAMPLINGS = {
    "temperature": {"temperature": 0.8, "seed": 1},
    "top-k": {"temperature": 1.0, "top_k": 5, "seed": 2},
    "top-p": {"temperature": 1.2, "top_p": 0.4, "seed": 3},
    "min-p": {"temperature": 1.0, "min_p": 0.4, "seed": 4},
    # Random weights seldom repeat a token. Penalties that favour repeats show within a few tokens.
    "repetition penalty": {"temperature": 1.0, "repetition_penalty": 0.6, "seed": 5},
    "presence penalty": {"temperature": 0.5, "presence_penalty": -1.5, "seed": 6},
    "frequency penalty": {"temperature": 0.5, "frequency_penalty": -0.8, "seed": 7},
    "greedy penalties": _PENALTIES,
    "everything": {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "seed": 2**63 - 1, **_PENALTIES},
}
_FP8_ANSWERS = ("bf16", "vocabulary-lora", "experts-stacked")


def digests(name, folder):
    base = made_up.BASES[name]
    model = made_up.write_model(folder / "model", base)
    facts = {}
    for kind, adapter in made_up.adapters(base).items():
        files = adapter.write(folder / kind)
        for form, options in _FORMS.items():
            verdict = pack(files, str(model), folder / "packed", PackOptions(**options))
            facts[f"{name} {kind}{form}"] = verdict.digest
    return facts


def answers(name, folder):
    """From one batch, in fp32 on the CPU."""
    base = made_up.BASES[name]
    model = made_up.write_model(folder / "model", base)
    engine = LocalEngine(model, pool_size=16 << 20, kv_cache_size=16 << 20)
    running = {"base": engine.submit(PROMPT, None, ANSWER_TOKENS, prompt_logprobs=True)}
    for kind, adapter in made_up.adapters(base).items():
        adapter.write(folder / kind)
        for form in _FORMS if kind in _FP8_ANSWERS else [""]:
            engine.add(kind + form, folder / kind, **_FORMS[form])
            running[kind + form] = engine.submit(PROMPT, kind + form, ANSWER_TOKENS)
    for title, sampling in _SAMPLINGS.items():
        running[f"bf16 with {title}"] = engine.submit(PROMPT, "bf16", SAMPLED_TOKENS, **sampling)
    engine.run()

    facts = {f"{name} prompt": scored(PROMPT[1:], running["base"].prompt_logprobs)}
    for title, answer in running.items():
        assert answer.error is None, f"{title}: {answer.error}"
        facts[f"{name} {title}"] = scored(answer.tokens, answer.logprobs)
    return facts


def scored(tokens, logprobs):
    return {"tokens": list(tokens), "logprobs": [round(logprob, DECIMALS) for logprob in logprobs]}

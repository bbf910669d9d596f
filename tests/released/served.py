"""The answers that only a running server gives, because its front adds to a request."""

from contextlib import contextmanager

from testkit.stack import Serve
from tests.released import made_up
from tests.released.numerics import PROMPT, scored


@contextmanager
def serve(folder):
    """Yields a client of a server that has the adapter `a`."""
    base = made_up.BASES["llama"]
    model = made_up.write_model(folder / "model", base)
    made_up.write_tokenizer(model)
    made_up.adapters(base)["bf16"].write(folder / "adapter")
    with Serve(model, dtype="float32") as server, server.client() as client:
        client.upload("a", folder / "adapter")
        yield client


def answers(client):
    """The front tokenises, fills in defaults, and gives each of `n` samples a seed of its own."""
    requests = {
        "text": ("Where is Paris?", {"temperature": 0}),
        "chat": ([{"role": "user", "content": "Where is Paris?"}], {"temperature": 0}),
        "defaults": (PROMPT, {"seed": 7}),
        "samples": (PROMPT, {"seed": 7, "n": 3, "temperature": 0.9, "top_p": 0.8, "repetition_penalty": 1.2}),
    }
    facts = {}
    for title, (prompt, options) in requests.items():
        answer = client.generate(prompt, adapter="a", max_tokens=8, **options)
        for choice in answer.choices:
            facts[f"{title} {choice.index}"] = scored(choice.token_ids, choice.logprobs) | {
                "text": choice.text,
                "finish_reason": choice.finish_reason,
                "prompt_tokens": answer.usage.prompt_tokens,
            }
    return facts

"""Load a trainer's folder with transformers and PEFT, or upload it as it is, and get the same answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.models import make_model
from testkit.stack import Serve, eventually
from tests.support.trained import RECIPES, TrainedReference, train

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is 12 + 30? <think>"}]
MAX_TOKENS = 12


def check_recipes(recipes, base, tmp_path, **sizes):
    folders = {recipe: train(recipe, base, tmp_path) for recipe in recipes}
    with Serve(base, dtype="float32", **sizes) as server, server.client() as client:

        def ask(recipe, **options):
            return client.generate(CHAT, adapter=recipe, max_tokens=MAX_TOKENS, temperature=0, **options)

        for recipe, folder in folders.items():
            client.upload(recipe, folder)
            client.pin(recipe)
        with ThreadPoolExecutor(len(recipes)) as threads:
            with server.engine_frozen():  # so that they meet in one batch
                pending = {recipe: threads.submit(ask, recipe) for recipe in recipes}
                eventually(lambda: server.metrics()["loradock_open_requests"] == len(recipes))
            answers = {recipe: answer.result() for recipe, answer in pending.items()}
        prompts = {recipe: client.tokenize(CHAT, adapter=recipe).token_ids for recipe in recipes}
        for recipe, answer in answers.items():
            reference = TrainedReference(base, folders[recipe])
            tokenizer = reference.tokenizer
            prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
            assert list(prompts[recipe]) == prompt, recipe
            reference.assert_greedy(prompt, answer.token_ids, answer.logprobs)
            assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True), recipe
            ended = ask(recipe, logit_bias={tokenizer.eos_token_id: 100})
            assert (ended.token_ids, ended.finish_reason) == ((tokenizer.eos_token_id,), "stop"), recipe
    assert prompts["cloned_template"] != prompts["eos_token"] != prompts["trainable_tokens"]


def test_trls_folders_on_a_tiny_model(tmp_path):
    base = make_model(tmp_path / "base", vocab_size=258)
    check_recipes(["eos_token", "cloned_template", "trainable_tokens"], str(base), tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_trls_folders_on_a_published_model(tmp_path):
    check_recipes(RECIPES, SMOLLM, tmp_path, pool_size="2GiB", host_cache_size="1GiB")

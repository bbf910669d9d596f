"""LangChain's embeddings, unchanged, against transformers with PEFT."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from testkit.clients import Gateway
from testkit.heads import HeadReference, make_head_adapter
from testkit.stack import Serve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("environment")]

PROGRAM = Path(__file__).parent / "programs/embed_with_langchain.py"
TEXTS = ["Where is my parcel?", "I was charged twice."]  # model-written


def test_langchain_gets_the_adapters_vectors(run, tiny_llama, tmp_path):
    folder = make_head_adapter(tmp_path / "search", tiny_llama, "FEATURE_EXTRACTION")
    with Serve(tiny_llama, dtype="float32") as server, Gateway(server.address) as gateway, server.client() as client:
        client.upload("search", folder, pooling="last")
        found = json.loads(run("python", PROGRAM, f"{gateway.url}/v1", "search", *TEXTS))
    reference, tokenizer = HeadReference(tiny_llama, folder), AutoTokenizer.from_pretrained(tiny_llama)
    expected = np.array([reference(tokenizer.encode(text))[-1] for text in TEXTS])
    expected /= np.linalg.norm(expected, axis=-1, keepdims=True)
    np.testing.assert_allclose([*found["documents"], found["query"]], [*expected, expected[0]], atol=1e-3)

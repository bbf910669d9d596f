"""Inputs for parsers, and the promise that each keeps: a result or a named refusal, within caps on time and memory.

Each test tries 50 seeded inputs, and 2,000 with `--hypothesis-profile long`.
"""

import copy
import json
import time
import tracemalloc
from contextlib import contextmanager

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from loradock.errors import Internal, LoradockError

MAX_SECONDS = 3.0  # of this thread's processor time, which other work on the machine does not use up
MAX_MEMORY = 64 << 20  # of Python's and numpy's allocations

# Shrinking inputs this large takes minutes, and they differ from a valid one in three places at most.
fuzz = settings(
    max_examples=settings().max_examples // 2,
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

_NESTED = "stands for deep nesting"  # which json.dumps could not write
_EDGES = [
    *(None, True, False, "", [], {}, [[]], [None], {"": None}, _NESTED),
    *(0, 1, -1, 2**31, 2**32, 10**8, 2**63, 2**64, 10**400, 0.5, 1e308, float("inf"), float("nan")),
    *("\ud800", "\0", "\x1b[2J\n", "../..", "9" * 5000, "a" * 100_000, [0] * 5000, [2**62] * 20_000),
]
texts = st.text(st.characters(), max_size=12)
values = st.sampled_from(_EDGES) | st.recursive(
    st.sampled_from(_EDGES) | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


@contextmanager
def result_or_refusal(refusal=LoradockError):
    """Swallows the refusal. Any other error fails the test."""
    began = time.thread_time()
    tracemalloc.start()
    try:
        yield
    except refusal as error:
        assert str(error) and not isinstance(error, Internal)
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < MAX_MEMORY
    assert time.thread_time() - began < MAX_SECONDS


def dumps(document, depth=100_000):
    return json.dumps(document).replace(f'"{_NESTED}"', "[" * depth + "]" * depth).encode()


@st.composite
def changed(draw, document):
    """A valid JSON document in which up to three values, at any depth, are replaced, removed, swapped or added."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        places = list(_kv_indices(document))
        if not places:
            break
        parent, key = draw(st.sampled_from(places))
        match draw(st.sampled_from(["replace", "replace", "replace", "remove", "swap", "add"])):
            case "remove":
                del parent[key]
            case "swap":
                other, other_key = draw(st.sampled_from(places))
                parent[key] = copy.deepcopy(other[other_key])
            case "add" if isinstance(parent, dict):
                parent[draw(texts)] = copy.deepcopy(draw(values))
            case _:
                parent[key] = copy.deepcopy(draw(values))
    return document


@st.composite
def damaged(draw, valid):
    """Valid bytes or text, with a part cut out and something else put in."""
    start = draw(st.integers(0, len(valid)))
    end = start + draw(st.sampled_from([0, 1, 8, len(valid)]))
    filler = draw(st.binary(max_size=8) if isinstance(valid, bytes) else texts | st.sampled_from("@/:=!.0a\n"))
    return valid[:start] + filler * draw(st.sampled_from([1, 1, 1, 5000])) + valid[end:]


def json_files(document):
    return changed(document).map(dumps) | damaged(dumps(document)) | values.map(dumps)


def _kv_indices(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(min(len(node), 8)):
            yield node, key
            yield from _kv_indices(node[key])

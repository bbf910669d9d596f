"""One long context is split among many programs, within the tables that a graph has room for."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.core.runner.kv_splits import split_contexts
from loradock_kernels import tuning


def tiles_of(requests):
    """Each request is (tokens cached before, new tokens), and fits one tile."""
    tiles = []
    first = 0
    for old, new in requests:
        tiles += (0, first, new, old)
        first += new
    return tiles


def test_one_long_context_among_31_short_ones_is_cut_and_they_are_not():
    kv_splits, token_splits = split_contexts(
        tiles_of([(600, 1)] * 31 + [(32767, 1)]), tuning.attention(True, 32, 8, 256)
    )
    assert token_splits[1::2] == [0] * 31 + [20]
    assert kv_splits == [field for split in range(1, 20) for field in (31, split)]


def test_a_full_batch_of_equal_contexts_is_not_cut():
    assert split_contexts(tiles_of([(600, 1)] * 32), tuning.attention(True, 32, 8, 256)) == ([], [])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 300) | st.integers(0, 131072), st.integers(1, 2)), min_size=1, max_size=70),
    st.sampled_from([1, 2, 8, 32]),
)
def test_splits_are_even_and_fit_their_tables(requests, kv_heads):
    attention = tuning.attention(False, 32, kv_heads, 256)
    kv_splits, token_splits = split_contexts(tiles_of(requests), attention)
    further = list(zip(kv_splits[::2], kv_splits[1::2], strict=True))
    assert len(further) <= attention.kv_splits
    token_splits = token_splits or [0, 0] * sum(new for _, new in requests)
    even_length = sum(map(sum, requests)) / attention.kv_splits
    token = 0
    partials = 0
    for tile, (old, new) in enumerate(requests):
        count = token_splits[2 * token + 1]
        assert [split for owner, split in further if owner == tile] == list(range(1, count))
        assert (old + new) / max(count, 1) <= even_length + attention.block_n
        for _ in range(new):
            assert token_splits[2 * token : 2 * token + 2] == [partials if count else 0, count]
            partials += count
            token += 1
    assert partials <= 2 * attention.kv_splits * attention.tile

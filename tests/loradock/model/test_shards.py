"""The ranks' shards cover a model exactly, or the split is refused with the counts that would do."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model.shards import shard_of
from testkit.shapes import GEMMA4_31B, GPT_OSS_20B, LLAMA_8B, QWEN3_5_27B, TINY


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 700), st.integers(1, 12))
def test_shards_cover_each_column_once_and_each_query_head_meets_its_own_keys(kv_heads, group, width, ranks):
    heads = {"num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads, "head_dim": 2}
    model = describe(TINY | heads | {"intermediate_size": width})
    try:
        shards = [shard_of(model, rank, ranks) for rank in range(ranks)]
    except FailedPrecondition as refusal:
        counts = [int(count) for count in refusal.message.rpartition(":")[2].rstrip(".").split(",")]
        assert ranks not in counts and all(shard_of(model, 0, count).ranks == count for count in counts)
        return
    if ranks == 1:
        assert shards == [model]
        return
    for name, module in model.modules.items():
        own = [shard.modules[name].inputs or shard.modules[name].outputs for shard in shards]
        if module.kind == "norm":
            assert own == [None] * ranks
            continue
        whole = module.in_features if shards[0].modules[name].inputs else module.out_features
        copies = max(ranks // kv_heads, 1) if name.endswith(("k_proj", "v_proj")) else 1
        assert Counter(column for columns in own for column in columns) == dict.fromkeys(range(whole), copies)
        assert len(own[0]) == max(map(len, own))
    for shard in shards:
        q, k, _ = shard.attentions[0].qkv.parts
        assert {column // 2 // group for column in q.outputs} == {column // 2 for column in k.outputs}
        assert q.outputs == shard.attentions[0].output.parts[0].inputs


@pytest.mark.parametrize(
    ("config", "ranks", "message"),
    [
        (LLAMA_8B, 3, "32 attention heads on 8 KV heads. These counts can: 1, 2, 4, 8, 16, 32."),
        (LLAMA_8B | {"num_attention_heads": 28, "num_key_value_heads": 4}, 8, "These counts can: 1, 2, 4, 28."),
        (QWEN3_5_27B, 12, "16 DeltaNet key heads. These counts can: 1, 2, 4, 8."),
    ],
)
def test_a_split_that_cannot_be_is_refused_with_those_that_can(config, ranks, message):
    with pytest.raises(FailedPrecondition, match=f"--tensor-parallel {ranks} cannot split .*{message}"):
        shard_of(describe(config), 0, ranks)


@pytest.mark.parametrize("config", [GPT_OSS_20B, GEMMA4_31B])
def test_published_widths_are_cut_where_the_quantised_kernels_can_take_them(config):
    shards = [shard_of(describe(config), rank, 8) for rank in range(8)]
    assert all(matrix.shape[-1] % 32 == 0 for shard in shards for matrix in shard.matrices.values())

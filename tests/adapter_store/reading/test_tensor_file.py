import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from adapter_store.reading.findings import Refusal
from adapter_store.reading.tensors import TensorFile
from adapter_store.validation import PackOptions, pack
from loradock.errors import InvalidArgument
from loradock.formats.packed import read_packed

Q = "model.layers.0.self_attn.q_proj"
GOOD = save({f"{Q}.lora_A.weight": np.ones((1, 64), np.float16), f"{Q}.lora_B.weight": np.ones((64, 1), np.float16)})


def with_header(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def spec(start, end, shape=(1,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


BROKEN = {
    "cut in the data": GOOD[:-1],
    "cut in the header": GOOD[:40],
    "trailing bytes": GOOD + b"\0",
    "overlap": with_header({"a": spec(0, 4), "b": spec(0, 4)}, bytes(4)),
    "gap": with_header({"a": spec(4, 8)}, bytes(8)),
    "wrong size": with_header({"a": spec(0, 4, (2,))}, bytes(4)),
    "negative size": with_header({"a": spec(0, 4, (-1, -1))}, bytes(4)),
    "duplicate key": with_header(f'{{"a": {json.dumps(spec(0, 4))}, "a": {json.dumps(spec(0, 4))}}}', bytes(4)),
    "deep header": with_header("[" * 5000),
    "web page": b"<!DOCTYPE html><html>Not found</html>",
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file_is_refused(name, tmp_path):
    (tmp_path / "file").write_bytes(BROKEN[name])
    with pytest.raises(Refusal) as caught:
        TensorFile(tmp_path / "file", 1 << 20, 100)
    assert caught.value.problem.reason == "BAD_FILE"


def test_views_that_span_a_large_tensor_are_read_whole(tmp_path):
    values = np.arange(12_000_000, dtype=np.float32).reshape(-1, 24)
    (tmp_path / "file").write_bytes(save({"x": values}))
    file = TensorFile(tmp_path / "file", 1 << 20, 100)
    assert np.array_equal(np.concatenate([*file.blocks(file.tensors["x"].values.T[1::3])]), values.T[1::3])
    assert file.absmax(file.tensors["x"]) == values.max()


def _mutated(edits):
    data = bytearray(GOOD)
    for position, byte in edits:
        data[position] = byte
    return bytes(data)


_specs = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "F16", "F8_E4M3", "I32", "", 4]),
        "shape": st.lists(st.sampled_from([0, 1, 2, 64, -1, 2**62, 2**70, 1.0, None]), max_size=3),
        "data_offsets": st.lists(st.sampled_from([0, 128, 256, -1, "0"]), min_size=1, max_size=3),
    }
)
_files = st.one_of(
    st.binary(max_size=64),
    st.lists(st.tuples(st.integers(0, len(GOOD) - 1), st.sampled_from(b'0126",[\x00\x7c\xff')), max_size=3).map(
        _mutated
    ),
    st.dictionaries(st.sampled_from([f"{Q}.lora_A.weight", f"{Q}.lora_B.weight", "\ud800", ""]), _specs).map(
        lambda header: with_header(header, bytes(256))
    ),
)


def test_any_bytes_get_a_verdict(tiny_llama, tmp_path):
    files = {name: tmp_path / name for name in ("adapter_config.json", "adapter_model.safetensors")}
    files["adapter_config.json"].write_text('{"peft_type": "LORA", "r": 1}')

    @settings(derandomize=True, deadline=None, database=None, max_examples=400)
    @given(_files, st.booleans())
    def check(data, fp8):
        files["adapter_model.safetensors"].write_bytes(data)
        with suppress(InvalidArgument):
            pack(files, str(tiny_llama), tmp_path / "packed", PackOptions(fp8=fp8))
            tensors = read_packed((tmp_path / "packed").read_bytes()).tensors.values()
            assert all(np.isfinite(tensor.astype(np.float32)).all() for tensor in tensors)

    check()

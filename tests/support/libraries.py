"""Stand-ins for the library kernels that only a GPU has. They keep the libraries' rules for shapes and strides."""

from contextlib import contextmanager
from unittest import mock

import torch

_SCALED_MM = torch._scaled_mm


def cudnn_attention(query, key, value, bias, wants_sums, *, scale):
    """All are [1, heads, tokens, head_dim]. Returns the result, and the logarithms of the sums as a column."""
    assert bias is None and wants_sums and query.itemsize == 2 and query.dtype == key.dtype == value.dtype
    assert all(tensor.stride(3) == 1 and tensor.shape[3] % 8 == 0 for tensor in (query, key, value))
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.float() @ key.mT * scale
    return (scores.softmax(3) @ value).to(query.dtype), scores.logsumexp(3, keepdim=True)


def scaled_mm(a, b, a_scales, b_scales, out_dtype):
    """With one scale for each 128 columns of each row of `a`, and for each 128 rows of each column of `b`."""
    if a_scales.ndim == 0:
        return _SCALED_MM(a, b, a_scales, b_scales, out_dtype=out_dtype)
    (rows, depth), width = a.shape, b.shape[1]
    assert a.stride() == (depth, 1) and b.stride() == (1, depth) and rows % 4 == 0 == width % 16
    assert (a_scales.shape, a_scales.stride()) == ((rows, depth // 128), (1, rows))
    assert (b_scales.shape, b_scales.stride()) == ((depth // 128, width), (width, 1))
    left = a.float() * a_scales.repeat_interleave(128, 1)
    return (left @ (b.float() * b_scales.repeat_interleave(128, 0))).to(out_dtype)


@contextmanager
def stand_in_libraries():
    """torch has `grouped_mm` for a CPU itself."""
    with (
        mock.patch.object(torch.ops.aten, "_scaled_dot_product_cudnn_attention", cudnn_attention),
        mock.patch.object(torch, "_scaled_mm", scaled_mm),
    ):
        yield

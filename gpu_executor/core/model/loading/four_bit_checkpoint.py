"""Reads the tensors in which each 4-bit format keeps a matrix. Which modules are quantised, only they can tell."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gpu_executor.core.model.loading.checkpoint import Checkpoint
from gpu_executor.core.model.loading.nf4 import blockwise
from gpu_executor.core.model.loading.quantization import FourBit, Packing
from gpu_executor.core.model.loading.stored_codes import StoredCodes, Unpacker
from loradock.errors import FailedPrecondition
from loradock_kernels.code_tables import E2M1, INT4, NF4
from loradock_kernels.matmul import Matrices

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BYTES = (torch.uint8,)
_WORDS = (torch.int32,)
_INDICES = (torch.int32, torch.int64)
_E4M3 = (torch.float8_e4m3fn,)
_WORD_CODES = 8
_INT4_ZERO = 8  # the code that INT4 maps to 0
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight rows lies
_ONE_IN_EACH_CODE = 0x11111111
_E8M0_BIAS = 127
_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


class FourBitCheckpoint(Checkpoint):
    def __init__(self, paths: Sequence[Path], form: FourBit) -> None:
        super().__init__(paths, None)
        self._form = form
        self._marker, self._read = _READERS[form.packing]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self.has_codes(str(name))

    def has_codes(self, name: str) -> bool:
        return super().__contains__(_tensor_name(name, self._marker))

    def matrices(self, name: str, *shape: int) -> Matrices | StoredCodes:
        if not self.has_codes(name):
            return super().matrices(name, *shape)
        rows = math.prod(shape[:-1])
        columns = shape[-1]
        span = min(self._form.group or columns, columns)
        return self._read(_Module(self, name, rows, columns, span, math.prod(shape[:-2])))

    def finish(self, left_out: tuple[str, ...] = ()) -> None:
        # AutoGPTQ wrote a bias of zeros for each layer that has none.
        for name in [name for name in self._files if name.endswith(".bias")]:
            if not self._view(name, ()).any():
                self.skip(name)
        super().finish(left_out)


def _tensor_name(weight: str, part: str) -> str:
    """Returns the name of one of a quantised weight's tensors.

    A parameter that holds all experts stands where `weight` does, as in `experts.gate_up_proj_packed`.
    """
    if weight.endswith("weight"):
        return weight.removesuffix("weight") + part
    return weight + (part.removeprefix("weight") if part.startswith(("weight", "_")) else f"_{part}")


@dataclass(frozen=True)
class _Module:
    """The tensors of one quantised module, by the last parts of their names."""

    checkpoint: Checkpoint
    weight: str  # its name in an unquantised checkpoint
    rows: int  # of all its experts together
    columns: int
    span: int
    experts: int  # 1 for a single matrix

    @property
    def spans(self) -> int:
        return math.ceil(self.columns / self.span)

    def __contains__(self, name: str) -> bool:
        return _tensor_name(self.weight, name) in self.checkpoint

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shape: int) -> Tensor:
        return self.checkpoint.typed_tensor(_tensor_name(self.weight, name), dtypes, *shape)

    def take_rows(self, name: str, dtypes: Sequence[torch.dtype], width: int) -> Tensor:
        """Returns [rows, width]. Stacked experts may have a dimension of their own in front."""
        stored = self.take(name, dtypes)
        shapes = ([self.rows, width], [self.experts, self.rows // self.experts, width])
        if list(stored.shape) not in shapes:
            raise self.damaged(name, f"has the shape {list(stored.shape)} and not {shapes[self.experts > 1]}")
        return stored.flatten(0, -2)

    def skip(self, name: str) -> None:
        self.checkpoint.skip(_tensor_name(self.weight, name))

    def number(self, name: str) -> Tensor:
        """Returns [rows, 1], from one number for all rows or one for each expert."""
        stored = self.take(name, _FLOATS)
        if stored.numel() not in (1, self.experts):
            raise self.damaged(name, "is not a single number" + " for each expert" * (self.experts > 1))
        return stored.float().flatten().repeat_interleave(self.rows // stored.numel())[:, None]

    def order(self, name: str) -> Tensor | None:
        """Returns the order of the columns that makes each act-order group contiguous, or None if they all are."""
        if name not in self:
            return None
        groups = self.take(name, _INDICES, self.columns).long()
        in_order = torch.arange(self.columns) // self.span
        never_set = bool((groups == -1).all())
        if never_set or torch.equal(groups, in_order):
            return None
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, in_order):
            raise self.damaged(name, f"does not make groups of {self.span} columns")
        return order

    def damaged(self, name: str, problem: str) -> FailedPrecondition:
        return FailedPrecondition(
            f"{_tensor_name(self.weight, name)} {problem}, so the checkpoint does not match its config.json."
        )


def _nibbles(packed: Tensor) -> Tensor:
    """Unpacks each integer's codes from its low bits up, along the last dimension."""
    octets = packed.flatten().contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).view(*packed.shape[:-1], -1)


def _along_rows(packed: Tensor, columns: int) -> Unpacker:
    return lambda rows, device: _nibbles(packed[rows].to(device))[:, :columns]


def _words(codes: int) -> int:
    return math.ceil(codes / _WORD_CODES)


def _integers(
    module: _Module, codes: Unpacker, scales: Tensor, zero_codes: Tensor | None, order: Tensor | None
) -> StoredCodes:
    zeros = None
    if zero_codes is not None and (zero_codes != _INT4_ZERO).any():
        zeros = zero_codes.to(torch.int8) - _INT4_ZERO
    return StoredCodes(module.columns, codes, INT4, module.span, scales, zeros, order)


def _gptq(module: _Module, zero_offset: int) -> StoredCodes:
    packed = module.take("qweight", _WORDS, _words(module.columns), module.rows)
    scales = module.take("scales", _FLOATS, module.spans, module.rows)
    zeros = module.take("qzeros", _WORDS, module.spans, _words(module.rows))
    # Qwen3.5's own checkpoints are symmetric and hold plain eights, though their config stands for the first format.
    if (_nibbles(zeros) != _INT4_ZERO).any():
        zeros = zeros + zero_offset
    codes = _along_rows(packed.T, module.columns)
    return _integers(module, codes, scales.T, _nibbles(zeros).T[: module.rows], module.order("g_idx"))


def _gptq_v1(module: _Module) -> StoredCodes:
    """Reads GPTQ's first format, which took one from each zero point, in whole words: a 0 borrowed from the next."""
    return _gptq(module, _ONE_IN_EACH_CODE)


def _gptq_v2(module: _Module) -> StoredCodes:
    return _gptq(module, 0)


def _awq(module: _Module) -> StoredCodes:
    packed = module.take("qweight", _WORDS, module.columns, _words(module.rows))
    scales = module.take("scales", _FLOATS, module.spans, module.rows)
    zeros = module.take("qzeros", _WORDS, module.spans, _words(module.rows))

    def unpack(words: Tensor) -> Tensor:
        return _nibbles(words).unflatten(1, (-1, _WORD_CODES))[:, :, _AWQ_ORDER].flatten(1).T

    def codes(rows: slice, device: torch.device) -> Tensor:
        words = packed[:, _words(rows.start) : _words(rows.stop)]
        return unpack(words.to(device))[: rows.stop - rows.start]

    return _integers(module, codes, scales.T, unpack(zeros)[: module.rows], None)


def _compressed_int4(module: _Module) -> StoredCodes:
    packed = module.take_rows("weight_packed", _WORDS, _words(module.columns))
    scales = module.take_rows("weight_scale", _FLOATS, module.spans)
    module.skip("weight_shape")
    zeros = None
    if "weight_zero_point" in module:
        rows = module.rows // module.experts  # each expert's are packed by themselves
        stacked = (module.experts,) if module.experts > 1 else ()
        words = module.take("weight_zero_point", _WORDS, *stacked, _words(rows), module.spans)
        zeros = _nibbles(words.mT).mT[..., :rows, :].flatten(0, -2)
    return _integers(module, _along_rows(packed, module.columns), scales, zeros, module.order("weight_g_idx"))


def _floats(module: _Module, name: str, scales: Tensor) -> StoredCodes:
    packed = module.take_rows(name, _BYTES, math.ceil(module.columns / 2))
    module.skip("input_global_scale")  # activations are not quantised
    return StoredCodes(module.columns, _along_rows(packed, module.columns), E2M1, module.span, scales)


def _compressed_mxfp4(module: _Module) -> StoredCodes:
    exponents = module.take_rows("weight_scale", _BYTES, module.spans)
    return _floats(module, "weight_packed", torch.exp2(exponents.float() - _E8M0_BIAS))


def _mxfp4_blocks(module: _Module) -> StoredCodes:
    """Reads all experts at once: [experts, rows, spans] blocks of 16 bytes, and an exponent for each."""
    blocks = module.take("_blocks", _BYTES)
    if blocks.shape[-2:] != (module.spans, module.span // 2) or math.prod(blocks.shape[:-2]) != module.rows:
        raise module.damaged("_blocks", f"does not hold {module.rows} rows of {module.columns} codes")
    exponents = module.take("_scales", _BYTES, *blocks.shape[:-1]).view(module.rows, -1)
    codes = _along_rows(blocks.view(module.rows, -1), module.columns)
    return StoredCodes(module.columns, codes, E2M1, module.span, torch.exp2(exponents.float() - _E8M0_BIAS))


def _compressed_nvfp4(module: _Module) -> StoredCodes:
    scales = module.take_rows("weight_scale", _E4M3, module.spans).float()
    return _floats(module, "weight_packed", scales / module.number("weight_global_scale"))


def _modelopt_nvfp4(module: _Module) -> StoredCodes:
    scales = module.take_rows("weight_scale", _E4M3, module.spans).float()
    return _floats(module, "weight", scales * module.number("weight_scale_2"))


def _bitsandbytes(module: _Module) -> StoredCodes:
    columns = module.columns
    size = module.rows * columns
    state = _nf4_state(module)
    # For FSDP's sake the bytes may be stored as a floating type.
    packed = module.take("weight", (*_BYTES, *_FLOATS)).flatten().view(torch.uint8)
    if len(packed) != math.ceil(size / 2):
        raise module.damaged("weight", f"does not hold {size} codes")
    if not torch.allclose(module.take("weight.quant_map", _FLOATS, len(NF4)).float(), torch.tensor(NF4)):
        raise module.damaged("weight.quant_map", "is not the table of NF4")

    def codes(rows: slice, device: torch.device) -> Tensor:
        octets = packed[rows.start * columns // 2 : math.ceil(rows.stop * columns / 2)].to(device)
        high_first = torch.stack((octets >> 4, octets & 15), 1).flatten()
        return high_first[: (rows.stop - rows.start) * columns].view(-1, columns)

    return blockwise(
        codes, _nf4_scales(module, state, math.ceil(size / state.block)), state.block, module.rows, columns
    )


@dataclass(frozen=True)
class _Nf4State:
    block: int
    nested_block: int  # 0 if the scales are not quantised
    nested_offset: float


def _nf4_state(module: _Module) -> _Nf4State:
    try:
        written = json.loads(bytes(module.take(_NF4_STATE, _BYTES).tolist()))
        *stacked_rows, columns = written["shape"]
        state = _Nf4State(
            int(written["blocksize"]), int(written.get("nested_blocksize", 0)), float(written.get("nested_offset", 0))
        )
        fits = (math.prod(stacked_rows), columns) == (module.rows, module.columns)
    except (ValueError, LookupError, TypeError) as error:
        raise module.damaged(_NF4_STATE, "cannot be read") from error
    if not fits or state.block < 1 or state.nested_block < 0:
        raise module.damaged(_NF4_STATE, f"does not describe blocks of {module.rows} by {module.columns} weights")
    return state


def _nf4_scales(module: _Module, state: _Nf4State, blocks: int) -> Tensor:
    if not state.nested_block:
        return module.take("weight.absmax", _FLOATS, blocks).float()
    codes = module.take("weight.absmax", _BYTES, blocks)
    table = module.take("weight.nested_quant_map", _FLOATS, 256).float()
    absmax = module.take("weight.nested_absmax", _FLOATS, math.ceil(blocks / state.nested_block)).float()
    return table[codes.int()] * absmax.repeat_interleave(state.nested_block)[:blocks] + state.nested_offset


# The tensor that shows a module to be quantised, and what reads it.
_READERS: dict[Packing, tuple[str, Callable[[_Module], StoredCodes]]] = {
    "gptq": ("qweight", _gptq_v1),
    "gptq_v2": ("qweight", _gptq_v2),
    "awq": ("qweight", _awq),
    "bitsandbytes": (_NF4_STATE, _bitsandbytes),
    "int4": ("weight_packed", _compressed_int4),
    "mxfp4": ("weight_packed", _compressed_mxfp4),
    "mxfp4_blocks": ("_blocks", _mxfp4_blocks),
    "nvfp4": ("weight_packed", _compressed_nvfp4),
    "modelopt": ("weight_scale_2", _modelopt_nvfp4),
}

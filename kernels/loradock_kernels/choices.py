"""The one object that says which kernel and which launch settings each operation takes. It is made at start."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import torch

from loradock_kernels import candidates, names, tuning
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.matmul import CUBLAS_SPAN, Matrices
from loradock_kernels.tuning import AttentionTuning, FourBitTuning, LoraTuning, MatmulTuning, PanelTuning, VectorTuning

Option = AttentionTuning | FourBitTuning | LoraTuning | MatmulTuning | PanelTuning | VectorTuning
_Option = TypeVar("_Option", bound=Option)
_WithLibrary = TypeVar("_WithLibrary", bound=FourBitTuning | MatmulTuning)

_ROW_CLASSES = (tuning.FOUR_BIT_FEW_ROWS, tuning.SMALL_MATMUL, tuning.MEDIUM_MATMUL)
_CHOICES_OF = {"shrink": ("lora",), "expand": ("lora",), "adapted_matmul": ("lora", "panel_matmul")}
_ASYNC_MMA_MAJORS = (9, 10)  # Hopper, and the Blackwell of data centres
_CUDNN_HEAD_DIM = 128  # the widest that it takes on every card
_ALIGNMENT = 8  # 16-bit values in the 16 bytes that the libraries load at once


@dataclass(frozen=True)
class Chip:
    """What the choices depend on."""

    triton: bool  # otherwise the CPU's kernels
    fp8: bool  # whether its kernels can read E4M3
    capability: tuple[int, int] = (0, 0)
    libraries: frozenset[str] = frozenset()  # the names of the library kernels that this torch has for it

    @property
    def async_mma(self) -> bool:
        """Tells whether its tensor cores read from shared memory."""
        return self.capability[0] in _ASYNC_MMA_MAJORS


@dataclass(frozen=True)
class Choices:
    """Hands out the launch settings of each operation, among which is whether a library's kernel runs in place of ours.

    Each choice has a name, which starts with the operation that it is for, and a list of options. It takes the tuned
    option if there is one, or else the first. Options that need a failed kernel are left out of the list.
    """

    chip: Chip
    dtype: torch.dtype
    tuned: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by a choice's name, its option's fields
    failed: frozenset[str] = frozenset()
    options: dict[str, list[Any]] = field(default_factory=dict, init=False)  # of the choices that were asked for
    _chosen: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def vector_kernels_work(self) -> bool:
        return self.failed.isdisjoint(names.VECTOR_KERNELS)

    def vectors(self) -> VectorTuning:
        if not self.vector_kernels_work:
            return tuning.NO_VECTORS
        others = candidates.VECTORS if self.chip.triton else []
        return self._choose("lora, tiles or vectors", lambda: [tuning.VECTORS, *others])

    def lora(self, tokens: int) -> LoraTuning:
        def options() -> list[LoraTuning]:
            default = tuning.lora(tokens)
            if self.chip.triton:
                return [default, *candidates.lora(default, self.chip.fp8 and self.dtype.itemsize == 2)]
            default = replace(default, block_n=tuning.CPU_EXPAND_COLUMNS)
            return [default, *candidates.cpu_lora(default)]

        return self._choose(f"lora, {_size_class(tokens, (tuning.SMALL_STEP,))} tokens", options)

    def expert_lora(self, tile: int) -> LoraTuning:
        default = tuning.expert_lora(tile)
        return default if self.chip.triton else replace(default, block_n=tuning.CPU_EXPAND_COLUMNS)

    def attention(self, decode: bool, heads: int, kv_heads: int, head_dim: int, window: int) -> AttentionTuning:
        def options() -> list[AttentionTuning]:
            default = tuning.attention(decode, heads, kv_heads, head_dim * self.dtype.itemsize, self.chip.async_mma)
            if not self.chip.triton:
                default = replace(default, block_n=tuning.CPU_KEYS)
                return [default] if decode else [default, *candidates.cpu_attention(default)]
            own = [default, *candidates.attention(default, heads // kv_heads)]
            fits = self.dtype.itemsize == 2 and head_dim <= _CUDNN_HEAD_DIM and head_dim % _ALIGNMENT == 0
            if decode or window or not fits or not self._has(names.CUDNN_ATTENTION):
                return own
            # The Triton kernel still runs beside cuDNN, which has been seen to be faster only on these cards.
            beside = [replace(option, library=True) for option in own]
            return [*beside, default] if self.chip.async_mma else [*own, beside[0]]

        heads_and_window = f"{heads}/{kv_heads} heads of {head_dim}" + (f", window {window}" if window else "")
        return self._choose(f"attention, {heads_and_window}, {'decode' if decode else 'prefill'}", options)

    def delta_warps(self) -> int:
        return tuning.BLACKWELL_DELTA_WARPS if self.chip.capability[0] == 10 else tuning.DELTA_WARPS

    def expert_tile(self, rows_per_expert: int) -> int:
        """Returns the rows in a tile, which all of an expert's matrices and its adapters share."""
        return tuning.matmul(rows_per_expert, itemsize=2).block_m

    def panel_expert_tile(self) -> int:
        """Returns the number of an expert's rows in a tile, for a CPU's panels."""
        return tuning.PANELS.block_m

    def expert_matmul(self, matrices: Matrices, pairs: int) -> MatmulTuning:
        count, width, depth = matrices.weight.shape
        rows = pairs // count

        def options() -> list[MatmulTuning]:
            default = tuning.matmul(rows, matrices.weight.itemsize)
            fits = matrices.weight.dtype == torch.bfloat16 and width % _ALIGNMENT == 0 == depth % _ALIGNMENT
            own = [default, *candidates.matmul(default, dense=False)]
            return _with_library(own, fits and self._has(names.GROUPED_MM), rows > tuning.SMALL_MATMUL)

        form = f"{count}x{width}x{depth} of {8 * matrices.weight.itemsize} bits"
        return self._choose(f"grouped_matmul, {form}, {_size_class(rows, (tuning.SMALL_MATMUL,))} rows each", options)

    def block_scaled_matmul(self, matrices: Matrices, rows: int) -> MatmulTuning:
        _, width, depth = matrices.weight.shape

        def options() -> list[MatmulTuning]:
            default = tuning.block_scaled(rows)
            fits = matrices.span == CUBLAS_SPAN and depth % CUBLAS_SPAN == 0
            own = [default, *candidates.matmul(default, dense=True)]
            preferred = rows > tuning.SMALL_MATMUL or "grouped_matmul" in self.failed
            return _with_library(own, fits and self._has(names.SCALED_MM), preferred)

        form = f"{width}x{depth} in blocks of {matrices.span}"
        return self._choose(f"grouped_matmul, {form}, {_size_class(rows, _ROW_CLASSES)} rows", options)

    def four_bit_matmul(self, matrices: FourBitMatrices, rows: int) -> FourBitTuning:
        def options() -> list[FourBitTuning]:
            default = tuning.four_bit(rows, self.dtype.itemsize)
            if names.FUSED_FOUR_BIT in self.failed:
                return [replace(default, library=True)]
            own = [default, *candidates.four_bit(default, dense=True)]
            # Widening moves eight times the bytes of the codes, which a few rows cannot make up for.
            # Widening moves 18 GB more in a step of the 8B shape: by arithmetic 6 ms, beside 190 ms for 8,192 tokens.
            usable = rows > tuning.SMALL_MATMUL and names.WIDENED_FOUR_BIT not in self.failed
            return _with_library(own, usable, rows > tuning.MEDIUM_MATMUL)

        _, width, depth = matrices.codes.shape
        return self._choose(f"four_bit_matmul, {width}x{2 * depth}, {_size_class(rows, _ROW_CLASSES)} rows", options)

    def four_bit_experts(self, matrices: FourBitMatrices, pairs: int) -> FourBitTuning:
        count, width, depth = matrices.codes.shape
        tile = self.expert_tile(pairs // count)

        def options() -> list[FourBitTuning]:
            default = tuning.four_bit_experts(tile, self.dtype.itemsize)
            return [default, *candidates.four_bit(default, dense=False)]

        return self._choose(f"four_bit_matmul, {count}x{width}x{2 * depth}, tiles of {tile}", options)

    def panels(self, rows: int) -> PanelTuning:
        def options() -> list[PanelTuning]:
            # Few rows fit any block, so only the prefetch matters for them.
            matters = (option for option in candidates.PANELS if many or option.block_m == tuning.PANELS.block_m)
            return [tuning.PANELS, *matters]

        many = rows > tuning.SMALL_MATMUL
        return self._choose("panel_matmul, prefill" if many else "panel_matmul, decode", options)

    def _has(self, library: str) -> bool:
        return library in self.chip.libraries and library not in self.failed

    def _choose(self, name: str, list_options: Callable[[], list[_Option]]) -> _Option:
        if name not in self.options:
            options = self.options[name] = list(dict.fromkeys(list_options()))
            self._chosen[name] = next((one for one in options if asdict(one) == self.tuned.get(name)), options[0])
        return self._chosen[name]


def choice_is_for(choice: str, kernel: str) -> bool:
    """Returns whether a choice, by its name, has a say in how that kernel is launched."""
    operation = names.operation_of(kernel)
    return choice.partition(",")[0] in _CHOICES_OF.get(operation, (operation,))


def _with_library(own: list[_WithLibrary], usable: bool, preferred: bool) -> list[_WithLibrary]:
    if not usable:
        return own
    library = replace(own[0], library=True)
    return [library, *own] if preferred else [*own, library]


def _size_class(size: int, bounds: tuple[int, ...]) -> str:
    return next((f"up to {bound}" for bound in bounds if size <= bound), f"over {bounds[-1]}")

"""Writes an adapter's changes in the packed format, a block at a time. The same changes give the same bytes."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from adapter_store import fp8
from adapter_store.reading.changes import Change, Factors, Lora, ReplacedNorm, Rows
from adapter_store.reading.tensors import TensorFile
from loradock.model.description import Model
from loradock.model.parts import Module
from loradock.packed import DTYPES, PROFILE_TENSOR, Entry, TensorSpec, encode_header, padded_rank


class Packer:
    def __init__(self, file: TensorFile, changes: Iterable[Change], shape: Model, profile: bytes = b"") -> None:
        self._file = file
        self._shape = shape
        self._entries: list[Entry] = []
        self._specs: list[TensorSpec] = []
        self._contents: list[Iterable[np.ndarray]] = []  # lazy: nothing is read until `blocks`
        self.fp8_errors: dict[str, float] = {}  # by module, once written
        if profile:
            self._specs.append(TensorSpec(PROFILE_TENSOR, "U8", (len(profile),)))
            self._contents.append([np.frombuffer(profile, np.uint8)])
        for change in sorted(changes, key=self._order):
            match change:
                case Lora():
                    self._add_lora(change)
                case Rows():
                    self._add_rows(change)
                case ReplacedNorm():
                    self._add_norm(change)
        self._header = encode_header(self._entries, self._specs)
        self.size = len(self._header) + sum(spec.size_bytes for spec in self._specs)

    def blocks(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        for content in self._contents:
            for block in content:
                yield block.ravel().view(np.uint8).data

    def _order(self, change: Change) -> tuple[int, bool]:
        """Canonical order, with a module's factors before its rows. The digest depends on it."""
        return self._shape.module_indices[change.module], isinstance(change, Rows)

    def _add(self, entry: Entry, content: Iterable[np.ndarray], **parts: tuple[str, tuple[int, ...]]) -> None:
        self._entries.append(entry)
        self._specs += [TensorSpec(f"{entry.module}.{part}", *spec) for part, spec in parts.items()]
        self._contents.append(content)

    def _add_norm(self, norm: ReplacedNorm) -> None:
        dtype = _narrowest(lambda: [norm.weight])
        self._add(Entry(norm.module, "norm"), [norm.weight.astype(DTYPES[dtype])], weight=(dtype, norm.weight.shape))

    def _add_rows(self, rows: Rows) -> None:
        dtype = _narrowest(lambda: (block for _, block in rows.blocks(self._file)))

        def content() -> Iterator[np.ndarray]:
            yield rows.ids.astype(np.int32)
            for _, block in rows.blocks(self._file):
                yield block.astype(DTYPES[dtype], copy=False)

        count = len(rows.ids)
        self._add(Entry(rows.module, "rows"), content(), ids=("I32", (count,)), rows=(dtype, (count, rows.width)))

    def _add_lora(self, lora: Lora) -> None:
        module = self._shape.modules[lora.module]
        first = lora.factors[min(lora.factors)]
        experts = module.expert_axis
        rows = (*experts, padded_rank(lora.rank))
        parts = {
            "a": (lora.dtype, (*rows, module.in_features)),
            "b": (lora.dtype, (*rows, module.out_features)),
            "scale": ("F32", rows),
        }
        if first.bias is not None:
            parts["bias"] = ("F32", (*experts, module.out_features))
        entry = Entry(lora.module, "experts" if experts else "lora", lora.rank, first.scale)
        self._add(entry, self._lora_content(lora, module), **parts)

    def _lora_content(self, lora: Lora, module: Module) -> Iterator[np.ndarray]:
        dtype = DTYPES[lora.dtype]
        count = module.experts or 1
        rank = padded_rank(lora.rank)
        scales = np.zeros((count, rank))
        for expert, factors in lora.factors.items():
            scales[expert, : len(factors.a)] = factors.scale
        quantized = []
        for side, width in (("a", module.in_features), ("b", module.out_features)):
            for expert in range(count):
                view = getattr(lora.factors[expert], side) if expert in lora.factors else np.empty((0, width))
                if lora.dtype == "F8_E4M3" and view.dtype != dtype:
                    quantized.append(fp8.quantize(self._file, view))
                    scales[expert, : len(view)] *= quantized[-1].scales
                    yield quantized[-1].codes
                else:
                    for block in self._file.blocks(view):
                        yield block if block.dtype == dtype else block.astype(np.float32, copy=False).astype(dtype)
                yield np.zeros((rank - len(view), width), dtype)
        if quantized:
            self.fp8_errors[lora.module] = fp8.relative_error(*quantized)
        yield scales.astype(np.float32)
        if any(factors.bias is not None for factors in lora.factors.values()):
            for expert in range(count):
                yield _bias(lora.factors.get(expert), module.out_features)


def _bias(factors: Factors | None, width: int) -> np.ndarray:
    if factors is None or factors.bias is None:
        return np.zeros(width, np.float32)
    return factors.bias.astype(np.float32)


def _narrowest(blocks: Callable[[], Iterable[np.ndarray]]) -> str:
    """The smallest type that holds every fp32 value exactly."""
    with np.errstate(over="ignore"):
        for dtype in ("BF16", "F16"):
            if all(np.array_equal(block.astype(DTYPES[dtype]).astype(np.float32), block) for block in blocks()):
                return dtype
    return "F32"

"""Writes an adapter's changes in the packed format, a block at a time. The same changes give the same bytes."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from adapter_store import fp8
from adapter_store.reading.changes import Change, Lora, Norm, Rows
from adapter_store.reading.tensors import TensorFile
from loradock.packed import DTYPES, RANK_MULTIPLE, Entry, TensorSpec, encode_header
from loradock.shapes import ModelShape


class Packer:
    def __init__(self, file: TensorFile, changes: Iterable[Change], shape: ModelShape) -> None:
        self._file, self._shape = file, shape
        self._entries: list[Entry] = []
        self._specs: list[TensorSpec] = []
        self._contents: list[Iterable[np.ndarray]] = []  # lazy: nothing is read until `blocks`
        self.fp8_errors: dict[str, float] = {}  # by module, once written
        for change in sorted(changes, key=lambda change: (shape.module_indices[change.module], type(change).__name__)):
            match change:
                case Lora():
                    self._add_lora(change)
                case Rows():
                    self._add_rows(change)
                case Norm():
                    self._add_norm(change)
        self._header = encode_header(self._entries, self._specs)
        self.size = len(self._header) + sum(spec.size_bytes for spec in self._specs)

    def blocks(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        for content in self._contents:
            for block in content:
                yield block.ravel().view(np.uint8).data

    def _add(self, entry: Entry, content: Iterable[np.ndarray], **parts: tuple[str, tuple[int, ...]]) -> None:
        self._entries.append(entry)
        self._specs += [TensorSpec(f"{entry.module}.{part}", *spec) for part, spec in parts.items()]
        self._contents.append(content)

    def _add_norm(self, norm: Norm) -> None:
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
        module, first = self._shape.modules[lora.module], lora.factors[min(lora.factors)]
        experts = (self._shape.num_experts,) if module.kind == "experts" else ()
        rows = (*experts, lora.rank + -lora.rank % RANK_MULTIPLE)
        parts = {
            "a": (lora.dtype, (*rows, module.in_features)),
            "b": (lora.dtype, (*rows, module.out_features)),
            "scale": ("F32", rows),
        }
        if first.bias is not None:
            parts["bias"] = ("F32", (*experts, module.out_features))
        entry = Entry(lora.module, "experts" if experts else "lora", lora.rank, first.scale)
        self._add(entry, self._lora_content(lora, experts[0] if experts else 1, rows[-1]), **parts)

    def _lora_content(self, lora: Lora, count: int, padded_rank: int) -> Iterator[np.ndarray]:
        module, dtype = self._shape.modules[lora.module], DTYPES[lora.dtype]
        scales = np.zeros((count, padded_rank))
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
                yield np.zeros((padded_rank - len(view), width), dtype)
        if quantized:
            self.fp8_errors[lora.module] = fp8.relative_error(*quantized)
        yield scales.astype(np.float32)
        biases = {expert: (f.bias, f.scale) for expert, f in lora.factors.items() if f.bias is not None}
        for expert in range(count if biases else 0):
            bias, scale = biases.get(expert, (np.zeros(module.out_features), 0.0))
            yield (bias.astype(np.float64) * scale).astype(np.float32)


def _narrowest(blocks: Callable[[], Iterable[np.ndarray]]) -> str:
    """The smallest type that holds every fp32 value exactly."""
    with np.errstate(over="ignore"):
        for dtype in ("BF16", "F16"):
            if all(np.array_equal(block.astype(DTYPES[dtype]).astype(np.float32), block) for block in blocks()):
                return dtype
    return "F32"

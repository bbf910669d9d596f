"""Writes an adapter's changes in the packed format, a block at a time. The same changes give the same bytes."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from adapter_store.heads.layers import ReadHead
from adapter_store.narrowing import Narrowed, is_exact, narrow
from adapter_store.reading.changes import Change, Factors, Lora, ReplacedNorm, ReplacedTensor, Rows
from adapter_store.reading.tensors import TensorFile
from loradock.formats.packed import DTYPES, PROFILE_TENSOR, Entry, TensorSpec, encode_header, padded_rank
from loradock.formats.task_head import MODULE as TASK_HEAD
from loradock.formats.task_head import tensor_shapes
from loradock.model.description import Model
from loradock.model.parts import Module


class Packer:
    def __init__(
        self,
        file: TensorFile,
        changes: Iterable[Change],
        model: Model,
        profile: bytes = b"",
        task_head: ReadHead | None = None,
    ) -> None:
        self._file = file
        self._model = model
        self._entries: list[Entry] = []
        self._specs: list[TensorSpec] = []
        self._contents: list[Iterable[np.ndarray]] = []  # lazy: nothing is read until `blocks`
        # Of the modules that are rounded, once written: the delta's relative error, in the worst expert if any.
        self.errors: dict[str, float] = {}
        self.refactored: set[str] = set()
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
                case ReplacedTensor():
                    self._add_tensor(change)
        if task_head:
            self._add_task_head(task_head)
        self._header = encode_header(self._entries, self._specs)
        self.size = len(self._header) + sum(spec.size_bytes for spec in self._specs)

    def blocks(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        for content in self._contents:
            for block in content:
                yield block.ravel().view(np.uint8).data

    def _order(self, change: Change) -> tuple[int, bool, str]:
        """Sorts changes in canonical order, with a module's factors before its rows. The digest depends on it."""
        indices = self._model.module_indices
        return indices.get(change.module, len(indices)), isinstance(change, Rows), change.module

    def _add(self, entry: Entry, content: Iterable[np.ndarray], **parts: tuple[str, tuple[int, ...]]) -> None:
        self._entries.append(entry)
        self._specs += [TensorSpec(f"{entry.module}.{part}", *spec) for part, spec in parts.items()]
        self._contents.append(content)

    def _add_task_head(self, read: ReadHead) -> None:
        layers = read.head.layers
        self._entries += [Entry(f"{TASK_HEAD}.{index}", "dense") for index in range(len(layers))]
        self._specs += [
            TensorSpec(name, "F32", shape) for name, shape in tensor_shapes(layers, read.hidden_size).items()
        ]
        self._contents += [(block.astype(np.float32) for block in blocks) for blocks in read.tensors]

    def _add_norm(self, norm: ReplacedNorm) -> None:
        dtype = _narrowest(lambda: [norm.weight])
        self._add(Entry(norm.module, "norm"), [norm.weight.astype(DTYPES[dtype])], weight=(dtype, norm.weight.shape))

    def _add_tensor(self, tensor: ReplacedTensor) -> None:
        values = tensor.values.reshape(-1)
        dtype = _narrowest(lambda: (block.astype(np.float32) for block in self._file.blocks(values)))
        content = (block.astype(DTYPES[dtype]) for block in self._file.blocks(values))
        self._add(Entry(tensor.module, "tensor"), content, values=(dtype, tensor.values.shape))

    def _add_rows(self, rows: Rows) -> None:
        dtype = _narrowest(lambda: (block for _, block in rows.blocks(self._file)))

        def content() -> Iterator[np.ndarray]:
            yield rows.ids.astype(np.int32)
            for _, block in rows.blocks(self._file):
                yield block.astype(DTYPES[dtype], copy=False)

        count = len(rows.ids)
        self._add(Entry(rows.module, "rows"), content(), ids=("I32", (count,)), rows=(dtype, (count, rows.width)))

    def _add_lora(self, lora: Lora) -> None:
        module = self._model.modules[lora.module]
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
        rounded_b = {}  # every expert's A is written before the first B
        for expert in range(count):
            own = lora.factors.get(expert)
            if own and not is_exact(own, lora.dtype):
                narrowed = self._narrow(lora, own)
                scales[expert, : len(own.a)] *= narrowed.scales
                rounded_b[expert] = narrowed.b
                yield narrowed.a
            elif own:
                yield from (block.astype(dtype, copy=False) for block in self._file.blocks(own.a))
            yield np.zeros((rank - (len(own.a) if own else 0), module.in_features), dtype)
        for expert in range(count):
            own = lora.factors.get(expert)
            if expert in rounded_b:
                yield rounded_b.pop(expert)
            elif own:
                yield from (block.astype(dtype, copy=False) for block in self._file.blocks(own.b))
            yield np.zeros((rank - (len(own.b) if own else 0), module.out_features), dtype)
        yield scales.astype(np.float32)
        if any(factors.bias is not None for factors in lora.factors.values()):
            for expert in range(count):
                yield _bias(lora.factors.get(expert), module.out_features)

    def _narrow(self, lora: Lora, factors: Factors) -> Narrowed:
        narrowed = narrow(self._file, factors, lora.dtype)
        self.errors[lora.module] = max(narrowed.error, self.errors.get(lora.module, 0.0))
        if narrowed.refactored:
            self.refactored.add(lora.module)
        return narrowed


def _bias(factors: Factors | None, width: int) -> np.ndarray:
    if factors is None or factors.bias is None:
        return np.zeros(width, np.float32)
    return factors.bias.astype(np.float32)


def _narrowest(blocks: Callable[[], Iterable[np.ndarray]]) -> str:
    """Returns the smallest type that holds every fp32 value exactly."""
    with np.errstate(over="ignore"):
        for dtype in ("BF16", "F16"):
            if all(np.array_equal(block.astype(DTYPES[dtype]).astype(np.float32), block) for block in blocks()):
                return dtype
    return "F32"

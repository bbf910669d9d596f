"""Tells one base model from another of the same shape, by a sample of its weights.

A fingerprint is `v1-REST-PROJECTIONS`, and ends in `-q` if the checkpoint is quantised. REST is a hash of what
quantisers leave alone: the embedding and the norms. PROJECTIONS is a hash of all other weights. Stored versions hold
fingerprints, so any change to what is sampled or hashed needs a new version.
"""

import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from loradock.errors import FailedPrecondition
from loradock.formats.packed import DTYPES
from loradock.model.description import Model
from loradock.model.families import describe
from loradock.model.parts import EXPERT, Matrix, RmsNorm
from loradock.model_files import ModelFiles
from loradock.names import quote
from loradock.stored_values import READERS, UNQUANTIZED, StoredTensor, list_tensors, read_values

_VERSION = "v1"
# An executor with --random-weights has no fingerprint and runs every version. All other executors refuse this one.
RANDOM_WEIGHTS = "random-weights"
_FORM = re.compile(rf"{_VERSION}-(?P<rest>[0-9a-f]{{16}})-[0-9a-f]{{16}}(?P<quantized>-q)?")
_RUN = 2048  # values of each module: enough that some survive rounding, when a weak LoRA was merged in
_SAMPLED_EXPERTS = 4  # of each matrix. Not all, since each run of a hub model is one request
# What GPTQ and AWQ, compressed-tensors and gpt-oss have in place of `weight`.
_PACKED_NAMES = ("qweight", "weight_packed", "_blocks")


@dataclass(frozen=True)
class _Span:
    """The values of a stored tensor that are one module's, or one expert's of that module."""

    tensor: str
    first: int
    count: int


def fingerprint(files: ModelFiles) -> str:
    """The same for any sharding, layout of experts, or wider type. FailedPrecondition if weights cannot be read."""
    written = files.config()
    with ThreadPoolExecutor(READERS) as pool:
        tensors = list_tensors(files, pool)
        model = describe(written, tensors)
        spans = dict(_spans(model, tensors))
        runs = dict(zip(spans, pool.map(partial(_run, files, tensors), spans.values()), strict=True))
    rest = hashlib.sha256()
    projections = hashlib.sha256()
    left_alone = {name for name, module in model.modules.items() if module.kind in ("embedding", "norm")}
    for (module, part), run in runs.items():
        digest = rest if module in left_alone else projections
        digest.update(f"{module} {part} {len(run)}\n".encode() + run)
    quantized = any(tensor.dtype not in UNQUANTIZED for tensor in tensors.values())
    return f"{_VERSION}-{rest.hexdigest()[:16]}-{projections.hexdigest()[:16]}{'-q' if quantized else ''}"


def check_base(recorded: str, served: str, accepted: Collection[str], adapter: str) -> None:
    """Refuses an adapter that was uploaded for other weights, unless the operator has `accepted` their fingerprint."""
    if not recorded or not served or recorded == served or recorded in accepted:
        return
    raise FailedPrecondition(
        f"The adapter {quote(adapter)} was uploaded for the base weights {recorded}, but this executor serves "
        f"{served}. {_difference(recorded, served)} Serve the weights that it was trained on, upload it again to a "
        f"store that has these, or start the executor with --accept-base {recorded} to run it all the same.",
        "BASE_MISMATCH",
    )


def _difference(recorded: str, served: str) -> str:
    if recorded == RANDOM_WEIGHTS:
        return "It was uploaded while the executors ran on --random-weights."
    one = _FORM.fullmatch(recorded)
    other = _FORM.fullmatch(served)
    if not one or not other:
        return "Different releases of loradock made the two fingerprints, so they cannot be compared."
    if one["rest"] != other["rest"]:
        return "The embedding or the norms differ, so this looks like another model."
    if one["quantized"] or other["quantized"]:
        return "The unquantised parts (the embedding and the norms) agree, so this looks like a quantised copy."
    return "The embedding and the norms agree but other weights differ, as they do once a LoRA is merged in."


def _spans(model: Model, tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[tuple[str, str], _Span]]:
    """By canonical module and part, so that a checkpoint's own names and order leave no trace."""
    matrices_of_experts = 0
    for weight in model.weights.values():
        if isinstance(weight, RmsNorm):
            yield (weight.name, "weight"), _Span(weight.weight, 0, weight.width)
        elif weight.kind in ("embedding", "head"):
            name = weight.weight
            if model.declares_tied and name not in tensors:  # a checkpoint may hold a tied weight once or twice
                name = model.head.weight if weight is model.embedding else model.embedding.weight
            yield (weight.name, "weight"), _Span(name, 0, model.vocab_size * model.hidden_size)
        elif weight.experts:
            # Each matrix gives other experts, so that all numbers have their turn.
            first = matrices_of_experts * _SAMPLED_EXPERTS
            matrices_of_experts += 1
            for expert in sorted({(first + n) % weight.experts for n in range(_SAMPLED_EXPERTS)}):
                yield from _matrix_spans(weight, expert, tensors)
        else:
            yield from _matrix_spans(weight, 0, tensors)
    tables = [model.layer_embedding.table] if model.layer_embedding else []
    for parameter in (*model.parameters, *tables):
        yield (parameter.name, "weight"), _Span(parameter.weight, 0, math.prod(parameter.shape))


def _matrix_spans(
    matrix: Matrix, expert: int, tensors: Mapping[str, StoredTensor]
) -> Iterator[tuple[tuple[str, str], _Span]]:
    present = (layout for layout in matrix.layouts if _find(layout[0].weight.replace(EXPERT, "0"), tensors))
    columns = matrix.shape[-1]
    for stored in next(present, matrix.layouts[0]):
        name = stored.weight.replace(EXPERT, str(expert))
        row = 0 if EXPERT in stored.weight else expert * stored.rows
        for part in stored.parts:
            yield (part.name, f"weight {expert}"), _Span(name, row * columns, part.out_features * columns)
            if stored.bias:
                yield (part.name, "bias"), _Span(stored.bias.replace(EXPERT, str(expert)), row, part.out_features)
            row += part.out_features


def _find(name: str, tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
    names = (name, *(name.removesuffix("weight") + packed for packed in _PACKED_NAMES))
    return next((tensors[name] for name in names if name in tensors), None)


def _run(files: ModelFiles, tensors: Mapping[str, StoredTensor], span: _Span) -> bytes:
    """The middle of the span, rounded to bf16, as a GPU would hold it."""
    tensor = _find(span.tensor, tensors)
    if tensor is None:  # a format that no executor serves
        return b""
    count = min(span.count, _RUN)
    first = span.first + (span.count - count) // 2
    if tensor.dtype in UNQUANTIZED and first + count <= tensor.size:
        return read_values(files, tensor, first, count).astype(DTYPES["BF16"]).tobytes()
    # Quantised values are taken as the bytes that they are. Those of under 8 bits are packed, and end sooner.
    size = tensor.end - tensor.start
    offset = first if first + count <= size else size // 2
    return files.read_range(tensor.file, tensor.start + offset, min(count, size - offset))

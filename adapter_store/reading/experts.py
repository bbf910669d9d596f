"""Splits the factors that PEFT keeps for all of a layer's experts at once.

For E experts of rank r, A is [E·r, in] and B is [out, E·r]. Up to PEFT 0.19.0 their product is the transposed delta,
so A is [E·r, out] and B is [in, E·r]. Expert e has the rows `A[e·r:(e+1)·r]` but the columns `B[:, e::E]`, except in
files `grouped_by_expert`, whose columns are contiguous too.
"""

import re
from dataclasses import dataclass

from adapter_store.reading.changes import Factors
from adapter_store.reading.config import AdapterConfig
from adapter_store.reading.findings import Refusal
from adapter_store.reading.keys import Site
from adapter_store.reading.misfits import likeliest_cause
from adapter_store.reading.tensors import Tensor
from loradock.adapter_files import CONFIG_FILE
from loradock.model.description import Experts, Model
from loradock.model.parts import Matrix

_LAST_TRANSPOSED_RELEASE = (0, 19, 0)
_CHANGING_RELEASE = (0, 19, 1)  # its development versions have either layout


@dataclass(frozen=True)
class FactorPair:
    site: Site
    path: str
    a: Tensor
    b: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class _Fit:
    """Holds one way to read a pair that its shapes allow."""

    matrix: Matrix
    transposed: bool


class StackedExperts:
    def __init__(self, pairs: list[FactorPair], model: Model, config: AdapterConfig, chosen_layout: str) -> None:
        self._config = config
        self._chosen_layout = chosen_layout
        self._sites = {pair.site for pair in pairs}
        self._blocks = {matrix.name: block for block in model.expert_layers.values() for matrix in block.matrices}
        fits = [self._fits(pair) for pair in pairs if isinstance(pair.site.expert, str)]
        # What the matrices that are not square say. One program wrote the file, so they speak for the square ones.
        self._transposed = {fit[0].transposed for fit in fits if len(fit) == 1}

    def split(self, pair: FactorPair) -> tuple[tuple[str, ...], dict[int, Factors]]:
        """Returns the modules that the pair adapts, and each expert's factors."""
        block = self._block(pair)
        fits = self._fits(pair)
        if not fits:
            _, hidden, width = block.down.shape
            _, outputs, inputs = (block.gate_up if pair.site.expert == "all" else block.down).shape
            raise Refusal(
                pair.a.name,
                "SHAPE",
                f"A {list(pair.a.shape)} and B {list(pair.b.shape)} do not fit experts of width "
                f"{width} on a hidden size of {hidden}. {likeliest_cause(_widths(pair), (inputs, outputs))}",
            )
        matrix = fits[0].matrix
        count = block.count
        path = pair.path.removesuffix(".base_layer")
        parameter = "weight"
        if path.endswith("experts"):
            parameter = "gate_up_proj" if matrix is block.gate_up else "down_proj"
        rank, scale = self._config.rank_and_scale(f"{path}.{parameter}")
        if pair.a.shape[0] != count * rank:
            raise Refusal(
                pair.a.name,
                "EXPERT_COUNT",
                f"it has {pair.a.shape[0]} rows, but the base model's {count} experts at the config's rank {rank} "
                f"need {count * rank}. If the experts have a rank of their own, give it in rank_pattern, and their "
                "alpha in alpha_pattern. Otherwise it is one rank's shard, or from a base with other experts.",
            )
        transposed = self._is_transposed(pair)
        grouped = self._is_grouped()
        experts = {}
        for expert in range(count):
            rows = slice(expert * rank, (expert + 1) * rank)
            columns = rows if grouped else slice(expert, None, count)
            a = pair.a.values[rows]
            b = pair.b.values.T[columns]
            experts[expert] = Factors(b, a, scale) if transposed else Factors(a, b, scale)
        return _names(matrix), experts

    def _block(self, pair: FactorPair) -> Experts:
        return self._blocks[pair.site.modules[0]]

    def _fits(self, pair: FactorPair) -> list[_Fit]:
        """Returns the ways to read the pair that its shapes allow. No shape fits both gate_up and down."""
        block = self._block(pair)
        candidates = [matrix for matrix in block.matrices if _names(matrix) == pair.site.modules]
        if pair.site.expert == "outer" and Site(_names(block.gate_up), "all") not in self._sites:
            candidates.append(block.gate_up)
        found = _widths(pair)
        fits = []
        for matrix in candidates:
            _, outputs, inputs = matrix.shape
            if found == (inputs, outputs):
                fits.append(_Fit(matrix, transposed=False))
            if found == (outputs, inputs):
                fits.append(_Fit(matrix, transposed=True))
        return fits

    def _is_transposed(self, pair: FactorPair) -> bool:
        if len(self._transposed) > 1:
            raise Refusal(
                pair.a.name, "EXPERT_LAYOUT", "the file mixes old and new expert layouts. Save the adapter again."
            )
        if self._transposed:
            return True in self._transposed
        if self._block(pair).down.transposed:  # the parameter is too, so its factors never were
            return False
        if match := re.match(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})(\.?dev)?", self._config.peft_version):
            release = tuple(map(int, match.groups()[:3]))
            if not (release == _CHANGING_RELEASE and match[4]):
                return release <= _LAST_TRANSPOSED_RELEASE
        raise Refusal(
            pair.a.name,
            "EXPERT_LAYOUT",
            "the matrix is square, and PEFT transposed its layout after 0.19.0. Set peft_version in "
            f"{CONFIG_FILE} to the release that trained it.",
        )

    def _is_grouped(self) -> bool:
        marked = self._config.expert_layout
        chosen = self._chosen_layout
        if marked and chosen and marked != chosen:
            raise Refusal("lora_B_layout", "EXPERT_LAYOUT", f"the config says {marked}. Leave --expert-layout out.")
        if not (marked or chosen) and self._config.from_unsloth:
            raise Refusal(
                "lora_B_layout",
                "EXPERT_LAYOUT",
                "Unsloth has packed expert factors in two orders, and this config names neither. Upload with "
                "--expert-layout grouped_by_expert (Unsloth before 2026-09-17) or rank_major (PEFT's order).",
            )
        return (marked or chosen) == "grouped_by_expert"


def _names(matrix: Matrix) -> tuple[str, ...]:
    return tuple(part.name for part in matrix.parts)


def _widths(pair: FactorPair) -> tuple[int, int]:
    return pair.a.shape[1], pair.b.shape[0]

"""Splits the factors that PEFT keeps for all of a layer's experts at once.

For E experts of rank r, A is [E·r, in] and B is [out, E·r]. Up to PEFT 0.19.0 their product is the transposed delta,
so A is [E·r, out] and B is [in, E·r]. Expert e has the rows `A[e·r:(e+1)·r]` but the columns `B[:, e::E]`, except in
files `grouped_by_expert`, whose columns are contiguous too.
"""

import re
from dataclasses import dataclass

from adapter_store.reading.changes import Factors
from adapter_store.reading.config import EXPERT_LAYOUTS, AdapterConfig
from adapter_store.reading.findings import Refusal
from adapter_store.reading.keys import GATE_UP, OTHER_BASE, Site
from adapter_store.reading.tensors import Tensor
from loradock.adapter_files import CONFIG_FILE
from loradock.shapes import ModelShape


@dataclass(frozen=True)
class Pair:
    site: Site
    path: str
    a: Tensor
    b: Tensor
    bias: Tensor | None


class StackedExperts:
    def __init__(self, pairs: list[Pair], shape: ModelShape, config: AdapterConfig, chosen_layout: str) -> None:
        self._shape, self._config, self._chosen_layout = shape, config, chosen_layout
        self._sites = {pair.site for pair in pairs}
        fits = [self._fits(pair) for pair in pairs if isinstance(pair.site.expert, str)]
        # What the matrices that are not square say. One program wrote the file, so they speak for the square ones.
        self._transposed = {fit[0][1] for fit in fits if len(fit) == 1}

    def split(self, pair: Pair) -> tuple[tuple[str, ...], dict[int, Factors]]:
        """The modules that the pair adapts, and each expert's factors."""
        if not (fits := self._fits(pair)):
            raise Refusal(
                pair.a.name,
                "SHAPE",
                f"A {list(pair.a.shape)} and B {list(pair.b.shape)} do not fit experts of width "
                f"{self._shape.expert_size} on a hidden size of {self._shape.hidden_size}. {OTHER_BASE}",
            )
        modules, count = fits[0][0], self._shape.num_experts
        path = pair.path.removesuffix(".base_layer")
        parameter = "weight" if not path.endswith("experts") else "gate_up_proj" if len(modules) == 2 else "down_proj"
        rank, scale = self._config.rank_and_scale(f"{path}.{parameter}")
        if pair.a.shape[0] != count * rank:
            raise Refusal(
                pair.a.name,
                "EXPERT_COUNT",
                f"it has {pair.a.shape[0]} rows, but the base model's {count} experts at the config's rank {rank} "
                f"need {count * rank}. {OTHER_BASE}",
            )
        transposed, grouped = self._is_transposed(pair), self._is_grouped()
        experts = {}
        for expert in range(count):
            rows = slice(expert * rank, (expert + 1) * rank)
            a, b = pair.a.values[rows], pair.b.values.T[rows if grouped else slice(expert, None, count)]
            experts[expert] = Factors(b, a, scale) if transposed else Factors(a, b, scale)
        return modules, experts

    def _fits(self, pair: Pair) -> list[tuple[tuple[str, ...], bool]]:
        """Each (modules, transposed) that the pair's shapes allow. No shape fits both gate_up and down."""
        layer = pair.site.modules[0].partition("experts.")[0]
        gate_up = tuple(layer + name for name in GATE_UP)
        candidates = [pair.site.modules]
        if pair.site.expert == "outer" and Site(gate_up, "all") not in self._sites:
            candidates.append(gate_up)
        fits = []
        for modules in candidates:
            module = self._shape.modules[modules[0]]
            widths = module.in_features, module.out_features * len(modules)
            found = pair.a.shape[1], pair.b.shape[0]
            fits += [(modules, flip) for flip in (False, True) if found == (widths[::-1] if flip else widths)]
        return fits

    def _is_transposed(self, pair: Pair) -> bool:
        if len(self._transposed) > 1:
            raise Refusal(
                pair.a.name, "EXPERT_LAYOUT", "the file mixes old and new expert layouts. Save the adapter again."
            )
        if self._transposed:
            return True in self._transposed
        if match := re.match(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})(\.?dev)?", self._config.peft_version):
            release = tuple(map(int, match.groups()[:3]))
            if not (release == (0, 19, 1) and match[4]):  # the change came during this release's development
                return release <= (0, 19, 0)
        raise Refusal(
            pair.a.name,
            "EXPERT_LAYOUT",
            "the matrix is square, and PEFT transposed its layout after 0.19.0. Set peft_version in "
            f"{CONFIG_FILE} to the release that trained it.",
        )

    def _is_grouped(self) -> bool:
        marked, chosen = self._config.expert_layout, self._chosen_layout
        if marked and chosen and marked != chosen:
            raise Refusal("lora_B_layout", "EXPERT_LAYOUT", f"the config says {marked}. Leave --expert-layout out.")
        if not (marked or chosen) and self._config.from_unsloth:
            raise Refusal(
                "lora_B_layout",
                "EXPERT_LAYOUT",
                "Unsloth has packed expert factors in two orders, and this config names neither. Upload with "
                "--expert-layout grouped_by_expert (Unsloth before 2026-09-17) or rank_major (PEFT's order).",
            )
        return (marked or chosen) == EXPERT_LAYOUTS[1]

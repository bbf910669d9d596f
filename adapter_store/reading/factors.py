"""Turns pairs of PEFT's factors into each canonical module's LoRA, by the rules on shape, rank, type and alignment."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from adapter_store.reading.changes import Factors, Lora, PackOptions
from adapter_store.reading.config import AdapterConfig
from adapter_store.reading.experts import FactorPair, StackedExperts
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.keys import VOCABULARY_PATHS, Site, TensorGroup
from adapter_store.reading.misfits import FLATTENED, SAVE_AGAIN, TRANSPOSED, check_shape
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.adapter_files import CONFIG_FILE
from loradock.formats.packed import DTYPES, RANK_MULTIPLE
from loradock.model.description import Model

_BF16_OVERFLOW = float.fromhex("0x1.ffp127")  # the smallest fp32 value that rounds to infinity
_FP32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class LoraReader:
    file: TensorFile
    config: AdapterConfig
    model: Model
    options: PackOptions
    max_rank: int
    findings: Findings

    def read(self, groups: dict[Site, TensorGroup]) -> list[Lora]:
        pairs = []
        for site, group in groups.items():
            with self.findings:
                if any(part.startswith("lora_") for part in group.parts):
                    pairs.append(self._pair(site, group))
        stacked = StackedExperts(pairs, self.model, self.config, self.options.expert_layout)
        modules: dict[str, dict[int, Factors]] = defaultdict(dict)
        trained = False
        for pair in pairs:
            with self.findings:
                if isinstance(pair.site.expert, str):
                    names, experts = stacked.split(pair)
                else:
                    names = pair.site.modules
                    experts = {pair.site.expert or 0: self._plain(pair)}
                first = next(iter(experts.values()))
                self._check_rank(pair, len(first.a))
                self._add(modules, pair, names, experts)
                trained |= self._check_values(pair, first.scale)
        if pairs and not trained:
            self.findings.warnings.append("Every LoRA delta is zero: the factors look untrained, and change nothing.")
        if self.model.declares_tied and self.config.ensure_weight_tying:
            with self.findings:
                self._tie(modules)
        self._warn_of_missing_experts(modules)
        return [self._choose_type(name, modules[name]) for name in self.model.modules if name in modules]

    def _warn_of_missing_experts(self, modules: dict[str, dict[int, Factors]]) -> None:
        for name, experts in modules.items():
            count = self.model.modules[name].experts
            if len(experts) < count:
                self.findings.warnings.append(f"Only {len(experts)} of the {count} experts of {name} are adapted.")
                return

    def _pair(self, site: Site, group: TensorGroup) -> FactorPair:
        embedding = site.modules == ("embed_tokens",)
        needed = ["lora_embedding_A", "lora_embedding_B"] if embedding else ["lora_A", "lora_B"]
        present = next(tensor for part, tensor in group.parts.items() if part.startswith("lora_"))
        if self.config.lora_bias and not embedding and not isinstance(site.expert, str):
            needed.append("lora_B.bias")
        elif bias := group.parts.get("lora_B.bias"):
            raise Refusal(bias.name, "CONFIG_MISMATCH", f'PEFT would ignore it. Set "lora_bias" in {CONFIG_FILE}.')
        if missing := [part for part in needed if part not in group.parts]:
            raise Refusal(present.name, "MISSING_PARTNER", f"its {missing[0]} is missing. Save the adapter again.")
        a = group.parts[needed[0]]
        b = group.parts[needed[1]]
        for tensor in (a, b):
            if len(tensor.shape) != 2:
                cause = FLATTENED if len(tensor.shape) == 1 else SAVE_AGAIN
                raise Refusal(tensor.name, "SHAPE", f"its shape {list(tensor.shape)} is not a matrix's. {cause}")
        if a.shape[0] != b.shape[1]:
            cause = TRANSPOSED if a.shape[1] == b.shape[0] else SAVE_AGAIN
            raise Refusal(b.name, "SHAPE", f"its shape {list(b.shape)} does not fit A's {list(a.shape)}. {cause}")
        if (a.dtype == "F8_E4M3") != (b.dtype == "F8_E4M3"):
            raise Refusal(a.name, "MIXED_FP8", f"A is {a.dtype} but B is {b.dtype}. Save both as FP8, or neither.")
        return FactorPair(site, group.path, a, b, group.parts.get("lora_B.bias"))

    def _plain(self, pair: FactorPair) -> Factors:
        modules = [self.model.modules[name] for name in pair.site.modules]
        rank = pair.a.shape[0]
        outputs = sum(module.out_features for module in modules)
        if pair.a.shape[1] == pair.b.shape[0] != outputs == modules[0].in_features == rank:
            raise Refusal(pair.a.name, "SHAPE", f"its shape is {list(pair.a.shape)}. {TRANSPOSED}")
        check_shape(pair.a, (rank, modules[0].in_features))
        check_shape(pair.b, (outputs, rank))
        if pair.bias:
            check_shape(pair.bias, (outputs,))
        # A module that was targeted as a parameter, as routers are, is known to the patterns by its weight.
        weight = f"{pair.path}.weight"
        as_parameter = any(f".{weight}".endswith(f".{target}") for target in self.config.target_parameters)
        expected, scale = self.config.rank_and_scale(weight if as_parameter else pair.path)
        if rank != expected:
            self._check_rank(pair, rank)
            raise Refusal(
                pair.a.name,
                "CONFIG_MISMATCH",
                f"its rank is {rank}, but r and rank_pattern give {expected}, so its scale is unknown. Use the "
                f"{CONFIG_FILE} that was saved with these weights.",
            )
        if pair.bias is None:
            return Factors(pair.a.values, pair.b.values.T, scale)
        with np.errstate(invalid="ignore"):  # NaN and infinity are refused later, with the factors'
            bias = self.file.read(pair.bias.values).astype(np.float64) * scale
        return Factors(pair.a.values, pair.b.values.T, scale, bias)

    def _check_rank(self, pair: FactorPair, rank: int) -> None:
        if rank > self.max_rank:
            raise Refusal(
                pair.a.name,
                "RANK_LIMIT",
                f"rank {rank} is above the limit of {self.max_rank}. Train a lower rank, or raise the store's "
                "--max-upload-rank and the executors' --max-rank.",
            )

    def _add(
        self,
        modules: dict[str, dict[int, Factors]],
        pair: FactorPair,
        names: tuple[str, ...],
        experts: dict[int, Factors],
    ) -> None:
        """Gives each module of a fused site all of A and its own columns of B."""
        interleaved = len(names) > 1 and self.model.matrices[names[0]].interleaved
        end = 0
        for index, name in enumerate(names):
            start = end
            end += self.model.modules[name].out_features
            own = slice(index, None, len(names)) if interleaved else slice(start, end)
            if modules[name].keys() & experts.keys():
                raise Refusal(pair.a.name, "DUPLICATE", f"other tensors adapt {name} too. Keep one set.")
            for expert, factors in experts.items():
                bias = None if factors.bias is None else factors.bias[own]
                modules[name][expert] = Factors(factors.a, factors.b[:, own], factors.scale, bias)
            if pair.a.dtype == "F8_E4M3" and not self._stays_wide(name):
                self._check_alignment(pair, name)

    def _check_alignment(self, pair: FactorPair, name: str) -> None:
        module = self.model.modules[name]
        other_way = "Upload the 16-bit adapter with --fp8 instead."
        for tensor, dimension, size, way_out in (
            (pair.a, "rank", 0 if self.options.pad else pair.a.shape[0], "Upload with --pad to fill it with zeros."),
            (pair.a, "input width", module.in_features, other_way),
            (pair.b, "output width", module.out_features, other_way),
        ):
            if size % RANK_MULTIPLE:
                self.findings.refuse(
                    tensor.name,
                    "RANK_ALIGNMENT" if dimension == "rank" else "WIDTH_ALIGNMENT",
                    f"{dimension} {size} is not a multiple of {RANK_MULTIPLE}, which FP8 adapters need. {way_out}",
                )

    def _check_values(self, pair: FactorPair, scale: float) -> bool:
        """Returns whether the pair changes anything."""
        a = self._absmax(pair.a)
        b = self._absmax(pair.b)
        bias = self._absmax(pair.bias) if pair.bias else 0.0
        if max(a, b) >= _BF16_OVERFLOW or abs(scale) * max(a * b, bias) > _FP32_MAX:
            raise Refusal(pair.path, "NOT_FINITE", "its values overflow to infinity when packed. Training diverged.")
        return bool(scale and (a * b or bias))

    def _absmax(self, tensor: Tensor) -> float:
        """Returns the tensor's absmax, or 0 if it is refused, so that its partners are checked too."""
        absmax = 0.0
        with self.findings:
            absmax = finite_absmax(self.file, tensor)
        return absmax

    def _tie(self, modules: dict[str, dict[int, Factors]]) -> None:
        """Gives the head the embedding's factors, transposed and under its own scale, as ensure_weight_tying does."""
        embedding = modules.get("embed_tokens", {}).get(0)
        head = modules.get("lm_head", {}).get(0)
        if embedding and head:
            if not (self.file.equal(embedding.a, head.b) and self.file.equal(embedding.b, head.a)):
                raise Refusal(
                    "ensure_weight_tying",
                    "TIED_WEIGHTS",
                    "the factors of embed_tokens and lm_head differ. If they were trained apart, set it to false.",
                )
        # PEFT ties a regex's targets only in some cases, and then it writes both pairs.
        elif (source := embedding or head) and not self.config.targets_by_regex:
            name = "lm_head" if embedding else "embed_tokens"
            _, scale = self.config.rank_and_scale(VOCABULARY_PATHS[name])
            modules[name] = {0: Factors(source.b, source.a, scale)}
            self.findings.note("Given the tied module's factors", name)

    def _stays_wide(self, name: str) -> bool:
        return self.model.modules[name].kind in ("router", "experts", "tower")

    def _choose_type(self, name: str, experts: dict[int, Factors]) -> Lora:
        module = self.model.modules[name]
        types = {view.dtype for factors in experts.values() for view in (factors.a, factors.b)}
        is_fp8 = DTYPES["F8_E4M3"] in types
        dtype = "F16" if types == {DTYPES["F16"]} else "BF16"
        if self._stays_wide(name):
            kinds = "vision towers" if module.kind == "tower" else "experts and routers"
            if is_fp8:
                self.findings.note(f"FP8 factors of {kinds} widened to the model's type", name)
            elif self.options.fp8:
                self.findings.note(f"Kept in 16 bits, as {kinds} always are", name)
        elif self.options.fp8 and (module.in_features % RANK_MULTIPLE or module.out_features % RANK_MULTIPLE):
            self.findings.note(f"Kept in 16 bits, because a width is not a multiple of {RANK_MULTIPLE}", name)
        elif is_fp8 or self.options.fp8:
            dtype = "F8_E4M3"
            self.findings.note("FP8 factors taken as they are, unscaled" if is_fp8 else "Quantised to FP8", name)
        for source in ("F32", "F16"):
            if dtype == "BF16" and DTYPES[source] in types:
                self.findings.note(f"Rounded from {DTYPES[source].name} to bfloat16", name)
        lora = Lora(name, experts, dtype)
        if lora.rank % RANK_MULTIPLE:
            self.findings.note(f"Rank padded with zeros to a multiple of {RANK_MULTIPLE}", name)
        return lora


def check_replacement(file: TensorFile, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Checks a tensor whose values take the place of the base's."""
    check_shape(tensor, shape)
    if tensor.dtype == "F8_E4M3":
        raise Refusal(tensor.name, "DTYPE", "only LoRA factors may be FP8. Save this weight in 16 or 32 bits.")
    finite_absmax(file, tensor)


def finite_absmax(file: TensorFile, tensor: Tensor) -> float:
    absmax = file.absmax(tensor)
    if not math.isfinite(absmax):
        what = "NaN" if math.isnan(absmax) else "infinity"
        raise Refusal(tensor.name, "NOT_FINITE", f"it holds {what}. Upload a checkpoint from before training diverged.")
    return absmax

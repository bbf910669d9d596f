"""Reads how a checkpoint is quantised. Any form that the loader does not know is refused here, by its setting."""

from dataclasses import dataclass
from typing import Any, Literal

from loradock.errors import FailedPrecondition
from loradock.model_files import ModelFiles

Packing = Literal["gptq", "gptq_v2", "awq", "bitsandbytes", "int4", "mxfp4", "mxfp4_blocks", "nvfp4", "modelopt"]

NF4_BLOCK = 64  # the only one that transformers asks bitsandbytes for
_MODELOPT_FILE = "hf_quant_config.json"
_MODELOPT_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4")
_GPTQ_FILE = "quantize_config.json"
_WHOLE_ROW = -1  # as a group_size
_COMPRESSED: dict[str, tuple[Packing, str, tuple[int, ...] | None]] = {  # with the weights' type and group sizes
    "pack-quantized": ("int4", "int", None),
    "mxfp4-pack-quantized": ("mxfp4", "float", (32,)),
    "nvfp4-pack-quantized": ("nvfp4", "float", (16,)),
}


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, int] | None  # of weights that share a scale


@dataclass(frozen=True)
class FourBit:
    packing: Packing
    group: int | None  # columns that share a scale; None for a whole row
    zero_points: bool = False
    act_order: bool = False  # as the config says. The loader goes by the tensors


@dataclass(frozen=True)
class _Settings:
    """One JSON object, and where it stands."""

    place: str
    written: dict[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.written.get(key)
        return default if value is None else value

    def table(self, key: str) -> "_Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refusal(key, "a JSON object")
        return _Settings(f"{self.place}{key}.", value)

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in allowed:
            raise self.refusal(key, " or ".join(map(repr, allowed)), default)
        return value

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.refusal(key, "none")

    def group_size(self, default: int | None = None) -> int | None:
        size = self.get("group_size", default)
        if size == _WHOLE_ROW:
            return None
        if not isinstance(size, int) or size < 1:
            raise self.refusal("group_size", f"a positive number, or {_WHOLE_ROW}")
        return size

    def refusal(self, key: str, wanted: str, default: Any = None) -> FailedPrecondition:
        return FailedPrecondition(
            f"{self.place}{key} is {self.get(key, default)!r:.200}, which is not supported. loradock takes {wanted} "
            "there. Use another checkpoint of the model, such as the 16-bit one with --quantization fp8 or nf4."
        )


def read_quantization(files: ModelFiles) -> Fp8 | FourBit | None:
    config = _Settings("config.json: ", files.config())
    # In a vision checkpoint, transformers looks in both places.
    holder = config if config.get("quantization_config") else config.table("text_config")
    settings = holder.table("quantization_config")
    if not settings.get("quant_method"):
        if written := files.read_json(_MODELOPT_FILE):
            return _modelopt(_Settings(f"{_MODELOPT_FILE}: ", written))
        if written := files.read_json(_GPTQ_FILE):
            settings = _Settings(f"{_GPTQ_FILE}: ", {"quant_method": "gptq"} | written)
    if not settings.written:
        return None
    return _METHODS[settings.choice("quant_method", tuple(_METHODS))](settings)


def _fp8(settings: _Settings) -> Fp8:
    return Fp8(_block(settings, "weight_block_size"))


def _block(settings: _Settings, key: str) -> tuple[int, int] | None:
    match settings.get(key) or None:
        case None:
            return None
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise settings.refusal(key, "two positive numbers")


def _modelopt(settings: _Settings) -> Fp8 | FourBit:
    if settings.get("quantization"):
        settings = settings.table("quantization")
    if settings.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION")) != "MIXED_PRECISION":
        return _modelopt_form(settings)
    layers = settings.table("quantized_layers")
    return _one_form(settings, "quantized_layers", {_modelopt_form(layers.table(name)) for name in layers.written})


def _modelopt_form(settings: _Settings) -> Fp8 | FourBit:
    if settings.choice("quant_algo", _MODELOPT_ALGORITHMS) == "FP8":
        return _fp8(settings)
    settings.forbid("pre_quant_scale", "has_zero_point")
    return FourBit("modelopt", settings.choice("group_size", (16,), 16))


def _gptq(settings: _Settings) -> FourBit:
    settings.choice("bits", (4,))
    settings.choice("pack_dtype", ("int32",), "int32")
    settings.forbid("is_marlin_format", "rotation", "adapter")
    # A pattern that begins with -: leaves modules in 16 bits. Any other may give them settings of their own.
    if any(own and not pattern.startswith("-:") for pattern, own in settings.table("dynamic").written.items()):
        raise settings.refusal("dynamic", "only patterns that begin with '-:' or set nothing")
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    packing = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    return FourBit(packing, settings.group_size(128), not settings.get("sym", True), bool(settings.get("desc_act")))


def _awq(settings: _Settings) -> FourBit:
    settings.choice("bits", (4,), 4)
    settings.choice("zero_point", (True,), True)
    settings.forbid("rotation", "adapter")
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm", "GEMM"), "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.refusal("backend", "any other")
    return FourBit("awq", settings.group_size(128), zero_points=True)


def _bitsandbytes(settings: _Settings) -> FourBit:
    settings.forbid("load_in_8bit")
    settings.choice("bnb_4bit_quant_type", ("nf4",), "fp4")
    return FourBit("bitsandbytes", NF4_BLOCK)


def _mxfp4(settings: _Settings) -> FourBit:
    """Returns the form of gpt-oss's own checkpoints."""
    return FourBit("mxfp4_blocks", 32)


def _compressed_tensors(settings: _Settings) -> Fp8 | FourBit:
    settings.forbid("transform_config")
    if settings.get("sparsity_config"):  # a dense one only says that some weights are zero
        settings.table("sparsity_config").choice("format", ("dense",))
    groups = settings.table("config_groups")
    forms = {_compressed_group(settings, groups.table(name)) for name in groups.written}
    return _one_form(settings, "config_groups", forms)


def _one_form(settings: _Settings, key: str, forms: set[Fp8 | FourBit]) -> Fp8 | FourBit:
    """Returns the checkpoint's one form. FP8 without blocks may stand beside four bits, as its tensors say it all."""
    if any(isinstance(form, FourBit) for form in forms):
        forms = forms - {Fp8(None)}
    if len(forms) != 1:
        raise settings.refusal(key, "one form of weights, or one 4-bit form and FP8 without blocks")
    return forms.pop()


def _compressed_group(settings: _Settings, group: _Settings) -> Fp8 | FourBit:
    weights = group.table("weights")
    if (weights.get("type"), weights.get("num_bits")) == ("float", 8):
        weights.choice("symmetric", (True,), True)
        weights.choice("strategy", ("tensor", "channel", "block"))
        return Fp8(_block(weights, "block_structure"))
    named_in = group if group.get("format") else settings
    packing, kind, sizes = _COMPRESSED[named_in.choice("format", tuple(_COMPRESSED))]
    weights.choice("num_bits", (4,))
    weights.choice("type", (kind,), "int")
    group.forbid("output_activations")
    if sizes:
        weights.choice("symmetric", (True,), True)
        return FourBit(packing, weights.choice("group_size", sizes))
    group.forbid("input_activations")
    by_group = weights.choice("strategy", ("group", "channel")) == "group"
    size = weights.group_size() if by_group else None
    return FourBit(packing, size, not weights.get("symmetric", True), weights.get("actorder") in ("group", "dynamic"))


_METHODS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _mxfp4,
}

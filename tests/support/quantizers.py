"""Has each 4-bit format's own library pack a model and unpack it again: `python -m tests.support.quantizers FOLDER`.

It reads FOLDER/source, and writes FOLDER/CASE/narrow and FOLDER/CASE/wide. The libraries patch torch and transformers
as they are imported, so this is a process of its own. scripts/install_quantizers.sh installs them.
"""

import importlib.util
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.four_bit import is_projection, save_pair

GROUP = 32
SKIPPED = ["lm_head", "model.layers.0.mlp", "model.layers.1.self_attn.k_proj"]


def _projections(source):
    return {name: weight for name, weight in load_file(source / "model.safetensors").items() if is_projection(name)}


def _linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def _ranges(weight, groups):
    """Scales and zero points [rows, groups] that span each group's values."""
    grouped = weight[:, groups.argsort()].unflatten(1, (-1, GROUP))
    lowest = grouped.amin(2).clamp(max=0)
    scales = ((grouped.amax(2).clamp(min=0) - lowest) / 14).half().float()
    return scales, (-lowest / scales).ceil()


def _save_wide(folder, source, weights):
    shutil.copytree(source, folder / "wide")
    tensors = load_file(source / "model.safetensors") | {name: w.float().contiguous() for name, w in weights.items()}
    save_file(tensors, folder / "wide" / "model.safetensors", {"format": "pt"})


def bitsandbytes(folder, source, nested, skipped=None):
    """Loaded and saved by transformers, as a QLoRA run does."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Params4bit
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested, llm_int8_skip_modules=skipped
    )
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder / "narrow")
    coded = {name: weight for name, weight in model.named_parameters() if isinstance(weight, Params4bit)}
    _save_wide(folder, source, {name: dequantize_4bit(w.data, w.quant_state) for name, w in coded.items()})


def portable_bitsandbytes(folder, source):
    """With the library's own torch code for nested scales. Its CPU kernel only approximates the nearest 8-bit value."""
    importlib.import_module("bitsandbytes")
    operation = torch.ops.bitsandbytes.quantize_blockwise
    in_torch = partial(operation.default._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    with mock.patch.object(operation, "default", in_torch):
        bitsandbytes(folder, source, nested=True)


def compressed_tensors(folder, source, preset):
    """The library writes the config too. Only the choice of scales is ours."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = AutoModelForCausalLM.from_pretrained(source)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        args = module.quantization_scheme.weights
        weight = module.weight.data
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        grouped = weight.unflatten(1, (-1, args.group_size))
        scales, zeros = calculate_qparams(grouped.amin(2), grouped.amax(2), args, global_scale)
        module.weight_scale.data = scales
        module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "narrow")
    compressor.update_config(folder / "narrow")
    compressor.decompress_model(model)
    _save_wide(folder, source, {f"{name}.weight": module.weight.data for name, module in modules.items()})


def gptqmodel(folder, source, form, act_order):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=4, group_size=GROUP, sym=False, desc_act=act_order, format=form, act_group_aware=False)
    packed = {}
    for name, weight in _projections(source).items():
        rows, columns = weight.shape
        weight[::3] = weight[::3].abs()  # their zero points are 0, which v1 cannot hold without borrowing
        groups = (torch.randperm(columns) if act_order else torch.arange(columns)).int() // GROUP
        module = TorchLinear(
            bits=4, group_size=GROUP, sym=False, desc_act=act_order, in_features=columns, out_features=rows, bias=False
        )
        module.pack_original(_linear(weight), *_ranges(weight, groups), groups)
        values = module.dequantize_weight().T
        if form == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
        packed[name] = {key: getattr(module, key) for key in ("qweight", "qzeros", "scales", "g_idx")}, values
    save_pair(folder, source, config.to_dict(), packed)


def autoawq(folder, source):
    # The package's own start imports all its models, which need an older transformers. Its layers do not.
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    packed = {}
    for name, weight in _projections(source).items():
        scales, zeros = _ranges(weight, torch.arange(weight.shape[1]))
        module = WQLinear_GEMM.from_linear(_linear(weight), 4, GROUP, scales=scales.T, zeros=zeros.T)
        packed[name] = module.state_dict(), dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, GROUP).T
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    save_pair(folder, source, config, packed)


def modelopt(folder, source):
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    packed = {}
    for name, weight in _projections(source).items():
        tensor, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
        values = tensor.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
        packed[name] = (
            {"weight": tensor._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale},
            values,
        )
    save_pair(folder, source, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, packed)


_FP32 = 1e-6
_FP16 = 2**-11
_BF16 = 2**-7  # two roundings
# What writes each, and the rounding of the type that its library unpacks to.
CASES = {
    "nf4": (partial(bitsandbytes, nested=False), _FP32),
    "nf4-nested": (partial(bitsandbytes, nested=True), _FP32),
    "nf4-portable": (portable_bitsandbytes, _FP32),
    "nf4-dynamic": (partial(bitsandbytes, nested=True, skipped=SKIPPED), _FP32),
    "w4a16": (partial(compressed_tensors, preset="W4A16"), _FP32),
    "w4a16-asymmetric": (partial(compressed_tensors, preset="W4A16_ASYM"), _FP32),
    "mxfp4": (partial(compressed_tensors, preset="MXFP4A16"), _FP32),
    "nvfp4": (partial(compressed_tensors, preset="NVFP4A16"), _BF16),
    "nvfp4-activations": (partial(compressed_tensors, preset="NVFP4"), _BF16),
    "awq": (autoawq, _FP16),
    "modelopt": (modelopt, _FP32),
    "gptq": (partial(gptqmodel, form="gptq", act_order=False), _FP16),
    "gptq-act-order": (partial(gptqmodel, form="gptq", act_order=True), _FP16),
    "gptq-v2": (partial(gptqmodel, form="gptq_v2", act_order=True), _FP16),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    root = Path(sys.argv[1])
    for case in sys.argv[2:] or CASES:
        write, _ = CASES[case]
        write(root / case, root / "source")

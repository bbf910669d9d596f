"""Small packers for each 4-bit format. Each makes up a matrix, and returns its tensors and the weights they mean.

They share no code with the loader. test_four_bit_libraries.py holds the loader to the formats' own libraries.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from gpu_executor.core.model.config import read_config
from gpu_executor.core.model.linear import Precision
from gpu_executor.core.model.loading.weights import load_weights, open_checkpoint
from loradock.model.shards import shard_of
from loradock.model.tying import vocabulary_tensors
from loradock.model_files import ModelFiles
from loradock_kernels import reference
from loradock_kernels.code_tables import NF4
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.matmul import dequantize

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(codes, positions=range(8)):
    """Eight codes of the last dimension in each int32."""
    eights = codes.unflatten(-1, (-1, 8))
    return sum(eights[..., code] << (4 * position) for position, code in enumerate(positions)).int().contiguous()


def _integers(rows, columns, group, symmetric, act_order):
    groups = torch.arange(columns) // (group or columns)
    count = int(groups[-1]) + 1
    if act_order:
        groups = groups[torch.randperm(columns)]
    codes = torch.randint(16, (rows, columns))
    zeros = torch.full((rows, count), 8) if symmetric else torch.randint(16, (rows, count))
    scales = (0.005 + 0.01 * torch.rand(rows, count)).half()
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(rows, columns, group, version=1, symmetric=False, act_order=False):
    codes, zeros, scales, groups, weight = _integers(rows, columns, group, symmetric, act_order)
    stored_zeros = _words(zeros.T) - (0x11111111 if version == 1 else 0)
    tensors = {"qweight": _words(codes).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": groups}
    return tensors | {"bias": torch.zeros(rows).half()}, weight


def awq(rows, columns, group):
    codes, zeros, scales, _, weight = _integers(rows, columns, group, symmetric=False, act_order=False)
    positions = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, positions), "qzeros": _words(zeros.T, positions), "scales": scales.T}, weight


def w4a16(rows, columns, group, symmetric=True, act_order=False):
    codes, zeros, scales, groups, weight = _integers(rows, columns, group, symmetric, act_order)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor([rows, columns])}
    if not symmetric:
        tensors["weight_zero_point"] = _words(zeros.T).T
    if act_order:
        tensors["weight_g_idx"] = groups
    return tensors, weight


def _fp4(rows, columns, scales):
    codes = torch.randint(16, (rows, columns))
    weight = _FP4[codes] * scales.repeat_interleave(columns // scales.shape[1], 1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), weight


def mxfp4(rows, columns):
    exponents = torch.randint(-7, -4, (rows, columns // 32))
    packed, weight = _fp4(rows, columns, 2.0**exponents)
    return {"weight_packed": packed, "weight_scale": (exponents + 127).to(torch.uint8)}, weight


def nvfp4(rows, columns, modelopt=False):
    scales = (100 + 300 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    divisor = 8000 + 16000 * torch.rand(1)  # unlike that of the part beside it
    packed, weight = _fp4(rows, columns, scales.float() / divisor)
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(0.1)}
    else:
        tensors = {"weight_packed": packed, "weight_global_scale": divisor, "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": scales}, weight


def bitsandbytes(rows, columns, nested, storage=torch.uint8):
    codes = torch.randint(16, (rows * columns,))
    blocks = len(codes) // 64
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [rows, columns]}
    scales = 0.05 + 0.1 * torch.rand(blocks)
    tensors = {"weight.absmax": scales, "weight.quant_map": torch.tensor(NF4)}
    if nested:
        table = torch.linspace(-1, 1, 256) ** 3
        scale_codes = torch.randint(256, (blocks,))
        absmax = 0.02 + 0.05 * torch.rand(-(-blocks // 256))
        scales = table[scale_codes] * absmax[torch.arange(blocks) // 256] + 0.1
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.1}
        tensors["weight.absmax"] = scale_codes.to(torch.uint8)
        tensors |= {"weight.nested_absmax": absmax, "weight.nested_quant_map": table}
    tensors["weight"] = (16 * codes[0::2] + codes[1::2]).to(torch.uint8).view(storage)[:, None]
    tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8)
    return tensors, (torch.tensor(NF4)[codes].view(-1, 64) * scales[:, None]).view(rows, columns)


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
# The quantization_config, and the packer.
FORMATS = {
    "gptq": (GPTQ | {"sym": True, "group_size": 64}, partial(gptq, group=64, symmetric=True)),
    "gptq act-order": (GPTQ | {"desc_act": True}, partial(gptq, group=32, act_order=True)),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}, partial(gptq, group=None, version=2)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, partial(awq, group=32)),
    "w4a16": (compressed("pack-quantized", strategy="channel"), partial(w4a16, group=None)),
    "w4a16 act-order": (
        compressed("pack-quantized", strategy="group", group_size=32, symmetric=False, actorder="group"),
        partial(w4a16, group=32, symmetric=False, act_order=True),
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", type="float", strategy="group", group_size=32), mxfp4),
    "nvfp4": (compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16), nvfp4),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)),
    "nf4": (BITSANDBYTES, partial(bitsandbytes, nested=False, storage=torch.bfloat16)),
    "nf4 nested": (BITSANDBYTES, partial(bitsandbytes, nested=True)),
}


def is_projection(name):
    return name.endswith("_proj.weight")


def make_pair(folder, source, form, chosen=is_projection, seed=0):
    """A 4-bit checkpoint of the source's shape, and an fp32 one with the same values."""
    torch.manual_seed(seed)
    config, packer = FORMATS[form]
    original = load_file(source / "model.safetensors")
    packed = {name: packer(*weight.shape) for name, weight in original.items() if chosen(name)}
    return save_pair(folder, source, config, packed)


def save_pair(folder, source, config, packed):
    """`packed` has, by the name of each weight to replace, its tensors and its values."""
    wide = load_file(source / "model.safetensors")
    narrow = dict(wide)
    for name, (tensors, weight) in packed.items():
        wide[name] = weight.float()
        del narrow[name]
        narrow = {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()} | narrow
    for kind, tensors in (("narrow", narrow), ("wide", wide)):
        shutil.copytree(source, folder / kind)
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, folder / kind / "model.safetensors", {"format": "pt"})
    set_quantization(folder / "narrow", config)
    return folder / "narrow", folder / "wide"


def set_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def loaded_weights(folder, keep_four_bit=True, keep_fp8=False, rank=0, ranks=1, **nf4):
    """Returns each linear layer's weights [matrices, in, out] as the executor has them, and which are quantised."""
    files = ModelFiles(folder)
    config = read_config(files)
    checkpoint = open_checkpoint(files, config)
    precision = Precision(torch.float32, keep_fp8=keep_fp8, quantize=False, keep_four_bit=keep_four_bit, **nf4)
    vocabulary = vocabulary_tensors(config.model, checkpoint)
    weights = load_weights(checkpoint, shard_of(config.model, rank, ranks), vocabulary, precision, torch.device("cpu"))
    values = {"lm_head": weights.head.table}
    coded = {}
    for name, linear in weights.linears.items():
        matrices = linear.matrices
        if isinstance(matrices, FourBitMatrices):
            identity = torch.eye(2 * matrices.codes.shape[2])
            experts = range(len(matrices.codes))
            values[name] = torch.stack([reference._multiply_codes(identity, matrices, index) for index in experts])
            coded[name] = matrices
        else:
            values[name] = torch.stack([dequantize(matrices, index).T for index in range(len(matrices.weight))])
            if matrices.scales is not None:
                coded[name] = matrices
    return values, coded

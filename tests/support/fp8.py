"""FP8 checkpoints in each published form."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from testkit.models import make_model

CHANNELS = {"all": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
# The config, and the block that shares a scale.
FP8_FORMS = {
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, (None, None)),
    "channel": ({"quant_method": "compressed-tensors", "config_groups": CHANNELS}, (1, None)),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, None)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, (None, None)),
    "block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128)),
}


def make_fp8_pair(folder, model_type, form, intermediate_size=272):
    """An FP8 checkpoint, and an fp32 one with the same values."""
    # More than one block, and a ragged one.
    sizes = {"hidden_size": 192, "head_dim": 64, "intermediate_size": intermediate_size}
    wide = make_model(folder / "wide", model_type, initializer_range=0.05, **sizes)
    narrow = shutil.copytree(wide, folder / "narrow")
    (quantization, block), tensors = FP8_FORMS[form], load_file(wide / "model.safetensors")
    stored = dict(tensors)
    for name, weight in tensors.items():
        if "_proj" in name and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            height, span = (size or whole for size, whole in zip(block, weight.shape, strict=True))
            absmax = torch.nn.functional.max_pool2d(weight.abs()[None], (height, span), ceil_mode=True)[0]
            scales = absmax / 448 * (1 + torch.rand_like(absmax) * 3)  # unlike their neighbours, so a mix-up shows
            spread = scales.repeat_interleave(height, 0).repeat_interleave(span, 1)[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv" if form == "block" else f"{name}_scale"] = (
                scales.squeeze() if block == (None, None) else scales
            )
            if block == (None, None):
                stored[name.replace("weight", "input_scale")] = torch.tensor(0.01)
            tensors[name] = stored[name].float() * spread
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    save_file(stored, narrow / "model.safetensors", {"format": "pt"})
    config = json.loads((narrow / "config.json").read_text()) | {"quantization_config": quantization}
    (narrow / "config.json").write_text(json.dumps(config))
    return narrow, wide

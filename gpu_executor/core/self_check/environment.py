"""Gathers the facts about a machine that a bug report needs."""

import platform

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from gpu_executor.core.runner.hardware import Hardware, driver_version
from loradock import __version__


def describe_environment(hardware: Hardware | None) -> dict[str, str]:
    """Returns those facts by name. `hardware` is None if no device could be chosen."""
    found = {}
    if hardware is not None:
        found["device"] = hardware.name
    if hardware is not None and hardware.gpu:
        found["compute capability"] = "{}.{}".format(*hardware.capability)
        found["assembler"] = f"ptxas {get_ptxas(10 * hardware.capability[0]).version}"
        found["cuDNN"] = str(torch.backends.cudnn.version())
    if driver := driver_version():
        found["driver"] = driver
    if torch.version.cuda:
        found["CUDA"] = torch.version.cuda
    return found | {
        "loradock": __version__,
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
    }

"""Which device the engine runs on."""

import logging
from dataclasses import dataclass

import torch

from loradock.errors import FailedPrecondition

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    triton: bool  # otherwise the kernels' twins
    fp8: bool  # whether its kernels can read E4M3

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"


def find_hardware(choice: str) -> Hardware:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return Hardware(torch.device("cpu"), "cpu", triton=False, fp8=True)
    if not torch.cuda.is_available():
        raise FailedPrecondition(
            f"--device cuda: torch {torch.__version__} sees no GPU. Use --device cpu to go without."
        )
    name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if capability < (8, 0):
        raise FailedPrecondition(f"The {name} has compute capability {capability}, and loradock needs 8.0 or higher.")
    if capability < (8, 9):
        log.warning("The %s cannot compute in FP8, so FP8 adapters and checkpoints are widened as they load.", name)
    return Hardware(torch.device("cuda", torch.cuda.current_device()), name, triton=True, fp8=capability >= (8, 9))

"""Chooses the device that the engine runs on, and says why if that is not the machine's card."""

import logging
import os
import re
import subprocess
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gpu_executor.core.runner.launcher import launcher_problem
from loradock.errors import FailedPrecondition
from loradock_kernels.choices import Chip
from loradock_kernels.names import CUDNN_ATTENTION, GROUPED_MM, SCALED_MM

log = logging.getLogger(__name__)

ROOT = Path("/")  # of /sys, /proc and /dev

_CPU_FLAG = "--device cpu (LORADOCK_DEVICE=cpu)"
_MIN_CAPABILITY = (8, 0)
_FP8_CAPABILITY = (8, 9)
_GROUPED_MM_MAJORS = (9, 10)  # elsewhere torch loops over the experts on the host
_BLOCK_SCALES_CUDA = (12, 9)  # from here on cuBLAS takes block scales, on Hopper alone
# By CUDA's major version, from NVIDIA's table of minor version compatibility.
_MIN_DRIVER = {12: 525, 13: 580}

_PCI_NVIDIA = 0x10DE
_PCI_DISPLAY_CLASS = 0x03  # a card's sound chip and an NVSwitch have others
# NVIDIA's PCI device ids rise with each generation. Ampere's begin at 0x2000, and one late Turing chip lies above that.
_PCI_FIRST_AMPERE = 0x2000
_PCI_LATE_TURING = range(0x2180, 0x2200)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    triton: bool  # otherwise the torch fallbacks
    fp8: bool  # whether its kernels can read E4M3
    capability: tuple[int, int] = (0, 0)
    libraries: frozenset[str] = frozenset()  # the names of the library kernels that this torch has for it
    launcher_problem: str | None = None  # why Triton can launch nothing here

    @classmethod
    def card(cls, device: torch.device, name: str, capability: tuple[int, int]) -> "Hardware":
        cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
        libraries = {
            CUDNN_ATTENTION: torch.backends.cudnn.is_available(),
            GROUPED_MM: capability[0] in _GROUPED_MM_MAJORS,
            SCALED_MM: capability[0] == 9 and cuda >= _BLOCK_SCALES_CUDA,
        }
        found = frozenset(name for name, present in libraries.items() if present)
        return cls(device, name, True, capability >= _FP8_CAPABILITY, capability, found)

    @property
    def chip(self) -> Chip:
        return Chip(self.triton, self.fp8, self.capability, self.libraries)

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"


_CPU = Hardware(torch.device("cpu"), "cpu", triton=False, fp8=True)


@dataclass(frozen=True)
class _Card:
    """An NVIDIA card on the PCI bus. A container sees its host's."""

    too_old: bool
    passed_through: bool  # kept for a virtual machine


def find_hardware(choice: str) -> Hardware:
    """Returns the device to use.

    Under `auto`, a card that could be made to work is refused, and one that is not ours to use gets a warning.
    """
    if choice == "cpu":
        return _CPU
    # torch gives its reasons as warnings of many lines.
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        return _gpu()

    driver = driver_version()
    cards = _cards()
    if reason := _why_no_card_is_ours(driver, cards):
        if choice == "cuda":
            raise _refusal(reason)
        log.warning("Running on the CPU. %s, or choose the CPU with %s.", reason, _CPU_FLAG)
        return _CPU
    if driver or cards:
        complaint = str(complaints[0].message) if complaints else ""
        raise _refusal(_why_torch_sees_no_card(driver, complaint))
    if choice == "cuda":
        raise _refusal("--device cuda finds no NVIDIA card on this machine: use a machine that has one")
    return _CPU


def share_cores(processes: int) -> None:
    """Unless OMP_NUM_THREADS says otherwise. torch counts the cores that it may run on, but not a container's quota."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    cores = torch.get_num_threads()
    with suppress(OSError, ValueError):  # there is no file, or the quota is `max`
        quota, period = map(int, (ROOT / "sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    torch.set_num_threads(max(cores // processes, 1))


def driver_version() -> str | None:
    """Returns the version of the NVIDIA driver that is loaded, such as "580.65.06"."""
    try:
        text = (ROOT / "proc/driver/nvidia/version").read_text()
    except OSError:
        text = _ask_nvidia_smi()  # WSL and some sandboxes have a driver without that file
    version = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", text.partition("\n")[0])
    return version[0] if version else None


def _refusal(problem: str) -> FailedPrecondition:
    return FailedPrecondition(f"{problem}, or run on the CPU with {_CPU_FLAG}.")


def _gpu() -> Hardware:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about missing kernels, which get a sentence below
            name = torch.cuda.get_device_name()
    except RuntimeError as error:
        raise _refusal(_failed_to_start(str(error))) from error

    capability = torch.cuda.get_device_capability()
    has = f"The {name} has compute capability {capability[0]}.{capability[1]}"
    if capability < _MIN_CAPABILITY:
        raise _refusal(f"{has}, and loradock needs 8.0 or higher: use a newer card")
    if torch.version.cuda:  # a ROCm build has other kernels and another launcher
        built_for = torch.cuda.get_arch_list()
        if built_for and not any(_runs_on(architecture, capability) for architecture in built_for):
            raise _refusal(
                f"{has}, and torch {torch.__version__} has kernels only for {', '.join(built_for)}: "
                "install a torch built for this card"
            )

    hardware = Hardware.card(torch.device("cuda", torch.cuda.current_device()), name, capability)
    if not hardware.fp8:
        log.warning("The %s cannot compute in FP8, so FP8 adapters and checkpoints are widened as they load.", name)
    return replace(hardware, launcher_problem=launcher_problem()) if torch.version.cuda else hardware


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Returns whether code for this target runs on the card.

    sm_86 is machine code for 8.6 and later 8.x, sm_90a for 9.0 alone, and compute_90 is PTX for 9.0 and later.
    """
    target = divmod(int(re.sub(r"\D", "", architecture)), 10)
    if architecture.endswith("a"):
        return target == capability
    if architecture.startswith("compute_"):
        return target <= capability
    return target[0] == capability[0] and target <= capability


def _why_no_card_is_ours(driver: str | None, cards: list[_Card]) -> str | None:
    """Returns the reason in those cases where someone may well have meant the CPU, or no repair would help."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU: unset it"
    if not driver and not cards:
        return None
    if cards and all(card.too_old for card in cards):
        return "This machine's NVIDIA card is older than compute capability 8.0, which loradock needs: use a newer card"
    if cards and all(card.passed_through or card.too_old for card in cards):
        return "This machine's NVIDIA card is bound to vfio-pci, for a virtual machine: run loradock in there"
    if _may_open_a_card():
        return None
    if _in_container():
        return "This container has no access to its host's NVIDIA card: start it with a GPU (docker run --gpus all)"
    if driver:
        return "This process may not open the NVIDIA card: give it access to /dev/nvidia*, or ask for a GPU for the job"
    return None


def _why_torch_sees_no_card(driver: str | None, complaint: str) -> str:
    build = f"torch {torch.__version__}"
    cuda = torch.version.cuda
    if not cuda:
        return (
            f"This machine has an NVIDIA card, but {build} is built without CUDA: "
            "install a CUDA build, such as PyPI's, in its place"
        )
    needed = _MIN_DRIVER.get(int(cuda.partition(".")[0]))
    wanted = f"driver {needed} or newer" if needed else f"a driver for CUDA {cuda}"
    if not driver:
        return f"This machine has an NVIDIA card, but NVIDIA's driver is not loaded: install {wanted} and reboot"

    too_old = int(driver.partition(".")[0]) < needed if needed else "too old" in complaint
    if too_old:
        return (
            f"The NVIDIA driver is {driver}, and {build} (CUDA {cuda}) needs {wanted}: "
            "update the driver, install a torch built for an older CUDA"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and not complaint:
        return f"{build} finds no card under CUDA_VISIBLE_DEVICES={visible!r}: name one that `nvidia-smi -L` lists"
    return _failed_to_start(complaint or "it finds no device")


def _failed_to_start(complaint: str) -> str:
    cause = complaint.partition("\n")[0].partition(" (Triggered internally")[0].rstrip(".")
    return (
        f"torch {torch.__version__} cannot use this machine's NVIDIA card ({cause}): "
        "see what nvidia-smi reports and reboot if the driver was just updated"
    )


def _cards() -> list[_Card]:
    cards = []
    for device in (ROOT / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError, ValueError):  # a sandbox may show a device and hide its files
            vendor = int((device / "vendor").read_text(), 16)
            base_class = int((device / "class").read_text(), 16) >> 16
            if vendor == _PCI_NVIDIA and base_class == _PCI_DISPLAY_CLASS:
                chip = int((device / "device").read_text(), 16)
                too_old = chip < _PCI_FIRST_AMPERE or chip in _PCI_LATE_TURING
                passed_through = (device / "driver").resolve().name == "vfio-pci"
                cards.append(_Card(too_old, passed_through))
    return cards


def _may_open_a_card() -> bool:
    nodes = [*ROOT.glob("dev/nvidia[0-9]*"), ROOT / "dev/dxg"]  # the last is WSL's
    return any(os.access(node, os.R_OK | os.W_OK) for node in nodes)


def _in_container() -> bool:
    marked = (ROOT / ".dockerenv").exists() or (ROOT / "run/.containerenv").exists()
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ or "container" in os.environ


def _ask_nvidia_smi() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return ""

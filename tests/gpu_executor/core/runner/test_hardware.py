"""The choice of device, on a stand-in for /sys, /proc and /dev, with torch's answers about CUDA made up."""

import warnings

import pytest
import torch

from gpu_executor.core.runner import hardware
from gpu_executor.core.runner.hardware import driver_version, find_hardware
from loradock.errors import FailedPrecondition
from loradock_kernels.names import GROUPED_MM, SCALED_MM

H100 = 0x2330
CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Oct  8 03:22:07 UTC 2024\n"
OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build  (root@host)\n"


class Machine:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.patch = monkeypatch

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def add_pci(self, chip=H100, vendor=0x10DE, kind=0x030200, bound_to=None):
        folder = f"sys/bus/pci/devices/{vendor:x}:{chip:x}"
        self.write(f"{folder}/vendor", f"{vendor:#06x}\n")
        self.write(f"{folder}/device", f"{chip:#06x}\n")
        self.write(f"{folder}/class", f"{kind:#08x}\n")
        if bound_to:
            (self.root / folder / "driver").symlink_to(f"../../drivers/{bound_to}")

    def load_driver(self, version="580.65.06", template=CLOSED_DRIVER):
        self.write("proc/driver/nvidia/version", template.format(version) + "GCC version:  gcc version 12.2.0\n")

    def add_card(self, driver="580.65.06", chip=H100):
        self.add_pci(chip)
        self.load_driver(driver)
        self.write("dev/nvidia0")

    def torch_complains(self, text):
        self.patch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(text, stacklevel=1)))

    def torch_sees(self, capability, built_for, launcher_problem=None):
        self.patch.setattr(torch.cuda, "is_available", lambda: True)
        self.patch.setattr(torch.cuda, "get_device_name", lambda: "card")
        self.patch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        self.patch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        self.patch.setattr(torch.cuda, "current_device", lambda: 0)
        self.patch.setattr(hardware, "launcher_problem", lambda: launcher_problem)  # the real one needs a driver


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST", "container"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path, monkeypatch)


def refusal(choice="auto"):
    with pytest.raises(FailedPrecondition) as caught:
        find_hardware(choice)
    sentence = str(caught.value)
    assert "\n" not in sentence
    assert ". " not in sentence
    assert sentence.endswith("--device cpu (LORADOCK_DEVICE=cpu).")
    assert not find_hardware("cpu").gpu
    return sentence


def assert_warns_unless_a_device_is_named(caplog, words):
    assert not find_hardware("cpu").gpu
    assert not caplog.records
    assert not find_hardware("auto").gpu
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert words in record.message
    assert "--device cpu" in record.message
    assert words in refusal("cuda")


def test_a_machine_without_a_card_takes_the_cpu_quietly(machine, caplog):
    machine.add_pci(vendor=0x8086, kind=0x030000)
    machine.add_pci(chip=0x22BA, kind=0x040300)  # NVIDIA's, but a sound chip
    machine.write("sys/bus/pci/devices/hidden/uevent")
    machine.write(".dockerenv")
    assert not find_hardware("auto").gpu
    assert not caplog.records
    assert "no NVIDIA card" in refusal("cuda")


@pytest.mark.parametrize(
    ("cuda", "driver", "needed"),
    [("13.0", "570.86.15", "driver 580"), ("12.8", "470.57.02", "driver 525"), ("14.0", "580.65.06", "for CUDA 14.0")],
)
def test_an_old_driver_is_named_with_the_one_needed(machine, recwarn, cuda, driver, needed):
    machine.add_card(driver)
    machine.patch.setattr(torch.version, "cuda", cuda)
    machine.torch_complains("CUDA initialization: The NVIDIA driver on your system is too old (found version 12080).")
    sentence = refusal()
    assert driver in sentence
    assert needed in sentence
    assert not recwarn


def test_a_cpu_build_of_torch_beside_a_card_is_refused(machine):
    machine.add_card()
    machine.patch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in refusal()


@pytest.mark.parametrize("bound_to", [None, "nouveau"])
def test_a_card_without_its_driver_is_refused(machine, bound_to):
    machine.add_pci(bound_to=bound_to)
    assert "not loaded: install driver 580" in refusal()


def test_any_other_failure_is_refused_in_torchs_words(machine):
    machine.add_card()
    machine.torch_complains("Error 802: system not yet initialized (Triggered internally at CUDAFunctions.cpp:109.)")
    assert "(Error 802: system not yet initialized)" in refusal()


def test_naming_a_card_that_is_not_there_is_refused(machine):
    machine.add_card()
    machine.patch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES='7'" in refusal()


def test_a_container_that_was_given_a_card_must_be_able_to_use_it(machine):
    machine.add_card("570.86.15")
    machine.write(".dockerenv")
    assert "570.86.15" in refusal()


@pytest.mark.parametrize("marker", [".dockerenv", "run/.containerenv"])
@pytest.mark.parametrize("host_has_driver", [True, False])
def test_a_container_without_access_to_the_hosts_card_warns(machine, caplog, marker, host_has_driver):
    machine.add_pci()
    machine.write(marker)
    if host_has_driver:
        machine.load_driver()
    assert_warns_unless_a_device_is_named(caplog, "--gpus all")


def test_a_job_that_was_given_no_card_warns(machine, caplog):
    machine.add_pci()
    machine.load_driver()
    assert_warns_unless_a_device_is_named(caplog, "/dev/nvidia*")


@pytest.mark.parametrize("value", ["", "-1"])
def test_hiding_the_cards_chooses_the_cpu_and_is_logged(machine, caplog, value):
    machine.add_card("470.57.02")
    machine.patch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert_warns_unless_a_device_is_named(caplog, "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("chip", [0x128B, 0x1EB8, 0x2184], ids=["GT 710", "T4", "GTX 1660"])
def test_no_driver_is_demanded_for_a_card_that_could_never_serve(machine, caplog, chip):
    machine.add_card("470.57.02", chip)
    assert_warns_unless_a_device_is_named(caplog, "older than")


def test_an_old_card_does_not_excuse_a_new_one(machine):
    machine.add_pci(0x128B)
    machine.add_pci(0x20B0)
    assert "not loaded" in refusal()


def test_a_card_kept_for_a_virtual_machine_warns(machine, caplog):
    machine.add_pci(bound_to="vfio-pci")
    assert_warns_unless_a_device_is_named(caplog, "vfio-pci")


@pytest.mark.parametrize(
    ("capability", "built_for"),
    [((8, 9), ["sm_80"]), ((9, 0), ["sm_90a"]), ((12, 0), ["sm_90", "compute_90"]), ((10, 3), ["sm_100"])],
)
def test_a_card_that_torch_has_kernels_for_is_taken(machine, caplog, capability, built_for):
    machine.torch_sees(capability, built_for)
    found = find_hardware("auto")
    assert (found.device, found.name, found.triton, found.fp8) == (torch.device("cuda", 0), "card", True, True)
    assert found.chip.async_mma == (GROUPED_MM in found.libraries) == (capability in ((9, 0), (10, 3)))
    assert (SCALED_MM in found.libraries) == (capability == (9, 0))
    assert not caplog.records


@pytest.mark.parametrize(
    ("capability", "built_for"),
    [((12, 0), ["sm_80", "sm_90"]), ((8, 0), ["sm_86", "compute_86"]), ((10, 3), ["sm_100a"])],
)
def test_a_card_that_torch_has_no_kernels_for_is_refused(machine, capability, built_for):
    machine.torch_sees(capability, built_for)
    assert f"kernels only for {built_for[0]}" in refusal()


def test_a_working_card_that_is_too_old_is_refused(machine):
    machine.torch_sees((7, 5), ["sm_75"])
    assert "7.5, and loradock needs 8.0" in refusal()


def test_a_card_on_which_triton_cannot_launch_is_taken_with_the_reason(machine):
    machine.torch_sees((9, 0), ["sm_90"], launcher_problem="No compiler: install one")
    assert find_hardware("auto").launcher_problem == "No compiler: install one"


@pytest.mark.parametrize("template", [CLOSED_DRIVER, OPEN_DRIVER])
@pytest.mark.parametrize("version", ["580.65.06", "565.77"])
def test_the_drivers_version_is_read(machine, template, version):
    assert driver_version() is None
    machine.load_driver(version, template)
    assert driver_version() == version


def test_wsl_has_its_card_found_through_nvidia_smi(machine):
    machine.write("bin/nvidia-smi", "#!/bin/sh\necho 560.94\n").chmod(0o755)
    machine.write("dev/dxg")
    assert "560.94" in refusal()


@pytest.mark.parametrize(
    ("quota", "processes", "threads"),
    [("max 100000", 1, 16), ("250000 100000", 1, 2), ("max 100000", 4, 4), ("5 10", 1, 1)],
)
def test_a_cpu_takes_as_many_threads_as_its_containers_quota_pays_for(quota, processes, threads, tmp_path, monkeypatch):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text(quota + "\n")
    chosen = []
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    hardware.share_cores(processes)
    assert chosen == [threads]

"""Describes kernels that have failed."""

from collections.abc import Sequence
from typing import NamedTuple

from gpu_executor.protocol import shortened
from loradock.errors import FailedPrecondition

# What can be replaced, beside the kernels of loradock_kernels/names.py.
GRAPHS = "CUDA graphs"
NO_KERNEL = ""  # the fault lies in something that has no replacement


class KernelFault(NamedTuple):
    kernel: str
    finding: str
    crashed: bool = False  # it did not compile or launch. Otherwise it gave a wrong result
    only_fp8: bool = False  # only the rows of FP8 adapters were wrong


class KernelFailure(FailedPrecondition):
    """Some kernels do not compile, do not launch, or give wrong results."""

    def __init__(self, message: str, faults: Sequence[KernelFault], reason: str = "KERNEL_FAILED") -> None:
        super().__init__(message, reason)
        self.faults = faults

    @classmethod
    def of(cls, faults: Sequence[KernelFault]) -> "KernelFailure":
        findings = "; ".join(fault.finding for fault in faults)
        return cls(f"The kernels cannot run here: {findings}. --kernels auto replaces those that it can.", faults)


def crash_of(kernel: str, error: Exception) -> str:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return f"{kernel} fails with {type(error).__name__}: {shortened(str(error))}"

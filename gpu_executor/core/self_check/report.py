"""Records what a self-check found, and where it ran."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_executor.core.runner.faults import KernelFailure, KernelFault
from gpu_executor.core.runner.kernels import WrongResult


class Mismatch(KernelFailure):
    """The device computed something other than the reference."""


@dataclass
class KernelComparison:
    """All comparisons of one kernel, by the one that came closest to its limit."""

    name: str
    count: int = 0
    error: float = 0.0
    limit: float = 0.0
    shapes: str = ""


@dataclass
class Report:
    """Gathers the findings of all runs of the check. It runs again after a kernel is replaced."""

    environment: dict[str, str]
    comparisons: dict[str, KernelComparison] = field(default_factory=dict)
    faults: list[KernelFault] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what the executor's limits left no room for
    seconds: float = 0.0

    def record(self, name: str, shapes: str, error: float, limit: float, fp8_adapters: bool = False) -> None:
        """Raises `WrongResult` if the error is above the limit or NaN. `fp8_adapters`: only their rows are compared."""
        found = self.comparisons.setdefault(name, KernelComparison(name))
        found.count += 1
        passed = error <= limit
        if not passed or error / (limit or 1) >= found.error / (found.limit or 1):
            found.error = error
            found.limit = limit
            found.shapes = shapes
        if not passed:
            what = f"FP8 adapters and {shapes}" if fp8_adapters else shapes
            finding = f"{name} is off by {error:.3g} where {limit:.3g} is allowed, for {what}"
            raise WrongResult(name, finding, fp8_adapters)

    def require(self, name: str, shapes: str, holds: bool, fault: str) -> None:
        """Records a check that is either right or wrong."""
        if not holds:
            raise WrongResult(name, f"{name} {fault}, for {shapes}")
        self.record(name, shapes, 0.0, 0.0)

    def mismatch(self, faults: Sequence[KernelFault]) -> Mismatch:
        findings = "; ".join(fault.finding for fault in faults)
        where = "; ".join(f"{name} {value}" for name, value in self.environment.items())
        return Mismatch(
            f"The self-check failed: {findings} ({where}). Answers could be wrong here. Please report this with the "
            "output of `loradock check` under the same flags. --kernels auto replaces the kernels that it can.",
            faults,
            "SELF_CHECK_FAILED",
        )

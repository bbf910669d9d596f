"""What a self-check found, and where it ran."""

from dataclasses import dataclass, field

from loradock.errors import FailedPrecondition


class Mismatch(FailedPrecondition):
    """The device computed something other than the reference."""


@dataclass
class Comparison:
    """All comparisons of one kernel, by the one that came closest to its limit."""

    name: str
    count: int = 0
    error: float = 0.0
    limit: float = 0.0
    shapes: str = ""


@dataclass
class Report:
    environment: dict[str, str]
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # what the executor's limits left no room for
    seconds: float = 0.0

    def record(self, name: str, shapes: str, error: float, limit: float) -> None:
        """Raises `Mismatch` if the error is above the limit or NaN."""
        found = self.comparisons.setdefault(name, Comparison(name))
        found.count += 1
        passed = error <= limit
        if not passed or error / (limit or 1) >= found.error / (found.limit or 1):
            found.error = error
            found.limit = limit
            found.shapes = shapes
        if not passed:
            raise self.mismatch(f"{name} is off by {error:.3g} where {limit:.3g} is allowed, for {shapes}")

    def require(self, name: str, shapes: str, holds: bool, fault: str) -> None:
        """For what is either right or wrong."""
        if not holds:
            raise self.mismatch(f"{name} {fault}, for {shapes}")
        self.record(name, shapes, 0.0, 0.0)

    def mismatch(self, finding: str) -> Mismatch:
        where = "; ".join(f"{name} {value}" for name, value in self.environment.items())
        return Mismatch(
            f"The self-check failed: {finding} ({where}). Answers could be wrong here. Please report this with the "
            "output of `loradock check` under the same flags. --no-self-check serves regardless.",
            "SELF_CHECK_FAILED",
        )

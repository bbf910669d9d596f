"""How benchmarks print a figure beside its floor and its target, and on what it was measured."""

import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

OUT = Path(os.environ.get("OUT") or "build/benchmarks")  # for charts


@dataclass(frozen=True)
class Row:
    what: str
    measured: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    floor: float | None = None
    remark: str = ""

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and not self.measured <= self.at_most
        return too_high or (self.at_least is not None and not self.measured >= self.at_least)

    def __str__(self) -> str:
        target = "".join(
            f"{sign} {_number(limit)}{', MISSED' if self.missed else ''}"
            for sign, limit in (("≤", self.at_most), ("≥", self.at_least))
            if limit is not None
        )
        floor = f"floor {_number(self.floor)}, ratio {self.measured / self.floor:.2f}" if self.floor else ""
        remark = "; ".join(filter(None, (floor, self.remark)))
        return f"| {self.what} | {_number(self.measured)} {self.unit} | {target} | {remark} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def finish(rows: Iterable[Row]) -> None:
    """Prints each row as it is measured, and exits 1 if any missed its target."""
    print("| Measure | Result | Target | |\n|---|---|---|---|", flush=True)
    missed = False
    for row in rows:
        print(row, flush=True)
        missed |= row.missed
    sys.exit(missed)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def machine() -> str:
    import torch

    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    card = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if torch.cuda.is_available() else "no GPU"
    names = ["torch", "triton", "transformers", "grpcio"] + ["peft"] * bool(find_spec("peft"))
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    return f"{card}; {len(os.sched_getaffinity(0))} cores of {cpu[0]}; Python {platform.python_version()}, {packages}"


def chart(name: str, title: str, lines: Mapping[str, Sequence[tuple[int, float]]]) -> None:
    """Step time in milliseconds against the number of adapters in the batch."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.set(title=title, xlabel="different adapters in the batch", ylabel="ms a decode step", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    OUT.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(OUT / f"{name}.svg", metadata={"Date": None, "Creator": None})

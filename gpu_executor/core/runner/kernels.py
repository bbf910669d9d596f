"""Decides which kernels an engine runs, and what takes the place of one that has failed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import triton

from gpu_executor.core.runner.faults import GRAPHS, NO_KERNEL, KernelFault, crash_of
from gpu_executor.protocol import ALL_KERNELS, Replacement
from loradock_kernels.backends import TorchOps
from loradock_kernels.choices import Chip, Choices, choice_is_for
from loradock_kernels.names import STAND_INS, kernels_in, operation_of, reads_factors
from loradock_kernels.ops import Ops

_TORCHS_OWN = "fp8_matmul"  # cuBLAS through torch, which stays when all of our kernels go


class Remedy(IntEnum):
    """A way around a failed kernel. One that keeps failing gets each that applies, the cheapest first."""

    DEFAULT_SETTINGS = 1
    WIDEN_FP8 = 2
    REPLACE = 3


class _Treated(NamedTuple):
    remedy: Remedy
    reason: str


@dataclass(frozen=True)
class Kernels:
    primary: Ops
    chip: Chip
    dtype: torch.dtype
    tuned: Mapping[str, Mapping[str, Any]] | None = None  # None without a tuning file
    treated: Mapping[str, _Treated] = field(default_factory=dict)  # by kernel

    def on_torch(self, reason: str) -> "Kernels":
        return replace(self, treated={ALL_KERNELS: _Treated(Remedy.REPLACE, reason)})

    def after(self, faults: Sequence[KernelFault]) -> "Kernels | None":
        """Returns the kernels to try next, or None if a fault has no remedy left."""
        treated = dict(self.treated)
        for fault in faults:
            if fault.kernel == NO_KERNEL or self.runs_on_torch((fault.kernel,)):
                return None
            tried = self.treated[fault.kernel].remedy if fault.kernel in self.treated else 0
            remedy = next(remedy for remedy in self._remedies(fault) if remedy > tried)
            treated[fault.kernel] = _Treated(remedy, fault.finding)
        return replace(self, treated=treated)

    def runs_on_torch(self, names: tuple[str, ...]) -> bool:
        """Returns whether a call that needs these kernels goes to its torch fallback."""
        return not self._failed.isdisjoint(names) or (ALL_KERNELS in self._failed and names != (_TORCHS_OWN,))

    @cached_property
    def ops(self) -> Ops:
        """Returns the operations to call. While nothing is replaced, they are the primary ones, at no extra cost."""
        return MixedOps(self.primary, self.runs_on_torch) if self._failed - {GRAPHS} else self.primary

    @cached_property
    def choices(self) -> Choices:
        tuned = {
            name: option
            for name, option in (self.tuned or {}).items()
            if not any(choice_is_for(name, kernel) for kernel in self.treated)
        }
        return Choices(replace(self.chip, fp8=self.fp8_adapters), self.dtype, tuned, self._failed)

    @property
    def torch_calls(self) -> int:
        return self.ops.torch_calls if isinstance(self.ops, MixedOps) else 0

    @property
    def fp8_adapters(self) -> bool:
        """Returns whether FP8 adapters stay in FP8. Otherwise they are widened as they load."""
        return self.chip.fp8 and all(remedy != Remedy.WIDEN_FP8 for remedy, _ in self.treated.values())

    @property
    def graphs(self) -> bool:
        return self._failed.isdisjoint((GRAPHS, ALL_KERNELS))

    @property
    def compiles(self) -> bool:
        """Returns whether Triton compiles anything for them."""
        return self.chip.triton and ALL_KERNELS not in self._failed and not triton.knobs.runtime.interpret

    @property
    def replacements(self) -> tuple[Replacement, ...]:
        return tuple(Replacement(kernel, self._stand_in(kernel), one.reason) for kernel, one in self.treated.items())

    @cached_property
    def _failed(self) -> frozenset[str]:
        return frozenset(kernel for kernel, one in self.treated.items() if one.remedy == Remedy.REPLACE)

    def _remedies(self, fault: KernelFault) -> list[Remedy]:
        """Returns the remedies that apply to the fault.

        A wrong result may be a race that passes the next check, so it never gets a remedy that might keep its code.
        """
        is_tuned = any(choice_is_for(name, fault.kernel) for name in self.choices.tuned)
        has_fp8_code = self.fp8_adapters and reads_factors(fault.kernel)
        applies = {
            Remedy.DEFAULT_SETTINGS: is_tuned and fault.crashed,
            Remedy.WIDEN_FP8: has_fp8_code and (fault.crashed or fault.only_fp8),
            Remedy.REPLACE: True,
        }
        return [remedy for remedy in Remedy if applies[remedy]]

    def _stand_in(self, kernel: str) -> str:
        match self.treated[kernel].remedy:
            case Remedy.DEFAULT_SETTINGS:
                return "its default settings"
            case Remedy.WIDEN_FP8:
                return "its 16-bit code, with FP8 adapters widened"
        if kernel == GRAPHS:
            return "single launches"
        other, description = STAND_INS.get(kernel, (kernel, ""))
        return "torch" if self.runs_on_torch((other,)) else description


class MixedOps:
    """`Ops` that sends each call either to the primary kernels or to its torch fallback."""

    def __init__(self, primary: Ops, runs_on_torch: Callable[[tuple[str, ...]], bool]) -> None:
        self.torch_calls = 0  # the fallbacks read values on the host, so no graph can hold a step that makes one
        self._primary = primary
        self._runs_on_torch = runs_on_torch

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return partial(self._call, operation)

    def _call(self, operation: str, *arguments: Any) -> Any:
        if not self._runs_on_torch(kernels_in(operation, arguments)):
            return getattr(self._primary, operation)(*arguments)
        self.torch_calls += 1
        return getattr(TorchOps, operation)(*arguments)


class WrongResult(Exception):
    """A comparison with the reference has failed. `name` is the comparison's, and starts with its operation."""

    def __init__(self, name: str, finding: str, only_fp8: bool = False) -> None:
        super().__init__(finding)
        self.name = name
        self.only_fp8 = only_fp8


class WatchedOps:
    """`Ops` that notes each kernel's first failure in `faults`, and from then on calls its torch fallback.

    So a step always runs to its end: one run finds every failure, and no other rank is left waiting in a collective.
    """

    def __init__(self, ops: Ops, device: torch.device, faults: dict[str, KernelFault]) -> None:
        self._ops = ops
        self._streams = torch.get_device_module(device)
        self._faults = faults

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return partial(self._call, operation)

    def _call(self, operation: str, *arguments: Any) -> Any:
        names = kernels_in(operation, arguments)
        if self._faults.keys().isdisjoint(names):
            try:
                return getattr(self._ops, operation)(*arguments)
            except WrongResult as wrong:
                kernel = next((name for name in names if wrong.name.startswith(operation_of(name))), names[0])
                self._faults[kernel] = KernelFault(kernel, str(wrong), only_fp8=wrong.only_fp8)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._faults[names[0]] = KernelFault(names[0], crash_of(names[0], error), crashed=True)
                self._streams.synchronize()  # which raises if the fault has ruined the CUDA context
        return getattr(TorchOps, operation)(*arguments)

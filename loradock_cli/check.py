"""`loradock check`: the executor's self-check by itself, with a report to attach to a bug."""

import mmap
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from gpu_executor.core.threads import limit_spinning
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition, LoradockError
from loradock.settings import MIB, format_bytes
from loradock_cli import flags
from loradock_cli.extras import require
from loradock_cli.help_sections import ServerCommand
from loradock_cli.terminal import clean, print_json, print_rows, say

# `loradock --help` imports this file, even without the executor's extra, so the engine is imported where it is used.
if TYPE_CHECKING:
    from gpu_executor.core.runner.faults import KernelFault
    from gpu_executor.core.self_check.report import Report
    from gpu_executor.protocol import Replacement

_HOST_CACHE_BYTES = 512 * MIB  # holds one made-up adapter at a time; those for experts are the largest


@dataclass
class _CheckResult:
    report: "Report"
    settings: dict[str, Any]
    replacements: tuple["Replacement", ...] = ()
    failure: str | None = None
    traceback: str | None = None


@click.command(
    cls=ServerCommand, params=[option for option in flags.options(RuntimeSettings) if option.name != "self_check"]
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(as_json: bool, **values: Any) -> None:
    """Check that the kernels give correct results on this machine.

    It loads the model as an executor with the same flags would, and compares the kernels and CUDA graphs with a plain
    reference. If any kernel fails, it exits with 1, and reports what `--kernels auto` would run in place of each.
    """
    require("executor")

    def show(result: _CheckResult) -> None:
        if as_json:
            print_json(_as_json(result))
        else:
            _print(result)

    kernels = "torch" if values["kernels"] == "torch" else "auto"  # `triton` would stop before the later faults
    result = _run(flags.settings(RuntimeSettings, values | {"self_check": True, "kernels": kernels}), show)
    show(result)
    if result.failure:
        raise FailedPrecondition(result.failure)


def _run(settings: RuntimeSettings, show: Callable[[_CheckResult], None]) -> _CheckResult:
    """Runs the check. Every failure goes into the result, even a kernel that does not compile or that crashes."""
    limit_spinning()
    from gpu_executor.core.parallel.team import Team
    from gpu_executor.core.runner.startup import start_runtime
    from gpu_executor.core.self_check.environment import describe_environment
    from gpu_executor.core.self_check.report import Report
    from gpu_executor.core.self_check.run import run_self_check
    from gpu_executor.front.adapters.host_cache import open_anonymous_file
    from gpu_executor.front.service.config_check import check_config
    from loradock.model_files import ModelFiles

    result = _CheckResult(Report(describe_environment(None)), {"model": settings.model})
    ending = threading.Lock()

    def stop_with(failure: str) -> None:
        """Reports another rank's failure and exits at once, since this rank may be stuck in a collective."""
        if ending.acquire(blocking=False):
            show(replace(result, failure=failure))
            click.echo(f"Error: {clean(failure)}", err=True)
            sys.stdout.flush()
            os._exit(1)

    team = Team(settings, stop_with)
    try:
        check_config(ModelFiles.open(settings.model))
        with open_anonymous_file() as file:
            file.truncate(_HOST_CACHE_BYTES)
            host_cache = mmap.mmap(file.fileno(), 0)
            hardware, ranks = team.gather(file.fileno(), len(host_cache))
        result.report.environment = describe_environment(hardware)
        runtime = start_runtime(settings, host_cache, hardware, ranks)
        result.report.faults += _faults_behind(runtime.kernels.replacements, settings)
        result.settings |= {
            "model_type": runtime.model.model_type,
            "dtype": runtime.dtype,
            "quantization": settings.quantization,
            "kv_cache_dtype": settings.kv_cache_dtype,
            "cuda_graphs": settings.cuda_graphs and hardware.gpu,
            "tensor_parallel": ranks.size,
            "tuning_file": "none" if runtime.kernels.tuned is None else str(runtime.tuning_file.path),
            "max_rank": settings.max_rank,
            "pool_size": format_bytes(runtime.runner.pool.size),
            **asdict(runtime.runner.limits),
        }
        runtime, _ = run_self_check(runtime, host_cache, result.report)
        team.lead(runtime.runner, host_cache)  # which waits until the other ranks have passed too
        result.replacements = runtime.kernels.replacements
        if _faults_behind(result.replacements, settings):
            names = ", ".join(one.kernel for one in result.replacements)
            result.failure = f"These failed the self-check: {names}. With --kernels auto, an executor replaces them."
    except LoradockError as error:
        result.failure = str(error)
    except Exception as error:
        result.failure = f"The engine failed: {error!r}"
        result.traceback = traceback.format_exc()
    ending.acquire()
    team.close(result.failure)
    return result


def _faults_behind(replacements: tuple["Replacement", ...], settings: RuntimeSettings) -> list["KernelFault"]:
    from gpu_executor.core.runner.faults import KernelFault
    from gpu_executor.protocol import ALL_KERNELS

    asked_for = ALL_KERNELS if settings.kernels == "torch" else None
    return [KernelFault(one.kernel, one.reason) for one in replacements if one.kernel != asked_for]


def _as_json(result: _CheckResult) -> dict[str, Any]:
    report = result.report
    return {
        "passed": result.failure is None,
        "failure": result.failure,
        "traceback": result.traceback,
        "environment": report.environment,
        "settings": result.settings,
        "comparisons": [asdict(comparison) for comparison in report.comparisons.values()],
        "mismatches": [fault.finding for fault in report.faults],
        "replaced": [one._asdict() for one in result.replacements],
        "left_out": report.left_out,
        "seconds": report.seconds,
    }


def _print(result: _CheckResult) -> None:
    report = result.report
    print_rows(["Environment", ""], report.environment.items())
    say("")
    print_rows(["Settings", ""], result.settings.items())
    if report.comparisons:
        say("")
        rows = [
            (one.name, one.count, f"{one.error:.1e}", f"{one.limit:.1e}" if one.limit else "exact", one.shapes)
            for one in sorted(report.comparisons.values(), key=lambda one: one.name)
        ]
        print_rows(["Checked", ">Times", ">Worst error", ">Limit", "At"], rows)
    say("")
    for fault in report.faults:
        say(f"Mismatch: {fault.finding}.")
    for one in result.replacements:
        say(f"Replaced {one.kernel} by {one.by}, and then the check passed.")
    for part in report.left_out:
        say(f"Left out: {part}.")
    if result.traceback:
        say(result.traceback)
    say("Failed." if result.failure else f"Passed in {report.seconds:.1f} s.", bold=True)

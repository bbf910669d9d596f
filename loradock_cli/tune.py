"""`loradock tune`: finds the fastest launch settings for one model on this machine, and keeps them for `serve`."""

import mmap
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from gpu_executor.core.threads import limit_spinning
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.settings import MIB
from loradock_cli import flags
from loradock_cli.extras import require
from loradock_cli.help_sections import ServerCommand
from loradock_cli.terminal import clean, print_json, print_rows, say

if TYPE_CHECKING:
    from gpu_executor.core.runner.runtime import Runtime
    from gpu_executor.core.tune.search import Decision

_HOST_CACHE_BYTES = 1024 * MIB  # holds one made-up adapter at a time
_NOT_FLAGS = ("self_check", "kernels", "local_ranks", "rendezvous", "join_timeout", "step_timeout")


@click.command(
    cls=ServerCommand, params=[option for option in flags.options(RuntimeSettings) if option.name not in _NOT_FLAGS]
)
@click.option(
    "--time-limit",
    type=flags.FiniteNumber(1, 86400),
    default=300.0,
    metavar="SECONDS",
    help="How long to tune, after the model is loaded and checked. Default: 300.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def tune(time_limit: float, as_json: bool, **values: Any) -> None:
    """Find the fastest kernel settings for a model on this machine.

    Give it the same flags as the executor, and run it while nothing else uses the device. It checks and times the
    candidates, and saves the winners in a file. Executors with the same device, model dimensions and dtypes then use
    that file automatically.
    """
    require("executor")
    limit_spinning()
    import torch

    from gpu_executor.core.tune.search import Search

    host_cache = mmap.mmap(-1, _HOST_CACHE_BYTES)
    runtime = _start(RuntimeSettings(**values), host_cache)
    with torch.inference_mode():
        search = Search(runtime, host_cache, time.monotonic() + time_limit)
        decisions = []
        for decision in search.run():
            decisions.append(decision)
            _tell(f"{decision.choice}: {_winner(decision)}")
        steps = search.compare()
    file = runtime.tuning_file
    if as_json:
        return print_json(
            {
                "file": str(file.path) if search.tuned else None,
                "key": file.key,
                "choices": [asdict(decision) for decision in decisions],
                "not_reached": search.not_reached,
                "steps": [{"step": name, "before": before, "after": after} for name, before, after in steps],
            }
        )
    rows = [(one.choice, *_times(one.before, one.after), _winner(one)) for one in decisions]
    print_rows(["Choice", ">Before", ">After", ">Change", "Winner"], rows)
    say("")
    print_rows(["Step", ">Before", ">After", ">Change"], [(name, *_times(*times)) for name, *times in steps])
    say("")
    for decision in decisions:
        for why in decision.rejected:
            say(f"Rejected for {decision.choice}: {why}.")
    if search.not_reached:
        say(f"The time ran out before: {'; '.join(search.not_reached)}. Another run begins with what is still untuned.")
    say(f"The settings for {file.key['device']} are in {file.path}." if decisions else "Nothing was written.")


def _start(settings: RuntimeSettings, host_cache: mmap.mmap) -> "Runtime":
    """Loads and checks the model. Only the first rank is tuned, as the others run the same kernels and shapes."""
    from gpu_executor.core.model.collectives import Ranks
    from gpu_executor.core.runner.hardware import find_hardware
    from gpu_executor.core.runner.startup import start_runtime
    from gpu_executor.core.self_check.run import run_self_check
    from gpu_executor.front.service.config_check import check_config
    from loradock.model_files import ModelFiles

    check_config(ModelFiles.open(settings.model))
    hardware = find_hardware(settings.device)
    ranks = Ranks(0, settings.tensor_parallel, on_this_machine=settings.tensor_parallel)
    runtime = start_runtime(settings, host_cache, hardware, ranks, on_stage=_tell, tuned=False)
    folder = runtime.tuning_file.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FailedPrecondition(f"Cannot make {folder}: {error.strerror}. Set --tuning-dir.") from error
    runtime, _ = run_self_check(runtime, host_cache)
    for one in runtime.kernels.replacements:
        _tell(f"Replaced {one.kernel} by {one.by}: {one.reason}.")
    return runtime


def _tell(progress: str) -> None:
    click.echo(clean(progress), err=True)


def _winner(decision: "Decision") -> str:
    return ", ".join(f"{name}={value}" for name, value in decision.changes.items()) or "the default"


def _times(before: float, after: float) -> tuple[str, str, str]:
    return f"{1e3 * before:.2f} ms", f"{1e3 * after:.2f} ms", f"{after / before - 1:+.1%}"

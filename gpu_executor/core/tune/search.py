"""Settles the choices of `Choices` one after another, each with the winners so far in place."""

import mmap
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import geometric_mean, median
from typing import Any

import torch

from gpu_executor.core.runner.graphs import cuda_capture
from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import Step
from gpu_executor.core.runner.tuning_file import Tuned
from gpu_executor.core.tune.trials import Trial
from gpu_executor.core.tune.workloads import Workloads
from loradock_kernels.choices import Option, choice_is_for
from loradock_kernels.compiling import compile_only

_ROUNDS = 3  # in which all options take turns, so that a drift in speed hits them alike
_FINAL_ROUNDS = 5  # the fastest must then beat the default in each of these, or its lead may have been noise


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class _Choice:
    name: str
    options: list[Option]  # the default first
    steps: list[Step]


@dataclass(frozen=True)
class Decision:
    """How one choice was settled. Times are in seconds, as the geometric mean over the steps that depend on it."""

    choice: str
    before: float
    after: float
    changes: dict[str, Any] = field(default_factory=dict)  # the winner's fields that differ from the default's
    rejected: list[str] = field(default_factory=list)  # why options were dropped


class Search:
    """Tunes a runtime that has passed its self-check on the default settings.

    Earlier winners stay until they are retried.
    """

    def __init__(self, runtime: Runtime, host_cache: mmap.mmap, deadline: float) -> None:
        self._runtime = runtime
        self._deadline = deadline
        runtime.runner.drop_graphs()
        self._workloads = Workloads(runtime, host_cache)
        self.tuned = dict(runtime.tuning_file.read() or {})
        self._choices = self._find_choices()
        self.not_reached = [choice.name for choice in self._choices]

    def run(self) -> Iterator[Decision]:
        """Writes the file after each decision, so that a crash loses none. Choices that it lacks come first."""
        for choice in sorted(self._choices, key=lambda choice: choice.name in self.tuned):
            try:
                winner, decision = self._decide(choice)
            except _OutOfTime:
                return
            self.tuned[choice.name] = asdict(winner)
            self._runtime.tuning_file.write(self.tuned)
            self.not_reached.remove(choice.name)
            yield decision

    def compare(self) -> list[tuple[str, float, float]]:
        """Returns each workload's name, and its best time on the defaults and on the tuned settings."""
        names, steps = zip(*self._workloads.all, strict=True)
        defaults = {choice.name: asdict(choice.options[0]) for choice in self._choices}
        # If no setting has changed, a second trial would only show noise as a gain or a loss.
        changed = any(self.tuned.get(name, default) != default for name, default in defaults.items())
        trials = self._trials([{}, self.tuned] if changed else [{}], steps)
        rounds = [[trial.time() for trial in trials] for _ in range(_ROUNDS)]
        sides = [[min(times) for times in zip(*side, strict=True)] for side in zip(*rounds, strict=True)]
        return list(zip(names, sides[0], sides[-1], strict=True))

    def _find_choices(self) -> list[_Choice]:
        """Runs each workload once, and notes which choices it asks for."""
        kernels = replace(self._runtime.kernels, tuned={})
        runner = self._runtime.runner.with_settings_of(kernels)
        found: dict[str, _Choice] = {}
        start = time.monotonic()
        for group in self._workloads.groups:
            earlier = set(found)
            for _, step in group:
                kernels.choices.options.clear()
                kernels.choices.vectors()
                runner.forward(step)
                for name, options in kernels.choices.options.items():
                    if name not in earlier:
                        found.setdefault(name, _Choice(name, options, [])).steps.append(step)
        torch.get_device_module(self._runtime.hardware.device).synchronize()
        self._deadline -= 2 * (_ROUNDS + 2) * (time.monotonic() - start)  # what `compare` will take
        # A kernel that was replaced or mended takes no tuned settings.
        treated = [replacement.kernel for replacement in kernels.replacements]
        open_choices = (choice for choice in found.values() if len(choice.options) > 1)
        return [one for one in open_choices if not any(choice_is_for(one.name, kernel) for kernel in treated)]

    def _decide(self, choice: _Choice) -> tuple[Option, Decision]:
        self._keep_time()
        settings = [self.tuned | {choice.name: asdict(option)} for option in choice.options]
        default, *others = trials = self._trials(settings, choice.steps)
        rejected = []
        sound = {}
        for option, trial in zip(choice.options[1:], others, strict=True):
            self._keep_time()
            if problem := trial.problem(choice.name):
                rejected.append(f"{_changes(choice.options[0], option)}: {problem}")
                self._workloads.reset()
            else:
                sound[option] = trial
        times = self._take_turns([default, *sound.values()], _ROUNDS)
        fastest = min(zip([choice.options[0], *sound], times, strict=True), key=lambda pair: median(pair[1]))[0]
        if fastest in sound:
            before, after = self._take_turns([default, trials[choice.options.index(fastest)]], _FINAL_ROUNDS)
            if all(new < old for old, new in zip(before, after, strict=True)):
                changes = _changes(choice.options[0], fastest)
                return fastest, Decision(choice.name, median(before), median(after), changes, rejected)
        return choice.options[0], Decision(choice.name, median(times[0]), median(times[0]), {}, rejected)

    def _trials(self, settings: Sequence[Tuned], steps: Sequence[Step]) -> list[Trial]:
        capture = cuda_capture() if self._runtime.wants_graphs else None
        trials = [Trial(self._runtime, tuned, steps, capture) for tuned in settings]
        if self._runtime.kernels.compiles:
            with compile_only():
                for trial in trials:
                    trial.start_compiling()
        return trials

    def _take_turns(self, trials: Sequence[Trial], rounds: int) -> list[list[float]]:
        """Returns each trial's time in each round. Every second round runs backwards."""
        times: dict[Trial, list[float]] = {trial: [] for trial in trials}
        for number in range(rounds):
            for trial in trials[:: -1 if number % 2 else 1]:
                self._keep_time()
                times[trial].append(geometric_mean(trial.time()))
        return list(times.values())

    def _keep_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime


def _changes(default: Option, option: Option) -> dict[str, Any]:
    return {name: value for name, value in asdict(option).items() if value != getattr(default, name)}

"""The step loop: take in commands, schedule, launch the next step, and only then collect the last one."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_executor import protocol
from gpu_executor.core.constraints.compiler import Constraints
from gpu_executor.core.runner.step import Device, Launched, Masks
from gpu_executor.core.scheduler.request import State
from gpu_executor.core.scheduler.residency import Residency
from gpu_executor.core.scheduler.scheduler import Plan, Scheduler
from gpu_executor.core.scheduler.slots import Slots
from gpu_executor.protocol import Command, Counters, Ended, Event, Snapshot
from gpu_executor.settings import EngineSettings
from gpu_executor.wire import Link
from loradock.errors import LoradockError

_SNAPSHOT_SECONDS = 0.05
_COPY_POLL_SECONDS = 0.0002  # a tenth of the copy of an 84 MB adapter
_COMPILE_POLL_SECONDS = 0.001  # a usual schema takes a few


class _InFlight(NamedTuple):
    plan: Plan
    launched: Launched


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        device: Device[Any],
        clock: Callable[[], float] = time.monotonic,
        host_cache_bytes: float = math.inf,
        constraints: Constraints | None = None,
    ) -> None:
        self._constraints = constraints or Constraints(None, 0)
        self._device = device
        self._clock = clock
        self._outbox: list[Event] = []
        self.counters = Counters()
        lru = settings.eviction == "lru"
        self.slots = Slots(device.limits.max_slots, device.pool, lru, self._outbox, self.counters)
        self._residency = Residency(self.slots, self._outbox, self.counters, host_cache_bytes)
        self.scheduler = Scheduler(settings, device.limits, self._residency, self._outbox, self.counters, device.states)
        self._in_flight: _InFlight | None = None
        self._snapshot_at = 0.0
        # How long the caller may wait for commands before the next turn. None means that only a command can help.
        self.patience: float | None = 0.0

    def serve(self, link: Link) -> None:
        """Runs until the front goes away."""
        while True:
            commands = link.receive(self.patience)
            link.send(self.turn(commands))

    def turn(self, commands: list[Command]) -> list[Event]:
        """Takes commands and advances by at most one step. Waits for nothing but the device."""
        now = self._clock()
        for command in commands:
            self._obey(command, now)
            self.scheduler.pacing.disturb()
        if self._constraints.compiling:
            self._submit_compiled(now)
        previous = self._in_flight
        self._in_flight = None
        # If the last step is done already, as always on a CPU, its tokens should not wait behind another.
        tokens_are_waiting = previous is not None and previous.launched.done()
        plan = None if tokens_are_waiting else self.scheduler.schedule(now)
        if plan is None:
            self._collect(previous)
        else:
            self._in_flight = self._launch(plan, previous)

        # Any news, such as an ending or a finished load, may let the next round do more.
        if previous or self._in_flight or self._outbox or self.scheduler.running:
            self.patience = 0.0
        elif self.slots.copying:
            self.patience = _COPY_POLL_SECONDS
        else:
            self.patience = _COMPILE_POLL_SECONDS if self._constraints.compiling else None
        if self.patience is None or now - self._snapshot_at >= _SNAPSHOT_SECONDS:
            self._snapshot_at = now
            self._outbox.append(self._snapshot())
        events = self._outbox.copy()
        self._outbox.clear()
        return events

    def _launch(self, plan: Plan, previous: _InFlight | None) -> _InFlight:
        """Also collects the step before. Only a mask needs its tokens, and is made while the forward pass runs."""
        forwarded = self._device.forward(plan.step)
        if self.scheduler.num_constrained:
            self._collect(previous)
            launched = self._device.draw(forwarded, self._masks(plan))
        else:
            launched = self._device.draw(forwarded)
            self._collect(previous)
        self.counters.steps += 1
        if launched.replayed:
            self.counters.graph_steps += 1
        return _InFlight(plan, launched)

    def _collect(self, step: _InFlight | None) -> None:
        if step is not None:
            self.scheduler.collect(step.plan, step.launched.result())

    def _masks(self, plan: Plan) -> Masks | None:
        matchers = {
            chunk.row: request.matcher
            for request, chunk in plan.work
            if request.matcher and chunk.sampling and request.state is not State.ENDED
        }
        return self._constraints.masks(matchers) if matchers else None

    def _submit_compiled(self, now: float) -> None:
        for submit, matcher in self._constraints.take_compiled():
            if isinstance(matcher, LoradockError):
                self._outbox.append(Ended(submit.request_id, "error", matcher))
            else:
                self.scheduler.submit(submit, now, matcher)
                self.scheduler.pacing.disturb()

    def _obey(self, command: Command, now: float) -> None:
        match command:
            case protocol.Submit(constraint=protocol.Constraint()):
                self._constraints.compile(command)
            case protocol.Submit():
                self.scheduler.submit(command, now)
            case protocol.Cancel() if command.request_id in self._constraints.compiling:
                self._constraints.cancel(command.request_id)
                self._outbox.append(Ended(command.request_id, "cancelled"))
            case protocol.Cancel():
                self.scheduler.cancel(command.request_id)
            case protocol.Offer():
                self._residency.offer(command)
            case protocol.FetchFailed():
                self._residency.fetch_failed(command.key)
                self.scheduler.fail_waiting(command.key, command.error)
            case protocol.SetPins():
                self._residency.set_pins(command.keys)
            case protocol.Preload():
                self._residency.preload(command.keys)
            case protocol.Drop():
                self._residency.drop(command.key)

    def _snapshot(self) -> Snapshot:
        scheduler = self.scheduler
        running = len(scheduler.running)
        queued = len(scheduler.requests) - running + len(self._constraints.compiling)
        return Snapshot(self._residency.views(), running, queued, scheduler.kv.used, replace(self.counters))

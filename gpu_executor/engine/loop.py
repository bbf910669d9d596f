"""The step loop: take in commands, schedule, launch the next step, and only then collect the last one."""

import time
from collections.abc import Callable
from dataclasses import replace

from gpu_executor.engine import messages
from gpu_executor.engine.messages import Command, Counters, Event, Snapshot
from gpu_executor.engine.residency import Residency
from gpu_executor.engine.scheduler import Plan, Scheduler
from gpu_executor.engine.settings import EngineSettings
from gpu_executor.engine.slots import Slots
from gpu_executor.engine.wire import Link
from gpu_executor.runtime.step import Device, Launched

_SNAPSHOT_SECONDS = 0.05
_COPY_POLL_SECONDS = 0.0002  # a tenth of the copy of an 84 MB adapter


class Engine:
    def __init__(self, settings: EngineSettings, device: Device, clock: Callable[[], float] = time.monotonic) -> None:
        self._device, self._clock = device, clock
        self._outbox: list[Event] = []
        self.counters = Counters()
        self.slots = Slots(
            device.limits.max_slots, device.pool, settings.eviction == "lru", self._outbox, self.counters
        )
        self._residency = Residency(self.slots, self._outbox, self.counters)
        self.scheduler = Scheduler(settings, device.limits, self._residency, self._outbox, self.counters)
        self._in_flight: tuple[Plan, Launched] | None = None
        self._snapshot_at = 0.0
        # How long the caller may wait for commands before the next turn. None means that only a command can help.
        self.patience: float | None = 0.0

    def serve(self, link: Link) -> None:
        """Runs until the front goes away."""
        while True:
            link.send(self.turn(link.receive(self.patience)))

    def turn(self, commands: list[Command]) -> list[Event]:
        """Takes commands and advances by at most one step. Waits for nothing but the device."""
        now = self._clock()
        for command in commands:
            self._obey(command, now)
        previous, self._in_flight = self._in_flight, None
        # If the last step is done already, as always on a CPU, its tokens should not wait behind another.
        if (previous is None or not previous[1].done()) and (plan := self.scheduler.schedule(now)):
            self._in_flight = plan, self._device.launch(plan.step)
            self.counters.steps += 1
            self.counters.graph_steps += self._in_flight[1].replayed
        if previous is not None:
            self.scheduler.collect(previous[0], previous[1].result())

        # Any news, such as an ending or a finished load, may let the next round do more.
        if previous or self._in_flight or self._outbox or self.scheduler.running:
            self.patience = 0.0
        else:
            self.patience = _COPY_POLL_SECONDS if self.slots.copying else None
        if self.patience is None or now - self._snapshot_at >= _SNAPSHOT_SECONDS:
            self._snapshot_at = now
            self._outbox.append(self._snapshot())
        events = self._outbox.copy()
        self._outbox.clear()
        return events

    def _obey(self, command: Command, now: float) -> None:
        match command:
            case messages.Submit():
                self.scheduler.submit(command, now)
            case messages.Cancel():
                self.scheduler.cancel(command.request_id)
            case messages.Offer():
                self._residency.offer(command)
            case messages.FetchFailed():
                self._residency.fetch_failed(command.key)
                self.scheduler.fail_waiting(command.key, command.error)
            case messages.SetPins():
                self._residency.set_pins(command.keys)
            case messages.Preload():
                self._residency.preload(command.keys)
            case messages.Drop():
                self._residency.drop(command.key)

    def _snapshot(self) -> Snapshot:
        scheduler = self.scheduler
        running, used_pages = len(scheduler.running), scheduler.pages.count - scheduler.pages.available
        queued = len(scheduler.requests) - running
        return Snapshot(self._residency.views(), running, queued, used_pages, replace(self.counters))

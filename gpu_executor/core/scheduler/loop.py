"""Runs the engine's loop: takes commands, schedules and launches the next step, and only then collects the last one.

A token that is still on the device is named by its request's row, so the device does not wait for the host. Only
while drafted tokens gain more than that is each step collected before the next is planned.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_executor import protocol
from gpu_executor.core.constraints.compiler import GrammarCompiler
from gpu_executor.core.runner.step import Device, Launched, Masks
from gpu_executor.core.scheduler.image_features import ImageFeatures
from gpu_executor.core.scheduler.kv_manager import KvManager
from gpu_executor.core.scheduler.queue import Queue
from gpu_executor.core.scheduler.request import State
from gpu_executor.core.scheduler.scheduler import ScheduledStep, Scheduler
from gpu_executor.core.scheduler.slot_manager import SlotManager
from gpu_executor.core.scheduler.slot_pool import SlotPool
from gpu_executor.protocol import Command, Counters, Ended, Event, Snapshot
from gpu_executor.settings import EngineSettings
from gpu_executor.wire import Link
from loradock.errors import LoradockError

_SNAPSHOT_SECONDS = 0.05
_COPY_POLL_SECONDS = 0.0002  # a tenth of the copy of an 84 MB adapter
_COMPILE_POLL_SECONDS = 0.001  # a usual schema takes a few of these


class _InFlight(NamedTuple):
    scheduled: ScheduledStep
    launched: Launched


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        device: Device[Any],
        clock: Callable[[], float] = time.monotonic,
        host_cache_bytes: float = math.inf,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        self._grammars = grammars or GrammarCompiler(None, 0)
        self._device = device
        self._clock = clock
        self._outbox: list[Event] = []
        self.counters = Counters()
        queue = Queue()
        pool = SlotPool(device.limits.max_slots, device.pool, settings.eviction == "lru", self._outbox, self.counters)
        self.slots = SlotManager(settings, pool, queue, self._outbox, self.counters, host_cache_bytes)
        kv = KvManager(device, settings.prefix_cache, self.counters)
        images = ImageFeatures(device.tower, settings.image_cache_size, self.counters) if device.tower else None
        self.scheduler = Scheduler(device.limits, queue, self.slots, kv, self._outbox, self.counters, images)
        self._awaiting_tower: dict[int, protocol.Submit] = {}  # by request id
        self._in_flight: _InFlight | None = None
        self._snapshot_at = 0.0
        # How long the caller may wait for commands before the next step. None means that only a command can help.
        self.timeout: float | None = 0.0

    def serve(self, link: Link) -> None:
        """Runs until the front closes the connection."""
        while True:
            commands = link.receive(self.timeout)
            link.send(self.step(commands))

    def step(self, commands: list[Command]) -> list[Event]:
        """Takes the commands, launches at most one step, and returns the events. It waits only for the device."""
        now = self._clock()
        if speculator := self.scheduler.speculator:
            speculator.on_turn(now)
        for command in commands:
            self._handle(command, now)
            self.scheduler.wake()
        if self._awaiting_tower:
            self._submit_if_tower_is_loaded(now)
        if self._grammars.compiling:
            self._submit_compiled(now)
        previous = self._in_flight
        self._in_flight = None
        scheduled = None if previous and self._goes_first(previous) else self.scheduler.schedule(now)
        if scheduled is None:
            self._collect(previous)
        else:
            self._in_flight = self._launch(scheduled, previous)

        # Any event, such as an ending or a finished load, may let the next step do more.
        if previous or self._in_flight or self._outbox or self.scheduler.running:
            self.timeout = 0.0
        elif self.slots.is_copying:
            self.timeout = _COPY_POLL_SECONDS
        else:
            self.timeout = _COMPILE_POLL_SECONDS if self._grammars.compiling or self._awaiting_tower else None
        if self.timeout is None or now - self._snapshot_at >= _SNAPSHOT_SECONDS:
            self._snapshot_at = now
            self._outbox.append(self._snapshot())
        events = self._outbox.copy()
        self._outbox.clear()
        return events

    def _goes_first(self, previous: _InFlight) -> bool:
        """Returns whether to collect the step before the next is planned.

        If it is done already, as it always is on a CPU, its tokens should not wait behind another. Drafts need its
        tokens, and if it has drafts itself, only its tokens say where its requests stand.
        """
        scheduled, launched = previous
        speculator = self.scheduler.speculator
        wants_drafts = speculator is not None and speculator.pays and not scheduled.has_prefill
        return scheduled.has_drafts or wants_drafts or launched.done()

    def _launch(self, scheduled: ScheduledStep, previous: _InFlight | None) -> _InFlight:
        """Launches the step and collects the one before. Only token masks need that one's tokens first, and they are
        made while the forward pass runs."""
        forwarded = self._device.forward(scheduled.step)
        if self.scheduler.num_masked:
            self._collect(previous)
            launched = self._device.sample(forwarded, self._masks(scheduled))
        else:
            launched = self._device.sample(forwarded)
            self._collect(previous)
        self.counters.steps += 1
        if launched.replayed:
            self.counters.graph_steps += 1
        return _InFlight(scheduled, launched)

    def _collect(self, step: _InFlight | None) -> None:
        if step is not None:
            self.scheduler.collect(step.scheduled, step.launched.result())

    def _masks(self, scheduled: ScheduledStep) -> Masks | None:
        rows: list[int] = []
        matchers = []
        filtered_rows: list[int] = []
        filtered = []
        for request, chunk in scheduled.work:
            if not chunk.sampling or request.state is State.ENDED:
                continue
            if request.matcher:
                rows += [chunk.row] * chunk.num_sampled
                matchers += [request.matcher, *request.matchers_ahead[: chunk.num_sampled - 1]]
            elif request.token_filter:
                mask = partial(
                    request.token_filter.mask, request.tokens, request.prompt_length, self._grammars.mask_words
                )
                filtered_rows += [chunk.row] * chunk.num_sampled
                filtered += [mask(chunk.drafts[:count]) for count in range(chunk.num_sampled)]
        masks = self._grammars.masks(rows, matchers) if matchers else None
        if not filtered:
            return masks
        return Masks([*rows, *filtered_rows], np.stack([*(masks.bits if masks else ()), *filtered]))

    def _submit_compiled(self, now: float) -> None:
        for submit, matcher in self._grammars.take_compiled():
            if isinstance(matcher, LoradockError):
                self._outbox.append(Ended(submit.request_id, "error", matcher))
            else:
                self.scheduler.submit(submit, now, matcher)

    def _submit_if_tower_is_loaded(self, now: float) -> None:
        assert self._device.tower is not None
        try:
            if not self._device.tower.is_loaded():
                return
            for submit in self._awaiting_tower.values():
                self._submit(submit, now)
        except LoradockError as error:
            self._outbox += [Ended(request_id, "error", error) for request_id in self._awaiting_tower]
        self._awaiting_tower.clear()

    def _submit(self, submit: protocol.Submit, now: float) -> None:
        if submit.constraint is None:
            self.scheduler.submit(submit, now)
        else:
            self._grammars.compile(submit)

    def _handle(self, command: Command, now: float) -> None:
        match command:
            case protocol.Submit() if command.images:
                self._awaiting_tower[command.request_id] = command
            case protocol.Submit():
                self._submit(command, now)
            case protocol.Cancel() if self._awaiting_tower.pop(command.request_id, None):
                self._outbox.append(Ended(command.request_id, "cancelled"))
            case protocol.Cancel() if command.request_id in self._grammars.compiling:
                self._grammars.cancel(command.request_id)
                self._outbox.append(Ended(command.request_id, "cancelled"))
            case protocol.Cancel():
                self.scheduler.cancel(command.request_id, command.answer_length)
            case protocol.Offer():
                self.slots.offer(command)
            case protocol.FetchFailed():
                self.slots.fetch_failed(command.key)
                self.scheduler.fail_waiting(command.key, command.error)
            case protocol.SetPins():
                self.slots.set_pins(command.keys)
            case protocol.Preload():
                self.slots.preload(command.keys)
            case protocol.Drop():
                self.slots.drop(command.key)
                if self.scheduler.speculator:
                    self.scheduler.speculator.drop(command.key)
                if self.scheduler.images:
                    self.scheduler.images.drop(command.key)

    def _snapshot(self) -> Snapshot:
        scheduler = self.scheduler
        running = len(scheduler.running)
        queued = len(scheduler.requests) - running + len(self._grammars.compiling) + len(self._awaiting_tower)
        kv = scheduler.kv
        return Snapshot(
            self.slots.views(), running, queued, kv.num_used_pages, kv.num_saved_states, replace(self.counters)
        )

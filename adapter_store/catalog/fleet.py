"""Keeps the limits of a base model's running executors, as they last reported them. Each has a record of its own."""

import logging
import time
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.records import StoredRecord
from adapter_store.catalog.table import Table
from loradock.errors import DataLoss, ResourceExhausted
from loradock.executor_limits import REPORT_LIFETIME, ExecutorLimits

log = logging.getLogger(__name__)

MAX_EXECUTORS = 1000
_FORGET_SECONDS = 3600.0  # far beyond the lifetime, so that removing a record hardly ever races its renewal


@dataclass(frozen=True)
class ExecutorReport(StoredRecord):
    NEWEST_FORMAT: ClassVar[int] = 2

    executor_id: str = ""
    reported: float = 0.0  # seconds since 1970
    limits: ExecutorLimits | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        limits = fields.pop("limits")
        for unused in ("table_bytes", "alignment"):  # format 1 has them
            limits.pop(unused, None)
        limits["accepted_bases"] = tuple(limits["accepted_bases"])
        return cls(limits=ExecutorLimits(**limits), **fields)


class Fleet:
    """Records the executors' reports, and forgets those that are not renewed. Every method blocks."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._reports = Table(catalog.backend, ExecutorReport)

    def report(self, model_id: str, executor_id: str, limits: ExecutorLimits) -> None:
        key = layout.executor(model_id, executor_id)
        if self._read(key).limits is None and len(self.running(model_id)) >= MAX_EXECUTORS:
            raise ResourceExhausted(f"A base model has at most {MAX_EXECUTORS} executors.", "EXECUTOR_LIMIT")
        self._reports.update(key, lambda old: ExecutorReport(executor_id, time.time(), limits))

    def withdraw(self, model_id: str, executor_id: str) -> None:
        self._catalog.backend.delete(layout.executor(model_id, executor_id))

    def running(self, model_id: str) -> dict[str, ExecutorLimits]:
        """Returns the limits of the running executors, by their ids."""
        keys = self._catalog.backend.keys(layout.executors(model_id), "", 10 * MAX_EXECUTORS)
        running = {}
        for key, report in zip(keys, self._catalog.each(self._read, keys), strict=True):
            age = time.time() - report.reported
            if report.limits and age < REPORT_LIFETIME:
                running[report.executor_id] = report.limits
            elif report.limits and age > _FORGET_SECONDS:
                self._catalog.backend.delete(key)
        return running

    def _read(self, key: str) -> ExecutorReport:
        try:
            return self._reports.fresh(key)
        except DataLoss as error:
            log.error("an executor's report is dropped until its next", extra={"cause": error.message})
            self._catalog.backend.delete(key)
            return ExecutorReport()

"""A line of adapters in which tenants take turns, so that one tenant's thousand pulls do not delay another's one."""

from collections import OrderedDict
from collections.abc import Container

from gpu_executor.front.adapters.record import Record


class FairLine:
    """A tenant's adapters keep their order, except that pins and those of streams that may be halfway go first."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, OrderedDict[Record, None]] = OrderedDict()  # the next tenant comes first

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, record: Record) -> None:
        """One that is in the line already keeps its place."""
        line = self._lines.setdefault(record.key.tenant, OrderedDict())
        if record in line:
            return
        line[record] = None
        if record.pinned or record.started:
            line.move_to_end(record, last=False)

    @property
    def first(self) -> Record:
        line = next(iter(self._lines.values()))
        return next(iter(line))

    def first_except(self, tenants: Container[str]) -> Record | None:
        return next((next(iter(line)) for tenant, line in self._lines.items() if tenant not in tenants), None)

    def remove(self, record: Record) -> None:
        """If it is in the line. Its tenant has then had its turn."""
        tenant = record.key.tenant
        line = self._lines.get(tenant)
        if line is None or record not in line:
            return
        del line[record]
        if line:
            self._lines.move_to_end(tenant)
        else:
            del self._lines[tenant]

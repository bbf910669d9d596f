"""What one tenant may take of an executor's pulls, pins and disk."""

import pytest

from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.record import DeviceAdapterInfo, ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity
from gpu_executor.front.adapters.spill_file import SpillFile

MIB = 1 << 20


def version(tenant, name):
    return ResolvedVersion(tenant, name, 1, name, 1)


def registry_for(tenants, started):
    capacity = Capacity(16, 8 * MIB, 64 * MIB, 0, max_pulls=4, pin_tenants=tenants.copy, pull_tenants=tenants.copy)
    return AdapterRegistry(capacity, lambda command: None, started.append)


@pytest.mark.parametrize("tenants, pulls", [({"acme"}, 4), ({"acme", "zeta"}, 2)])
@pytest.mark.parametrize("fetched", [False, True])
def test_a_tenants_slow_pulls_leave_room_for_anothers(tenants, pulls, fetched):
    started = []
    registry = registry_for(tenants, started)
    for tenant in sorted(tenants):
        for name in "abcdef":
            registry.acquire(version(tenant, name), 0.0)
            if fetched:
                registry.fetch(version(tenant, name).key)
    assert [job.key.tenant for job in started] == [tenant for tenant in sorted(tenants) for _ in range(pulls)]


def test_pins_that_outgrow_their_tenants_quota_leave_room_for_anothers():
    started = []
    registry = registry_for({"acme", "zeta"}, started)
    pins = [version("acme", name) for name in "abc"] + [version("zeta", "a")]
    registry.set_pins(pins, 0.0)
    for job in started:
        if isinstance(job, jobs.Pull):
            registry.pulled(job.key, DeviceAdapterInfo(2 * MIB, False, False))
        elif isinstance(job, jobs.Write):
            registry.written(job.key)
    assert registry.held_pins == (pins[0].key, pins[3].key)


def test_spilling_leaves_room_on_the_disk(tmp_path):
    spill_file = SpillFile(tmp_path, min_free=1 << 60)
    with pytest.raises(OSError, match="nearly full"):
        spill_file.write(0, memoryview(b"bytes"))
    spill_file.close()

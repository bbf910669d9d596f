import asyncio
import threading

import pytest

from loradock.serving import logs
from loradock.serving.lanes import Lane


def start_as(tenant, lane, *job):
    token = logs.tenant.set(tenant)
    try:
        return lane.start(*job)
    finally:
        logs.tenant.reset(token)


async def test_one_tenants_stuck_jobs_leave_threads_for_another():
    lane = Lane("test", 4, lambda: {"a", "b"})
    release = threading.Event()
    stuck = [start_as("a", lane, release.wait) for _ in range(10)]
    try:
        assert await asyncio.wait_for(start_as("b", lane, logs.tenant.get), 30) == "b"
    finally:
        release.set()
    assert all(await asyncio.gather(*stuck))
    lane.close()


async def test_tenants_take_turns_and_a_cancelled_job_never_runs():
    lane = Lane("test", 1)
    release = threading.Event()
    ran = []
    first = start_as("a", lane, release.wait)
    jobs = {name: start_as(name[0], lane, ran.append, name) for name in ("a1", "a2", "a3", "a4", "b1", "b2")}
    jobs.pop("a4").cancel()
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(first, *jobs.values())
    assert ran == ["a1", "b1", "a2", "b2", "a3"]
    with pytest.raises(ZeroDivisionError):
        await lane.start(divmod, 1, 0)
    lane.close()

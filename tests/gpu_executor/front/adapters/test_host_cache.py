import mmap
import os
from contextlib import closing

import pytest

from gpu_executor.front.adapters.host_cache import HostCache

PAGE = mmap.PAGESIZE


@pytest.mark.parametrize("pinned", [False, True])
def test_freed_pages_go_back_to_the_system_unless_the_device_has_them(pinned):
    with closing(HostCache(4 * PAGE)) as cache:
        cache.pinned = pinned
        cache.reserve(0, 4 * PAGE)[:] = b"a" * 4 * PAGE
        cache.free(PAGE, 4 * PAGE)
        assert os.fstat(cache.fileno()).st_blocks * 512 == (4 * PAGE if pinned else PAGE)
        assert os.pread(cache.fileno(), PAGE, 0) == b"a" * PAGE


def test_a_cache_beyond_dev_shm_lies_in_anonymous_memory_also_with_the_python_of_conda(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    stats = os.statvfs("/dev/shm")
    cache = HostCache((stats.f_blocks + 1024) * stats.f_frsize)
    assert "memfd" in os.readlink(f"/proc/self/fd/{cache.fileno()}")
    assert not os.get_inheritable(cache.fileno())
    cache.close()

"""Rollbacks and deletes on a disk that another program has filled to its last block, again and again."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from adapter_store.metrics import StoreMetrics
from adapter_store.pulls import Pulls
from adapter_store.staging import Staging
from adapter_store.storage import reserve
from adapter_store.storage.folder import FolderBackend
from loradock.errors import DataLoss
from loradock.names import Reference
from loradock.serving.fairness import NO_TENANTS
from loradock.settings import MIB
from tests.support.replicas import SCOPE, Replica

# The disk is a tmpfs that only the test's own process sees.
ON_A_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=96m none "$0" && "$@"']


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(MIB))
    assert shutil.disk_usage(disk).free == 0


def roll_back_and_delete(disk, scratch):
    store = Replica(FolderBackend(disk / "adapters"), scratch)
    for content in (b"one", b"two", b"three"):
        store.upload("a", content)
    store.upload("large", os.urandom(40 * MIB))
    fill(disk)
    assert store.rollback(SCOPE, "a", None).version.number == 2
    store.close()
    fill(disk)
    store = Replica(FolderBackend(disk / "adapters"), scratch)
    fill(disk)
    assert store.rollback(SCOPE, "a", None).version.number == 1
    fill(disk)
    assert (disk / "adapters/reserve").stat().st_size < reserve.SIZE
    store.remove("large")
    assert (store.names(), store.content("a")) == (["a"], b"one")
    assert (disk / "adapters/reserve").stat().st_size == reserve.SIZE
    assert shutil.disk_usage(disk).free > 30 * MIB


def test_a_folder_store_starts_rolls_back_and_deletes_on_a_full_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("unshare") or subprocess.run([*ON_A_SMALL_DISK, disk, "true"], capture_output=True).returncode:
        pytest.skip("this machine lets no process mount a tmpfs of its own")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*ON_A_SMALL_DISK, disk, sys.executable, __file__, disk, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_version_is_checked_without_any_staging_disk(replica, tmp_path):
    async def check(found):
        async with pulls.checked_content(found) as content:
            return content.read_bytes() if isinstance(content, Path) else content

    store = replica()
    store.upload("a", b"one")
    found = store.resolve(SCOPE, Reference("a"))
    with (
        closing(Staging(tmp_path / "staging", MIB, free_bytes=lambda folder: 0)) as staging,
        closing(Pulls(store, staging, StoreMetrics(CollectorRegistry()), NO_TENANTS)) as pulls,
    ):
        assert asyncio.run(check(found)) == b"one"
        store.backend.delete_blob(found.blob)
        with pytest.raises(DataLoss):
            asyncio.run(check(found))


if __name__ == "__main__":
    roll_back_and_delete(*map(Path, sys.argv[1:]))

import asyncio

import pytest

from adapter_store.validation import pack
from gpu_executor.adapters import loader as loading
from gpu_executor.adapters.catalog import Catalog, Version
from gpu_executor.adapters.host_cache import HostCache
from gpu_executor.engine.messages import Offer, Ready
from loradock.errors import DataLoss, NotFound
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.settings import MIB


@pytest.mark.parametrize("failure", [NotFound, DataLoss])
async def test_a_lost_blob_does_not_fail_another_name_with_the_same_content(
    tmp_path, monkeypatch, tiny_llama, tiny_adapters, failure
):
    files = {name: tiny_adapters["a"] / name for name in ("adapter_config.json", "adapter_model.safetensors")}
    verdict = pack(files, str(tiny_llama), tmp_path / "packed")

    class Store:
        async def pull(self, version, timeout):
            if version.name == "lost":
                raise failure("The blob has vanished.")
            return memoryview((tmp_path / "packed").read_bytes())

    catalog, cache, sent = Catalog(), HostCache(MIB), asyncio.Queue()
    for name in "whole", "lost":
        catalog.note(version := Version("acme", name, 1, verdict.digest, verdict.size_bytes), 0.0)
    shape = describe(ModelFiles.open(str(tiny_llama)).config())
    ready, limits = Ready(shape, "cpu", "float32", True, 64, MIB, 4, False), loading.LoadLimits(256, 1, 60)
    monkeypatch.setattr(loading, "_RETRY_PAUSES", (0,))
    loading.Loader(Store(), cache, catalog, ready, limits, sent.put_nowait, lambda seconds: None).fetch(version.key)
    assert isinstance(await sent.get(), Offer)
    cache.close()

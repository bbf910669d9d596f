"""`sample_v1` is a data folder that the first release wrote. Every later one must open it: never regenerate it.

Its values are model-written: each tensor is filled with one number.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.state import ModelStates
from adapter_store.storage.folder import FolderBackend
from loradock.names import Reference
from loradock.packed import read_packed

SCOPE = Scope("default", "example/Sample")


@pytest.fixture
def catalog(connect, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("sample_v1"), tmp_path / "sample")
    sample, backend = FolderBackend(folder), connect()
    for key in sample.keys(""):
        backend.swap(key, sample.read(key).data, None)
    for key, _ in sample.blobs("tenants/"):
        backend.put_blob(key, folder / key)
    sample.close()
    return Catalog(backend, 10, None)


def test_first_releases_data_still_opens(catalog):
    ((found, _),), _ = catalog.page(SCOPE, 10, "")
    assert (found.name, found.version.number, found.version.dtype, found.version.ranks) == ("Kept", 1, "bfloat16", (2,))
    assert catalog.resolve(SCOPE, Reference(None, digest=found.version.digest)) == found
    assert catalog.manifests.fresh(SCOPE.manifest("deleted")).first == 2
    states = ModelStates(catalog)
    assert list(states.pinned_versions(SCOPE.model_id, states.read(SCOPE.model_id).pins).values()) == [found]
    for number in (1, 2):  # the second is FP8
        packed = read_packed(b"".join(catalog.read_blob(catalog.resolve(SCOPE, Reference("Kept", number)))))
        tensors = {name: tensor.astype(np.float64) for name, tensor in packed.tensors.items()}
        assert {entry.kind for entry in packed.entries} == {"lora", "experts", "rows", "norm"}
        for module in ("layers.0.q_proj", "layers.0.experts.down_proj"):
            factors = (tensors[f"{module}.{part}"] for part in ("b", "scale", "a"))
            np.testing.assert_allclose(np.einsum("...ro,...r,...ri->...oi", *factors), 3 / 2 * 2 * 0.5 * 0.25, 1e-6)
        assert (tensors["layers.0.q_proj.bias"] == 1.5).all() and (tensors["norm.weight"] == 2).all()
        assert tensors["embed_tokens.ids"].tolist() == [7] and (tensors["embed_tokens.rows"] == 3).all()

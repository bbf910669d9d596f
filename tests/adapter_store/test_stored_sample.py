"""The samples are data folders that earlier releases wrote. Every later one must open them: never regenerate them.

Their values are model-written: each tensor is filled with one number.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.fleet import ExecutorReport
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import CanaryRelease
from adapter_store.catalog.releases import Releases
from adapter_store.catalog.state import ModelStates
from adapter_store.catalog.table import Table
from adapter_store.catalog.transitions import ReleaseOptions
from adapter_store.catalog.usage import UsageRecords
from adapter_store.storage.folder import FolderBackend
from adapter_store.validation import Verdict
from loradock.formats.packed import read_packed
from loradock.formats.profile import AddedToken, ModelChange, TextProfile, TokenizerChange
from loradock.formats.task_head import HeadLayer, TaskHead
from loradock.names import Reference
from loradock.usage import Histogram, Tally, UsageKey
from tests.support.replicas import digest

SCOPE = Scope("default", "example/Sample")


@pytest.fixture
def catalog(request, connect, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name(getattr(request, "param", "sample_v1")), tmp_path / "sample")
    sample, backend = FolderBackend(folder), connect()
    for key in sample.keys(""):
        backend.swap(key, sample.read(key).data, None)
    for key, _ in sample.blobs("tenants/"):
        backend.put_blob(key, folder / key)
    sample.close()
    return Catalog(backend, 10, None)


def test_first_releases_data_still_opens(catalog):
    ((name, _, _),), _ = catalog.page(SCOPE, 10, "")
    found = catalog.resolve(SCOPE, Reference(name))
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


def test_a_name_in_format_1_opens_with_what_it_shows_of_its_history_and_keeps_all_in_the_newest_format(
    catalog, tmp_path
):
    old = catalog.get(SCOPE, "Kept")
    assert [(event.action, event.number) for event in old.history] == [("upload", 1), ("upload", 2), ("rollback", 1)]
    (tmp_path / "new").write_bytes(b"new")
    verdict = Verdict("sha256:00", 3, "bfloat16", (8,), (), 1, (), (), None, "", base_fingerprint="weights")
    added = catalog.add(SCOPE, "Kept", tmp_path / "new", verdict)
    new = catalog.get(SCOPE, "Kept")
    assert json.loads(catalog.backend.read(SCOPE.manifest("Kept")).data)["format"] == 4
    assert new.versions == (*old.versions, added.found.version)
    assert new.history[:-1] == old.history
    assert Releases(catalog, SCOPE, "Kept").rollback_target().found.version.number == 1


@pytest.mark.parametrize("catalog", ["sample_v2"], indirect=True)
def test_data_with_a_text_profile_still_opens(catalog):
    found = catalog.resolve(SCOPE, Reference("Kept"))
    assert found.version.base_fingerprint.startswith("v1-") and "its own chat template" in found.version.text_changes
    packed = read_packed(b"".join(catalog.read_blob(found)))
    assert catalog.read_profile(found) == packed.profile
    options = {"type": "WordLevel", "unk_token": "a"}
    assert TextProfile.decode(packed.profile) == TextProfile(
        chat_templates={"default": "{{ messages[0].content }}"},
        named_tokens={"eos_token": "<end>"},
        end_token_ids=(1, 3),
        sampling={"temperature": 0.5},
        response_template={"fields": {"content": {}}},
        tokenizer=TokenizerChange(
            added_tokens=(AddedToken(3, "<end>", special=True),),
            rules={"normalizer": {"type": "Lowercase"}, "pre_tokenizer": None, "post_processor": None, "decoder": None},
            model=ModelChange(2, [[1, "c"]], 0, [], options),
        ),
        trained_token_ids=(2,),
        vocab_size=5,
        ids_without_rows=(3,),
    )
    assert packed.tensors["embed_tokens.ids"].tolist() == [2, 4] and (packed.tensors["embed_tokens.rows"] == 3).all()


@pytest.mark.parametrize("catalog", ["sample_v3"], indirect=True)
def test_data_with_releases_and_usage_still_opens(catalog):
    ((name, _, _),), _ = catalog.page(SCOPE, 10, "")
    manifest = catalog.get(SCOPE, name)
    assert (name, [version.number for version in manifest.versions]) == ("team/Kept", [2, 3, 4])
    assert (manifest.current, manifest.live_before, manifest.canary) == (3, (2,), CanaryRelease(4, 0.25))
    assert (manifest.aliases, manifest.labels) == ({"staging": 4}, {"owner": "zoë"})
    assert [event.action for event in manifest.history] == ["upload", "upload", "upload", "alias", "canary"]
    assert manifest.history[0].key_id == "0123456789ab"
    staged = catalog.resolve(SCOPE, Reference.parse("team/Kept@staging"))
    assert b"".join(catalog.read_blob(staged)) == b"four"
    assert catalog.resolve(SCOPE, Reference(None, digest=staged.version.digest)) == staged
    totals = UsageRecords(catalog).totals([SCOPE], 0, 2e9)
    assert totals == {UsageKey("default", "team/Kept", 3): Tally(2, 30, 20, 10, 1_798_000_000, attempts=2)}
    report = Table(catalog.backend, ExecutorReport).fresh(layout.executor(SCOPE.model_id, "gpu-1:50051"))
    assert (report.limits.max_rank, report.limits.accepted_bases) == (32, ("other",))


@pytest.mark.parametrize("catalog", ["sample_v4"], indirect=True)
def test_data_with_original_files_and_a_change_log_still_opens(catalog, tmp_path):
    manifest = catalog.get(SCOPE, "team/Kept")
    found = catalog.resolve(SCOPE, Reference("team/Kept"))
    assert ([version.number for version in manifest.versions], manifest.revision) == ([2], 2)
    assert (found.version.ignored, found.version.original.source) == (("args.json:rope_scaling",), "/runs/zoë")
    files = {file.name: b"".join(catalog.read_original(found, file)) for file in found.version.original.files}
    assert files == {"adapter_config.json": b"{}", "adapter_model.safetensors": b"two in fp32"}
    changes = catalog.changes.since(SCOPE.model_id, 0).changes
    assert [(change.name, change.revision) for change in changes] == [("team/Kept", 2)]
    for number, content in enumerate([b"one", b"two"], 1):  # the receipts' hashes still match
        (tmp_path / "again").write_bytes(content)
        verdict = Verdict(digest(content), 3, "bfloat16", (8,), (), 1, (), (), None, "", base_fingerprint="weights")
        options = ReleaseOptions(keep=1, labels={"team": "search"}, once=True, expected=0)
        assert catalog.add(SCOPE, "team/Kept", tmp_path / "again", verdict, options).found.version.number == number
    assert catalog.get(SCOPE, "team/Kept") == manifest


@pytest.mark.parametrize("catalog", ["sample_v3"], indirect=True)
def test_an_hour_of_usage_in_format_1_takes_more_and_keeps_what_it_had(catalog):
    key = UsageKey("default", "team/Kept", 3)
    failed = Tally(last_used=1_798_000_000, attempts=1, server_errors=1)
    usage = UsageRecords(catalog)
    usage.add(SCOPE.model_id, "another", 1, [(key, failed)])
    assert json.loads(catalog.backend.read(layout.usage_hour(SCOPE, failed.last_used)).data)["format"] == 2
    assert usage.totals([SCOPE], 0, 2e9) == {key: Tally(2, 30, 20, 10, 1_798_000_000, 3, 1)}


@pytest.mark.parametrize("catalog", ["sample_v5"], indirect=True)
def test_usage_with_errors_and_latencies_still_opens(catalog):
    totals = UsageRecords(catalog).totals([SCOPE], 0, 2e9, lambda key: key.beside == 3)
    times = Histogram(54, (8, 0, 1)), Histogram(88, (5,))
    assert totals == {UsageKey("default", "team/Kept", 4): Tally(9, 30, 20, 10, 1_798_000_000, 11, 3, 2, 1, *times)}
    assert [one.percentile(50) for one in times] == pytest.approx([0.1, 2.0], rel=0.091)
    report = Table(catalog.backend, ExecutorReport).fresh(layout.executor(SCOPE.model_id, "gpu-1:50051"))
    assert (report.limits.max_rank, report.limits.accepted_bases, report.limits.ranks) == (32, ("other",), 2)


@pytest.mark.parametrize("catalog", ["sample_v6"], indirect=True)
def test_task_heads_still_open_and_keep_their_bytes(catalog):
    classifier = TaskHead("classify", "last", (HeadLayer(2),), ("no", "zoë"), "sigmoid", pad_token_id=7)
    text = {"prompts": {"query": "q: "}, "default_prompt": "query", "pools_prompt": False, "max_tokens": 9}
    text |= {"as_chat": True, "add_generation_prompt": True}
    embedder = TaskHead("embed", "mean", (HeadLayer(3, True, "tanh"),), normalize=True, dimensions=2, **text)
    for name, head in {"classifier": classifier, "embedder": embedder}.items():
        found = catalog.resolve(SCOPE, Reference(name))
        packed = read_packed(b"".join(catalog.read_blob(found)))
        assert (found.version.task, TextProfile.decode(packed.profile).task_head) == (head.task, head)
        assert TextProfile(task_head=head).encode() == packed.profile
        assert (packed.tensors["task_head.0.weight"] == np.float32(0.1)).all()
    assert packed.tensors["task_head.0.bias"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("catalog", ["sample_v7"], indirect=True)
def test_an_adapter_of_a_vision_tower_still_opens_and_keeps_its_bytes(catalog):
    packed = read_packed(b"".join(catalog.read_blob(catalog.resolve(SCOPE, Reference("sees")))))
    settings = {"size": {"longest_edge": 512}, "do_image_splitting": False}
    profile = TextProfile(image_settings=settings, tower_fingerprint="tower-v1-0123456789abcdef")
    assert TextProfile.decode(packed.profile) == profile and profile.encode() == packed.profile
    assert [entry.kind for entry in packed.entries] == ["lora", "tensor"]
    assert (packed.tensors["tower.vision_model.encoder.layers.0.mlp.fc1.b"] == 2).all()
    assert (packed.tensors["tower.connector.modality_projection.proj.weight.values"] == np.float32(0.1)).all()

"""A real store on S3 that tenants and base models share."""

import json
from functools import partial

import pytest

from adapter_store.validation import validate
from loradock import errors
from loradock.serving.keys import add_key
from loradock.v1 import adapter_store_pb2 as pb
from testkit.odd_adapters import adapter_files
from testkit.stack import Store
from tests.support.store_calls import refused, stub

ROLES = {"acme": "admin", "zeta": "admin", "reader": "generate", "fleet": "executor"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_llama, s3):
    """Two base models on S3, with keys."""
    keys_file = tmp_path_factory.mktemp("keys") / "keys.json"
    secrets = {who: add_key(keys_file, "acme" if who == "reader" else who, [role])[1] for who, role in ROLES.items()}
    process = Store(
        [tiny_llama, tiny_llama],
        s3,
        model_id=["org/one", "two"],
        keys_file=keys_file,
        s3_url=f"s3://{s3.bucket}/inbox/acme/store",
        import_prefix=f"s3://{s3.bucket}/inbox/{{tenant}}",
    )
    process.user = lambda who: process.client(api_key=secrets[who])
    process.key = lambda who: {"metadata": [("authorization", f"Bearer {secrets[who]}")]}
    with process:
        yield process


def test_each_adapter_belongs_to_one_base_model(shared, tiny_adapters):
    with shared.user("acme") as acme:
        assert list(acme.models()) == ["org/one", "two"]
        with refused(errors.InvalidArgument, "NO_MODEL"):
            acme.upload("based", tiny_adapters["a"])
        with refused(errors.NotFound, "NO_SUCH_MODEL"):
            acme.upload("based", tiny_adapters["a"], model_id="three")
        version = acme.upload("based", tiny_adapters["a"], model_id="org/one").version
        assert (version.model_id, version.tenant) == ("org/one", "acme")
        with refused(errors.NotFound, "NO_SUCH_ADAPTER"):
            acme.resolve("based", model_id="two")


def test_tenants_cannot_detect_each_other(shared, tiny_adapters, tmp_path):
    def answers():
        calls = [(zeta.resolve, ref) for ref in ("secret", "secret@1", digest, f"secret@{digest}")]
        calls += [(call, "secret") for call in (zeta.get, zeta.rollback, zeta.delete)]
        calls += [(lambda ref, **model: zeta.pull(ref, tmp_path / "stolen", **model), digest)]
        calls += [
            (zeta.promote, "secret@1"),
            (zeta.delete, "secret@1"),
            (zeta.end_canary, "secret"),
            (partial(zeta.set_alias, alias="mine"), "secret@1"),
            (partial(zeta.remove_alias, alias="mine"), "secret"),
            (partial(zeta.set_canary, share=0.5), "secret@1"),
            (partial(zeta.set_labels, labels={"a": "b"}), "secret"),
            (partial(zeta.prune, keep=1), "secret"),
            (partial(zeta.export, destination=tmp_path / "stolen"), "secret"),
        ]
        seen = [list(zeta.adapters(model_id="two")), zeta.gc()]
        for call, argument in calls:
            with pytest.raises(errors.NotFound) as caught:
                call(argument, model_id="two")
            seen.append(caught.value.message)
        return seen

    digest = validate(adapter_files(tiny_adapters["c"]), str(shared.flags["model"][0])).digest
    with shared.user("acme") as acme, shared.user("zeta") as zeta:
        before = answers()
        assert acme.upload("secret", tiny_adapters["c"], model_id="two").version.digest == digest
        assert answers() == before
        request = pb.ResolveAdapterRequest(adapter="secret", model_id="two", tenant="acme")
        with refused(errors.PermissionDenied):
            stub(shared).ResolveAdapter(request, **shared.key("zeta"))
        assert stub(shared).ResolveAdapter(request, **shared.key("fleet")).version.digest == digest
        own = zeta.upload("secret", tiny_adapters["c"], model_id="two")
        assert (own.version.version, own.unchanged) == (1, False)
        zeta.delete("secret", model_id="two")
        assert acme.pull(digest, tmp_path / "own", model_id="two").name == "secret"


def test_each_call_needs_its_role(shared):
    service = stub(shared)
    writes = ["ImportAdapter", "PullAdapter", "RollbackAdapter", "DeleteAdapter", "CollectGarbage"]
    writes += ["PromoteVersion", "SetAlias", "SetCanary", "SetLabels", "DeleteVersion", "PruneVersions"]
    executors = ["SetPin", "GetModelState", "ResolveAdapters", "ReportLimits", "ReportUsage"]
    for who, methods in (
        ("reader", [*writes, "ExportAdapter", "GetUsage"]),
        ("acme", executors),
        ("fleet", writes[2:]),
    ):
        for method in methods:
            with refused(errors.PermissionDenied, "MISSING_ROLE"):
                list(getattr(service, method)(getattr(pb, f"{method}Request")(), **shared.key(who)))
    for upload in (service.UploadAdapter, service.AddVersion):
        with refused(errors.PermissionDenied, "MISSING_ROLE"):
            upload(iter([]), **shared.key("reader"))
    with refused(errors.Unauthenticated):
        service.ListModels(pb.ListModelsRequest())


def test_executors_learn_of_pins_and_deletes(shared, tiny_adapters):
    service, fleet, model = stub(shared), shared.key("fleet"), {"model_id": "org/one"}

    def pin(tenant, name, pinned=True):
        service.SetPin(pb.SetPinRequest(name=name, tenant=tenant, pinned=pinned, max_pins=2, **model), **fleet)

    def state():
        reply = service.GetModelState(pb.GetModelStateRequest(**model), **fleet)
        return [(version.tenant, version.name, version.version) for version in reply.pins], reply.cursor

    with shared.user("acme") as acme, shared.user("zeta") as zeta:
        held = [
            pb.HeldReference(tenant=version.tenant, adapter=f"{version.name}@{version.digest}")
            for user, name in ((zeta, "p"), (acme, "p"), (acme, "q"))
            for version in [user.upload(name, tiny_adapters["a"], **model).version]
        ]
        pin("zeta", "p"), pin("acme", "p"), pin("zeta", "p")
        with refused(errors.FailedPrecondition, "PIN_LIMIT"):
            pin("acme", "q")
        with refused(errors.NotFound):
            pin("zeta", "q")
        acme.upload("p", tiny_adapters["b"], **model)
        pins, cursor = state()
        assert pins == [("zeta", "p", 1), ("acme", "p", 2)]
        assert [adapter.name for adapter in acme.adapters(**model) if adapter.pinned] == ["p"]
        zeta.delete("p", **model)
        assert state()[0] == [("acme", "p", 2)]
        changed = service.GetModelState(pb.GetModelStateRequest(cursor=cursor, **model), **fleet).changed
        assert list(changed) == [pb.ChangedAdapter(tenant="zeta", name="p", revision=2)]
        resolved = service.ResolveAdapters(pb.ResolveAdaptersRequest(references=held, **model), **fleet).resolved
        assert [one.reference for one in resolved] == held
        assert [(one.answer.version.version, one.answer.revision) for one in resolved] == [(0, 2), (1, 2), (1, 1)]
        pin("acme", "q"), pin("acme", "p", pinned=False)
        assert acme.get("q", **model).pinned and not acme.get("p", **model).pinned


def test_import_reads_allowed_prefixes_only(shared, s3, tiny_llama, tiny_adapters):
    bucket = s3.client()
    places = ["acme/run/checkpoint-1", "acme/run/checkpoint-2", "acme/named/only", "acme-not/a", "zeta/a"]
    for place in places:
        for path in tiny_adapters["b"].iterdir():
            bucket.upload_file(str(path), s3.bucket, f"inbox/{place}/{path.name}")
    for name in ("adapter_config.json", "adapter_model.bin"):
        bucket.put_object(Bucket=s3.bucket, Key=f"inbox/acme/old/{name}", Body=b"{}")
    digest = validate(adapter_files(tiny_adapters["b"]), str(tiny_llama)).digest
    with shared.user("acme") as acme:

        def upload(place):
            return acme.upload("imported", f"s3://{s3.bucket}/inbox/{place}", model_id="two")

        for place in ("acme/run/checkpoint-1/", "acme/run/checkpoint-2/adapter_model.safetensors", "acme/named"):
            assert upload(place).version.digest == digest
        staged = acme.upload("staged", f"s3://{s3.bucket}/inbox/acme/named", model_id="two", promote=False)
        assert (staged.version.digest, acme.get("staged", model_id="two").current.version) == (digest, 0)
        for place in ("zeta/a", "acme-not/a", "", "acme/store/tenants/zeta"):
            with refused(errors.PermissionDenied, "IMPORT_NOT_ALLOWED"):
                upload(place)
        with refused(errors.InvalidArgument, "BAD_URL"):
            upload("acme/../zeta/a")
        with refused(errors.InvalidArgument, match="'checkpoint-1/', 'checkpoint-2/'"):
            upload("acme/run")
        with refused(errors.InvalidArgument, "PICKLE"):
            upload("acme/old")
        with refused(errors.NotFound):
            upload("acme/nothing")


def test_import_takes_text_files_but_none_from_above_the_allowed_prefix(shared, s3, tiny_adapters):
    files = {"chat_template.jinja": b"not ours", "zeta/run/chat_template.jinja": b"A"}
    files |= {"zeta/run/additional_chat_templates/rag.jinja": b"B", "zeta/run/named/non_lora_trainables.bin": b""}
    for name, path in adapter_files(tiny_adapters["b"]).items():
        files |= {f"{place}/{name}": path.read_bytes() for place in ("zeta", "zeta/run/named")}
    for key, content in files.items():
        s3.client().put_object(Bucket=s3.bucket, Key=f"inbox/{key}", Body=content)
    url = f"s3://{s3.bucket}/inbox/zeta"
    with shared.user("zeta") as zeta:
        assert zeta.upload("texts", url, model_id="two").version.text_changes == ()
        with refused(errors.InvalidArgument, "NOT_APPLIED"):
            zeta.upload("texts", f"{url}/run", model_id="two")
        s3.client().delete_object(Bucket=s3.bucket, Key="inbox/zeta/run/named/non_lora_trainables.bin")
        assert zeta.upload("texts", f"{url}/run", model_id="two", base_text=True).unchanged
        upload = zeta.upload("texts", f"{url}/run", model_id="two")
        assert upload.version.text_changes == ("its own chat templates: 'default', 'rag'",)
        request = pb.GetTextProfileRequest(adapter="texts", model_id="two")
        assert b'"rag":"B"' in stub(shared).GetTextProfile(request, **shared.key("zeta")).profile
        with refused(errors.NotFound):
            stub(shared).GetTextProfile(request, **shared.key("acme"))
        zeta.delete("texts", model_id="two")


def test_import_takes_the_modules_of_a_sentence_transformers_folder(shared, s3, tiny_adapters):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    files = {"modules.json": json.dumps(modules), "1_Pooling/config.json": '{"pooling_mode": "max"}'}
    files |= {name: path.read_bytes() for name, path in adapter_files(tiny_adapters["b"]).items()}
    for name, content in files.items():
        s3.client().put_object(Bucket=s3.bucket, Key=f"inbox/zeta/vectors/{name}", Body=content)
    with shared.user("zeta") as zeta:
        version = zeta.upload("vectors", f"s3://{s3.bucket}/inbox/zeta/vectors", model_id="two").version
        assert (version.task, version.text_changes) == ("embed", ("vectors: max pooling, normalised",))
        zeta.delete("vectors", model_id="two")


def test_hung_s3_is_unavailable_within_the_deadline_and_the_store_recovers(shared, s3, tiny_adapters):
    service, request = stub(shared), pb.ResolveAdapterRequest(adapter="hung", model_id="two")
    with shared.user("acme") as acme:
        acme.upload("hung", tiny_adapters["a"], model_id="two")
        s3.pause()
        try:
            calls = [service.ResolveAdapter.future(request, timeout=60, **shared.key("acme")) for _ in range(100)]
            for call in calls:
                with refused(errors.Unavailable, "STORAGE_TIMEOUT"):
                    call.result()
            assert len(acme.models()) == 2
        finally:
            s3.resume()
        assert acme.resolve("hung", model_id="two").version == 1

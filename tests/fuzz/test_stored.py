"""What the store keeps: the packed file, its text profile, manifests and the other records."""

import json
import struct
import zlib
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from adapter_store.catalog import records
from adapter_store.catalog.blobs import leading_profile
from adapter_store.catalog.changes import Change, ChangeLog
from adapter_store.catalog.fleet import ExecutorReport
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import CanaryRelease, Event, Manifest, Receipt, StoredFile, StoredOriginal, Version
from adapter_store.catalog.records import ModelState, Pin
from adapter_store.catalog.usage import UsageHour
from adapter_store.rpcs.messages import adapter_message, event_message
from loradock.executor_limits import ExecutorLimits
from loradock.formats.packed import Entry, TensorSpec, encode_header, read_packed
from loradock.formats.profile import AddedToken, ModelChange, TextProfile, TokenizerChange, profile_digest
from loradock.usage import Histogram, Tally
from tests.support.fuzzing import changed, damaged, dumps, fuzz, json_files, result_or_refusal

DIGEST = "sha256:" + "ab" * 32
VERSIONS = tuple(Version(n, DIGEST, 4580, "bfloat16", (2,), ("q_proj",), 1.8e9, f"{n:019}-{n:016}") for n in (1, 2))
UPLOADS = tuple(Event("upload", version.number, version.created) for version in VERSIONS)
ORIGINAL = StoredOriginal("/runs/bot", (StoredFile("adapter_config.json", 90, "cd" * 32, f"{3:019}-{3:016}"),))
KEPT = (VERSIONS[0], replace(VERSIONS[1], original=ORIGINAL, ignored=("args.json",)))
RECEIPTS = (Receipt("ef" * 16, "", 2),)
TALLY = Tally(1, 2, 3, 0, 1_800_000_000, 2, 1, 0, 0, Histogram(40, (1,)), Histogram(50, (1, 0, 2)))
RECORDS = {
    "manifest 1": Manifest(1, VERSIONS, 2, "", 2, (1,), history=UPLOADS),
    "manifest 4": Manifest(
        1, KEPT, 1, "", 3, (), {"next": 2}, CanaryRelease(2, 0.1), {"a": "b"}, UPLOADS[:1], 4, RECEIPTS
    ),
    "pins": ModelState((Pin("acme", "bot", 1),)),
    "changes": ChangeLog(2, 1, (Change(2, "acme", "bot", 4),)),
    "usage": UsageHour({("bot", 1, 2): TALLY}, {"reporter": 4}),
    "executor": ExecutorReport("one", 1.8e9, ExecutorLimits(64, 300, 1, 1, "bfloat16", True, "", ("base",))),
}
PROFILE = TextProfile(
    chat_templates={"default": "{{ messages }}"},
    named_tokens={"eos_token": "<end>"},
    end_token_ids=(2,),
    sampling={"temperature": 0.5},
    response_template={"fields": {}},
    tokenizer=TokenizerChange((AddedToken(7, "<end>"),), (6,), None, ModelChange(7, [[1, "a"]], 0, [["a", "b"]], {})),
    vocab_size=8,
).encode()
TENSORS = [TensorSpec("text_profile", "U8", (len(PROFILE),)), TensorSpec("norm.weight", "F32", (2, 2))]
PACKED = encode_header([Entry("norm", "norm")], TENSORS) + PROFILE + bytes(16)


def with_checksum(fields):
    """As a faulty release or a restore by hand might leave it: the checksum is right, and the content is not."""
    fields = json.loads(dumps(fields, depth=200))
    covered = {name: value for name, value in fields.items() if name not in ("format", "crc32")}
    checksum = zlib.crc32(json.dumps(covered, separators=(",", ":"), sort_keys=True).encode())
    return dumps(fields | {"crc32": checksum})


STORED = {name: json.loads(records.encode(record)) for name, record in RECORDS.items()}
STORED["manifest 1"] = {"format": 1} | {
    name: STORED["manifest 1"][name] for name in ("first", "versions", "current", "fence")
}


@pytest.mark.parametrize("name", RECORDS)
@fuzz
@given(data=st.data())
def test_a_record_is_refused_or_can_be_stored_again(name, data):
    fields = STORED[name]
    content = data.draw(changed(fields).map(with_checksum) | json_files(fields))
    kind = type(RECORDS[name])
    with result_or_refusal():
        record = records.decode(content, kind, name)
        assert records.decode(records.encode(record), kind, name) == record


@fuzz
@given(changed(STORED["manifest 1"]) | changed(STORED["manifest 4"]))
@example(STORED["manifest 1"] | {"current": 10**8})
def test_a_manifest_is_refused_or_can_be_listed(fields):
    """A page of names has many manifests, and one that could not be sent would fail them all."""
    content = with_checksum(fields)
    with result_or_refusal():
        manifest = records.decode(content, Manifest, "manifest")
        assert adapter_message(Scope("acme", "model"), "bot", manifest, ModelState()).name == "bot"
        assert len([event_message(event) for event in manifest.history]) <= 100
        assert not manifest.deleted().versions


@st.composite
def packed_files(draw):
    (length,) = struct.unpack_from("<Q", PACKED)
    header = json.loads(PACKED[8 : 8 + length])
    if draw(st.booleans()):
        header["__metadata__"]["loradock"] = dumps(
            draw(changed(json.loads(header["__metadata__"]["loradock"])))
        ).decode()
    else:
        header = draw(changed(header))
    text = dumps(header)
    return struct.pack("<Q", len(text)) + text + PACKED[8 + length :]


@fuzz
@given(packed_files() | damaged(PACKED))
def test_a_packed_file_is_refused_or_has_what_its_header_says(content):
    with result_or_refusal():
        packed = read_packed(content)
        assert all(tensor.nbytes <= len(content) for tensor in packed.tensors.values())
        assert all(entry.kind in ("lora", "experts", "rows", "norm") and entry.rank >= 0 for entry in packed.entries)
    with result_or_refusal(()):
        assert leading_profile(iter([content]), profile_digest(PROFILE)) in (None, PROFILE)


@fuzz
@given(json_files(json.loads(PROFILE)))
def test_a_text_profile_is_refused_or_can_be_stored_again(content):
    with result_or_refusal():
        stored = TextProfile.decode(content).encode()
        assert TextProfile.decode(stored).encode() == stored

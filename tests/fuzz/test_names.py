"""References, labels, keys of objects, and the keys file."""

import json

from hypothesis import given
from hypothesis import strategies as st

from adapter_store.catalog import layout
from adapter_store.catalog.layout import Scope
from adapter_store.storage.s3 import S3Location
from loradock.labels import check_labels, check_selectors, is_selected
from loradock.names import Reference, check_alias, check_name
from loradock.serving.access import Access
from loradock.serving.keys import hash_secret, list_keys
from tests.support.fuzzing import damaged, fuzz, json_files, result_or_refusal, texts

DIGEST = "sha256:" + "ab" * 32
SCOPE = Scope("Acme", "model")
KEY = {"id": "1", "sha256": hash_secret("ld_1"), "tenant": "acme", "roles": ["admin"], "note": "", "created": ""}


def near(*valid):
    return st.sampled_from(valid).flatmap(damaged)


@fuzz
@given(near("team/bot@12", "bot@staging", f"bot@{DIGEST}", DIGEST))
def test_a_reference_is_refused_or_reads_back_as_it_was_written(text):
    with result_or_refusal():
        assert str(Reference.parse(text)) == text
    for check in check_name, check_alias:
        with result_or_refusal():
            assert check(text).isascii() and len(text) <= 128


@fuzz
@given(st.dictionaries(near("team"), near("search"), max_size=2), st.lists(near("team=search"), max_size=2))
def test_labels_are_refused_or_can_be_selected(labels, selectors):
    with result_or_refusal():
        assert is_selected(check_labels(labels), check_selectors([f"{key}={value}" for key, value in labels.items()]))
    with result_or_refusal():
        assert is_selected({}, check_selectors(selectors)) == (not selectors)


@fuzz
@given(
    near(
        SCOPE.name_marker("Team/bot", 1),
        SCOPE.digest_marker(DIGEST, "Bot", 2),
        SCOPE.blob("Bot", "1798185358490952326-c6a895160e20737b"),
        layout.usage_hour(SCOPE, 0),
    )
)
def test_a_strange_object_in_the_bucket_is_read_or_passed_over(key):
    with result_or_refusal(()):
        marker = layout.parse_marker(key)
        assert marker is None or marker.number >= 0
        blob = layout.parse_blob(key)
        assert blob is None or isinstance(layout.upload_age(blob[1]), float)
        assert layout.parse_usage(key) != ""


@fuzz
@given(near("s3://bucket/some/prefix"))
def test_an_s3_url_is_refused_or_has_a_bucket(url):
    with result_or_refusal():
        assert S3Location.parse(url).bucket


@fuzz
@given(json_files({"version": 1, "keys": [KEY]}), near("Bearer ld_1") | texts)
def test_a_keys_file_is_refused_or_identifies_callers(tmp_path, content, authorization):
    path = tmp_path / "keys.json"
    path.write_bytes(content)
    with result_or_refusal():
        for key in list_keys(path):
            assert key.id.isprintable()
        assert Access(path).identify("Bearer ld_1", "").tenant in json.dumps(json.loads(content))
    with result_or_refusal():
        assert Access(path).identify(authorization, "").roles

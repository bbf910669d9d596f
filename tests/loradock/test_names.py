"""References, labels and canary keys, for any text."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_store.catalog import layout
from loradock.canary import goes_to_canary
from loradock.errors import InvalidArgument
from loradock.labels import check_labels, is_selected
from loradock.names import Reference, check_alias, check_name

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
SCOPE = layout.Scope("tenant", "model")
USERS = [f"user-{n}" for n in range(4000)]


@SEEDED
@given(st.lists(st.sampled_from([*"aZ10./@-=!\n é", "names", "sha256:" + "0" * 64]), max_size=7).map("".join))
def test_a_reference_is_refused_or_reads_back_and_its_name_stays_one_part_of_a_key(text):
    with suppress(InvalidArgument):
        reference = Reference.parse(text)
        assert str(reference) == text
        if name := reference.name:
            blob = SCOPE.blob(name, layout.new_upload_id(""))
            assert "/" not in blob.removeprefix(SCOPE.blobs)
            assert layout.parse_blob(blob)[0] == layout.parse_marker(SCOPE.name_marker(name, 1)).name == name


@pytest.mark.parametrize("name", ["/a", "a/", "a//b", "a/../b", "a/.b", "a=b", "a/b\n", "a/" * 64 + "a"])
def test_a_slash_only_joins_parts_that_are_names(name):
    assert check_name("a/" * 63 + "ab")
    with pytest.raises(InvalidArgument):
        check_name(name)


def test_tenants_and_aliases_have_no_slashes_and_no_alias_hides_a_number():
    with pytest.raises(InvalidArgument):
        check_name("a/b", "tenant")
    for alias in ("a/b", "4", "", "latest", "a" * 65):
        with pytest.raises(InvalidArgument):
            check_alias(alias)


@pytest.mark.parametrize("labels", [{"": "a"}, {"a=b": "c"}, {"a": "\x1b[2J"}, {"a": "é" * 65}, {"a": "\ud800"}])
def test_bad_labels_are_refused(labels):
    with pytest.raises(InvalidArgument):
        check_labels(labels)


def test_a_listing_needs_all_of_its_selectors():
    labels = {"team": "a=b", "empty": ""}
    assert is_selected(labels, ["team=a=b", "team", "empty="])
    assert not any(is_selected(labels, ["team", other]) for other in ("team=a", "team=", "other"))


def test_a_canary_gets_its_share_of_keys_and_keeps_them_as_it_grows():
    def chosen(share, number=2):
        return {user for user in USERS if goes_to_canary(user, "a", number, share)}

    assert len(chosen(0.1)) == pytest.approx(400, abs=60)  # three standard deviations
    assert set() == chosen(0) < chosen(0.1) < chosen(0.5) < chosen(1) == set(USERS)
    assert len(chosen(0.1) & chosen(0.1, number=3)) < 80

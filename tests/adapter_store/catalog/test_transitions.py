"""A manifest under any order of changes, beside a plain model of what is live, stored and rejected."""

import json
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from adapter_store.catalog import transitions
from adapter_store.catalog.manifest import MAX_HISTORY, MAX_RECEIPTS, Event, Manifest, Version
from adapter_store.catalog.records import decode, encode
from adapter_store.catalog.transitions import ReleaseOptions
from loradock.errors import FailedPrecondition, NotFound

NUMBERS = st.integers(1, 6)
ALIASES = st.sampled_from(["staging", "eval"])


def version(content, time):
    return Version(0, content, 1, "bfloat16", (8,), ("q_proj",), time, f"{time:019.0f}-0")


class Name(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.manifest = Manifest()
        self.time = 0.0
        self.contents = {}  # by number
        self.given = 0
        self.live = []  # what went live and was not rejected since; the current version is last
        self.aliases = {}
        self.canary = None
        self.repeatable = []  # the uploads with `once` since the name last had no version

    def apply(self, change):
        """Twice, as after a lost reply."""
        self.manifest = transitions.fenced(self.manifest, change(self.manifest))
        assert change(self.manifest) == self.manifest

    def event(self, action, number, **fields):
        self.time += 1
        return Event(action, number, self.time, **fields)

    @property
    def current(self):
        return self.live[-1] if self.live else 0

    @property
    def in_use(self):
        return {self.current, self.canary, *self.aliases.values()}

    def go_live(self, number):
        self.live = [other for other in self.live if other != number] + [number]
        self.canary = None if self.canary == number else self.canary

    def forget(self, numbers):
        self.contents = {number: content for number, content in self.contents.items() if number not in numbers}
        self.live = [number for number in self.live if number not in numbers]
        self.repeatable = self.repeatable if self.contents else []

    @rule(content=st.sampled_from("abcd"), promote=st.booleans(), keep=st.none() | st.integers(1, 3))
    def upload(self, content, promote, keep):
        self.time += 1
        new = version(content, self.time)
        self.apply(lambda manifest: transitions.commit(manifest, new, ReleaseOptions(promote, keep=keep), 100))
        copies = [number for number, stored in self.contents.items() if stored == content]
        if self.current in copies:
            number = self.current
        elif copies and not promote:
            number = copies[-1]
        else:
            self.given += 1
            number = self.given
            self.contents[number] = content
        if promote:
            self.go_live(number)
        if keep:
            self.forget(set(list(self.contents)[:-keep]) - self.in_use - {number})

    @rule(promote=st.booleans(), keep=st.none() | st.integers(1, 3))
    def upload_a_new_checkpoint(self, promote, keep):
        self.time += 1
        new, options = version(f"step {self.time}", self.time), ReleaseOptions(promote, keep=keep, once=True)
        self.apply(lambda manifest: transitions.commit(manifest, new, options, 100))
        self.repeatable.append((new.digest, options))
        self.given += 1
        self.contents[self.given] = new.digest
        if promote:
            self.go_live(self.given)
        if keep:
            self.forget(set(list(self.contents)[:-keep]) - self.in_use - {self.given})

    @invariant()
    def repeating_an_upload_with_once_changes_nothing(self):
        for content, options in self.repeatable:
            for repeat in (options, ReleaseOptions(promote=False, once=True)):
                repeated = transitions.commit(self.manifest, version(content, self.time + 1), repeat, 100)
                assert repeated.resolves_like(self.manifest)
                assert (repeated.history, repeated.receipts) == (self.manifest.history, self.manifest.receipts)

    @rule(number=NUMBERS, expected=st.none() | st.integers(0, 6))
    def promote(self, number, expected):
        event = self.event("promote", number)
        if number in self.contents and expected in (None, self.current):
            self.apply(lambda manifest: transitions.promote(manifest, event, expected))
            self.go_live(number)
        else:
            with pytest.raises((FailedPrecondition, NotFound)):
                transitions.promote(self.manifest, event, expected)

    @rule()
    def roll_back(self):
        if len(self.live) < 2 and not self.canary:
            with pytest.raises(FailedPrecondition):
                transitions.rollback_target(self.manifest)
            return
        event = self.event("rollback", transitions.rollback_target(self.manifest))
        self.apply(lambda manifest: transitions.roll_back(manifest, event))
        if not self.canary:
            self.live.pop()
        self.canary = None

    @rule(alias=ALIASES, number=st.integers(0, 6))
    def set_alias(self, alias, number):
        event = self.event("alias", number, alias=alias)
        if number in self.contents or (not number and alias in self.aliases):
            self.apply(lambda manifest: transitions.set_alias(manifest, event))
            self.aliases = {name: its for name, its in (self.aliases | {alias: number}).items() if its}
        else:
            with pytest.raises(NotFound):
                transitions.set_alias(self.manifest, event)

    @rule(number=NUMBERS)
    def set_canary(self, number):
        event = self.event("canary", number, share=0.5)
        if number in self.contents and self.current not in (0, number):
            self.apply(lambda manifest: transitions.set_canary(manifest, event))
            self.canary = number
        else:
            with pytest.raises((FailedPrecondition, NotFound)):
                transitions.set_canary(self.manifest, event)

    @rule(number=NUMBERS)
    def delete_version(self, number):
        if number in self.in_use:
            with pytest.raises(FailedPrecondition):
                transitions.delete_version(self.manifest, number)
        else:
            self.apply(lambda manifest: transitions.delete_version(manifest, number))
            self.forget({number})

    @invariant()
    def agrees_with_the_model(self):
        manifest = self.manifest
        assert {version.number: version.digest for version in manifest.versions} == self.contents
        assert (manifest.current, list(manifest.live_before)) == (self.current, self.live[:-1])
        assert (manifest.aliases, manifest.canary and manifest.canary.number) == (self.aliases, self.canary)
        assert self.in_use - {0, None} <= self.contents.keys()

    @invariant()
    def is_stored_whole(self):
        assert decode(encode(self.manifest), Manifest, "key") == self.manifest


TestName = Name.TestCase
TestName.settings = settings(max_examples=60, stateful_step_count=25, derandomize=True, deadline=None, database=None)


def uploaded(count, **options):
    manifest = Manifest()
    for n in range(1, count + 1):
        manifest = transitions.commit(manifest, version(f"{n:05}", 1e9 + n), ReleaseOptions(**options), 10)
    return manifest


def test_a_pruned_manifest_stops_growing():
    assert len(uploaded(200, keep=2).history) == MAX_HISTORY
    early, late = (json.dumps(uploaded(count, keep=2).to_fields()) for count in (200, 400))
    assert len(early) == len(late)
    assert len(uploaded(MAX_RECEIPTS + 1, keep=2, once=True).receipts) == MAX_RECEIPTS


def upload_each(manifest, steps, keep, once=True):
    """As the client does it: all checkpoints but the last are only staged, and the last one prunes."""
    for step in steps:
        options = ReleaseOptions(keep=keep, once=once) if step == steps[-1] else ReleaseOptions(False, once=once)
        manifest = transitions.commit(manifest, version(f"step {step}", 1e9 + manifest.last * 100 + step), options, 99)
    return manifest


def contents(manifest):
    return [version.digest for version in manifest.versions]


@pytest.mark.parametrize("steps", [5, 6], ids=["the same run", "after more training"])
def test_repeating_a_run_that_was_pruned_without_receipts_keeps_its_latest_checkpoints(steps):
    pruned = upload_each(Manifest(), range(1, 6), keep=3, once=False)
    repeated = upload_each(pruned, range(1, steps + 1), keep=3)
    assert [(version.number, version.digest) for version in repeated.versions][:2] == [
        (step, f"step {step}") for step in (steps - 2, steps - 1)
    ]
    assert contents(repeated)[2:] == [f"step {steps}"] == [repeated.find().digest]
    again = upload_each(repeated, range(1, steps + 1), keep=3)
    assert again.resolves_like(repeated) and again.last == repeated.last


def test_a_later_prune_gives_up_checkpoints_that_were_stored_again_before_any_other_version():
    pruned = upload_each(Manifest(), range(1, 6), keep=2, once=False)
    with_fix = transitions.commit(pruned, version("fix", 2e9), ReleaseOptions(promote=False), 99)
    repeated = upload_each(with_fix, range(1, 6), keep=None)
    assert contents(transitions.prune(repeated, 3)) == ["step 4", "step 5", "fix"]


def test_releasing_an_early_checkpoint_with_other_options_makes_no_later_one_old():
    manifest = upload_each(Manifest(), range(1, 6), keep=None)
    assert contents(upload_each(manifest, [1, 2], keep=2)) == ["step 2", "step 4", "step 5"]


def test_aliases_and_labels_have_limits():
    manifest = uploaded(1)
    with pytest.raises(FailedPrecondition, match="32 aliases"):
        for n in range(33):
            manifest = transitions.set_alias(manifest, Event("alias", 1, 0, alias=f"a{n}"))
    with pytest.raises(FailedPrecondition, match="32 labels"):
        for n in range(33):
            manifest = transitions.set_labels(manifest, {f"a{n}": ""})
    assert len(manifest.aliases) == len(manifest.labels) == 32


def test_a_canary_needs_two_versions_of_one_task_that_is_not_embedding():
    manifest = Manifest()
    for time, task in enumerate(["classify", "classify", "generate", "embed", "embed"], 1):
        new = replace(version(str(time), time), task=task)
        manifest = transitions.commit(manifest, new, ReleaseOptions(promote=time == 1), 10)
    with pytest.raises(FailedPrecondition, match="is a classifier and the canary a text generator"):
        transitions.set_canary(manifest, Event("canary", 3, 10, share=0.1))
    split = transitions.set_canary(manifest, Event("canary", 2, 10, share=0.1))
    with pytest.raises(FailedPrecondition, match="End the canary first"):
        transitions.promote(split, Event("promote", 4, 11))
    with pytest.raises(FailedPrecondition, match="cannot have a canary"):
        transitions.set_canary(
            transitions.roll_back(split, Event("rollback", 4, 11)), Event("canary", 5, 12, share=0.1)
        )

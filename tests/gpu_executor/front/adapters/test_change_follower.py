"""What an executor still holds and serves after the store's changes, in any order of polls, requests and writes."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from adapter_store.catalog import transitions
from adapter_store.catalog.changes import Announcement, ChangeLog
from adapter_store.catalog.manifest import Event, Manifest, Version
from adapter_store.catalog.transitions import ReleaseOptions
from gpu_executor.front.adapters import change_follower
from gpu_executor.front.adapters.change_follower import WATCH_SECONDS, ChangeFollower
from gpu_executor.front.adapters.record import ChangedName, Gone, ResolvedVersion, VersionRoute
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity
from gpu_executor.front.adapters.resolver import Resolver
from gpu_executor.protocol import Drop
from loradock.errors import LoradockError, NotFound, Unavailable
from loradock.names import Reference


def digest(content):
    return f"sha256:{content:064x}"


class Site:
    """An executor that holds whatever it has been asked for, and a store with the real manifests and log."""

    reachable = True

    def __init__(self):
        self.manifests = {}
        self.cache = None  # if it is set, look-ups are answered from these older manifests
        self.log = ChangeLog()
        self.cursor = 0
        self.clock = 0
        self.sent = []
        self.batches = []
        self.registry = AdapterRegistry(Capacity(2, 4096, 4096, 0, 1), self.sent.append, lambda job: None)
        self.resolver = Resolver(self, 60, self.registry.knows)
        self.follower = ChangeFollower(self, self.registry, self.resolver)

    # The store

    def announce(self, name):
        self.log = self.log.extended([Announcement("acme", name, self.manifests.get(name, Manifest()).revision + 1)])

    def write(self, name, change):
        old = self.manifests.get(name, Manifest())
        self.clock += 1
        self.manifests[name] = replace(change(old), revision=old.revision + 1)

    def change(self, name, change):
        self.announce(name)
        self.write(name, change)

    def adding(self, content, **options):
        def commit(manifest):
            new = Version(0, digest(content), 1, "bfloat16", (8,), (), self.clock, f"{self.clock:019}")
            return transitions.commit(manifest, new, ReleaseOptions(**options), 1000)

        return commit

    def route(self, reference, manifests):
        parsed = Reference.parse(reference)
        manifest = manifests.get(parsed.name, Manifest())

        def resolved(version):
            return ResolvedVersion("acme", parsed.name, version.number, version.digest, 1)

        version = manifest.look_up(parsed)
        if version is None:
            return Gone(manifest.revision)
        canary = resolved(manifest.find(manifest.canary.number)) if parsed.is_bare and manifest.canary else None
        return VersionRoute(resolved(version), canary, 1.0 if canary else 0.0, manifest.revision)

    async def resolve(self, tenant, reference):
        if not self.reachable:
            raise Unavailable("unreachable")
        route = self.route(reference, self.cache or self.manifests)
        if isinstance(route, Gone):
            raise NotFound("gone")
        return route

    async def resolve_all(self, references):
        if not self.reachable:
            raise Unavailable("unreachable")
        self.batches.append([reference for _, reference in references])
        return {(tenant, reference): self.route(reference, self.manifests) for tenant, reference in references}

    # The executor

    async def ask(self, reference):
        version = (await self.resolver.resolve("acme", reference, canary_key="user")).version
        self.registry.preload([version], time.monotonic())
        return version.number

    async def poll(self, now=0, missed=False):
        changes = [change for change in self.log.changes if change.position > self.cursor and not missed]
        self.cursor = self.log.position
        self.follower.hear([ChangedName(one.tenant, one.name, one.revision) for one in changes], missed, now)
        await self.follower.catch_up(now)
        await self.follower.audit_if_due(now)

    async def in_an_outage(self, reference):
        """The version that answers, or None."""
        self.reachable = False
        try:
            return (await self.resolver.resolve("acme", reference, canary_key="user")).version.number
        except Unavailable:
            return None
        finally:
            await asyncio.sleep(0)
            self.reachable = True

    @property
    def dropped(self):
        return [command.key.digest for command in self.sent if isinstance(command, Drop)]


def rolling_back(manifest):
    return transitions.roll_back(manifest, Event("rollback", transitions.rollback_target(manifest), time.time_ns()))


@pytest.fixture
async def site(monkeypatch):
    """The name `a` has had requests at version 1, and then at version 2."""
    monkeypatch.setattr(change_follower, "_AUDIT_PAUSE_SECONDS", 0)
    site = Site()
    for content in (1, 2):
        site.change("a", site.adding(content))
        await site.ask("a")
    await site.poll()
    site.batches.clear()
    return site


async def test_an_outage_brings_back_no_version_that_was_rolled_back(site):
    site.change("a", rolling_back)
    await site.poll()
    assert await site.in_an_outage("a") == 1


async def test_an_outage_brings_back_no_ended_canary_of_a_pinned_name(site):
    site.change("a", lambda manifest: transitions.set_canary(manifest, Event("canary", 1, 9, share=1)))
    assert await site.ask("a") == 1
    site.change("a", rolling_back)
    await site.poll()
    site.resolver.remember_pin(site.route("a", site.manifests).version, time.monotonic())
    assert await site.in_an_outage("a") == 2


async def test_a_deleted_version_does_not_answer_in_an_outage_though_another_has_its_content(site):
    await site.ask("a@1")
    site.change("a", site.adding(1))
    site.change("a", lambda manifest: transitions.delete_version(manifest, 1))
    await site.poll()
    assert [await site.in_an_outage("a@1"), await site.in_an_outage("a"), site.dropped] == [None, 3, []]


async def test_a_change_is_found_when_it_happens_after_the_poll_that_told_of_it(site):
    site.announce("a")
    await site.poll()
    site.write("a", rolling_back)
    await site.poll()
    assert await site.in_an_outage("a") == 1


async def test_a_change_that_never_happens_costs_no_answer_and_is_forgotten(site):
    site.announce("a")
    await site.poll()
    await site.poll(now=WATCH_SECONDS + 1)
    site.batches.clear()
    await site.poll(now=WATCH_SECONDS + 2)
    assert (await site.in_an_outage("a"), site.batches) == (2, [])


async def test_a_look_up_from_a_replicas_cache_brings_back_neither_an_answer_nor_a_deleted_name(site):
    site.cache = dict(site.manifests)
    site.change("a", rolling_back)
    await site.poll()
    assert await site.ask("a") == 2
    assert await site.in_an_outage("a") == 1
    site.change("a", Manifest.deleted)
    await site.poll()
    assert await site.ask("a") == 2
    await site.poll()
    assert (await site.in_an_outage("a"), site.registry.records) == (None, {})


async def test_a_change_makes_the_executor_ask_once_and_only_about_what_it_holds_of_that_name(site):
    for name, content in (("b", 3), ("unheard-of", 4)):
        site.change(name, site.adding(content))
    await site.ask("b")
    await site.poll()
    site.batches.clear()
    site.change("b", Manifest.deleted)
    site.change("unheard-of", Manifest.deleted)
    await site.poll()
    await site.poll()
    assert (site.batches, site.dropped) == ([["b", f"b@{digest(3)}"]], [digest(3)])


async def test_missed_changes_are_sought_a_few_names_at_a_time_and_slots_first_until_all_are_found(site):
    for content in range(10, 20):
        site.write(f"n{content}", site.adding(content))
        await site.ask(f"n{content}")
    site.registry.slots_seen([site.route("n19", site.manifests).version.key])
    for name in ("n12", "n19"):
        site.write(name, Manifest.deleted)
    site.write("a", rolling_back)
    site.reachable = False
    with pytest.raises(Unavailable):
        await site.poll(missed=True)
    site.reachable = True
    await site.poll()
    assert list(dict.fromkeys(site.dropped)) == [digest(19), digest(12)]
    assert max(len({reference.partition("@")[0] for reference in batch}) for batch in site.batches) == 4
    assert await site.in_an_outage("a") == 1


async def test_a_change_that_no_log_tells_of_is_found_within_an_hour(site):
    site.write("a", rolling_back)
    await site.poll(now=3600)
    assert await site.in_an_outage("a") == 1


@pytest.mark.parametrize("seed", range(20))
async def test_after_a_poll_an_outage_serves_only_what_the_store_would(seed):
    rng, site = random.Random(seed), Site()
    references = ["a", "a@1", "a@2", "a@3", "a@next", "a@latest", "a@canary", f"a@{digest(1)}"]
    served = 0

    def any_change():
        event = Event("promote", rng.randint(0, 4), site.clock, alias="next", share=1)
        return rng.choice(
            [
                *[site.adding(rng.randint(1, 3), promote=rng.random() < 0.7, keep=rng.choice([None, 2]))] * 3,
                rolling_back,
                lambda manifest: transitions.promote(manifest, event),
                lambda manifest: transitions.set_alias(manifest, event),
                lambda manifest: transitions.set_canary(manifest, event),
                lambda manifest: transitions.delete_version(manifest, event.number or 1),
            ]
        )

    for _ in range(40):
        before = dict(site.manifests)
        site.announce("a")
        if rng.random() < 0.3:
            await site.poll()
        with suppress(LoradockError):
            site.write("a", any_change())
        if rng.random() < 0.3:
            await site.poll()
        site.cache = rng.choice([None, before])
        for reference in rng.sample(references, 2):
            with suppress(NotFound):
                await site.ask(reference)
        await site.poll()
        for reference in references:
            route = site.route(reference, site.manifests)
            right = [] if isinstance(route, Gone) else [version.number for version in route.choices("user")]
            answer = await site.in_an_outage(reference)
            assert answer in (None, *right), reference
            served += answer is not None
        stored = site.manifests.get("a", Manifest()).digests
        assert {version.digest for version in site.registry.versions()} <= stored
    assert served > 20

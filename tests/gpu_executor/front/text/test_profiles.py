"""What the front keeps in memory for adapters' text profiles."""

import asyncio
import gc

import pytest

from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.profiles import Profiles
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.errors import NotFound
from loradock.formats.profile import AddedToken, TextProfile, TokenizerChange, profile_digest
from tests.support.tokenizers import byte_level

BASE = TextHandling(Tokenizer(byte_level()), 268)


class Store:
    def __init__(self):
        self.profiles = {}
        self.fetches = 0

    def add(self, name, tenant="acme", **fields):
        self.profiles[name] = TextProfile(**fields).encode()
        return ResolvedVersion(tenant, name, 1, name, 0, profile_digest(self.profiles[name]))

    async def fetch(self, version):
        self.fetches += 1
        await asyncio.sleep(0)
        if version.name not in self.profiles:
            raise NotFound("It was deleted.")
        return self.profiles[version.name]


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def profiles(store):
    profiles = Profiles(BASE, store.fetch)
    yield profiles
    profiles.close()


def adding(text):
    return TokenizerChange((AddedToken(268, text),))


async def test_an_adapter_without_a_profile_asks_the_store_nothing(store, profiles):
    text = await profiles.find(ResolvedVersion("acme", "a", 1, "digest", 0))
    assert text.tokenizer is BASE.tokenizer
    assert store.fetches == 0


async def test_profiles_that_change_the_tokenizer_alike_or_not_at_all_share_one(store, profiles):
    tokenizers = set()
    for number in range(1000):
        change = adding("<new>") if number % 2 else None
        version = store.add(str(number), chat_templates={"default": str(number)}, tokenizer=change)
        tokenizers.add((await profiles.find(version)).tokenizer)
    assert len(tokenizers) == 2


@pytest.mark.parametrize("tokens, kept", [(1, 14), (1000, 1)])
async def test_one_tenants_tokenizers_neither_fill_memory_nor_push_out_anothers(store, monkeypatch, tokens, kept):
    monkeypatch.setattr("gpu_executor.front.text.profiles._READY_BYTES", 2 << 20)
    profiles = Profiles(BASE, store.fetch)
    theirs = store.add("theirs", "other", tokenizer=adding("<theirs>"))
    their_text = await profiles.find(theirs)
    for number in range(kept + 3):
        added = tuple(AddedToken(268 + n, f"<{number}-{n}>") for n in range(tokens))
        text = await profiles.find(store.add(str(number), tokenizer=TokenizerChange(added)))
        assert text.tokenizer.encode(f"<{number}-0>") == [268]
        assert text.tokenizer.piece(268) == f"<{number}-0>"
    gc.collect()
    assert len(profiles.tokenizers) == kept + 1
    assert await profiles.find(theirs) is their_text
    assert BASE.tokenizer.piece(268) == ""
    profiles.close()


async def test_a_load_ends_with_the_last_request_that_waits_for_it(store):
    fetches = []

    async def fetch(version):
        fetches.append(asyncio.get_running_loop().create_future())
        return await fetches[-1]

    profiles = Profiles(BASE, fetch)
    version = store.add("a", end_token_ids=(5,))
    requests = [asyncio.create_task(profiles.find(version)) for _ in range(2)]
    while not fetches:
        await asyncio.sleep(0)
    for request in requests:
        assert not fetches[0].done()
        request.cancel()
        await asyncio.wait([request])
    assert fetches[0].cancelled()
    profiles.close()


async def test_requests_share_one_fetch_and_a_deleted_name_fails_only_its_own(store, profiles):
    gone, kept = (store.add(name, end_token_ids=(5,)) for name in ("gone", "kept"))
    del store.profiles["gone"]
    failure, *found = await asyncio.gather(*map(profiles.find, [gone, kept, kept]), return_exceptions=True)
    assert isinstance(failure, NotFound)
    assert [text.end_token_ids for text in found] == [{5}, {5}]
    assert store.fetches == 2


async def test_a_pulled_adapters_profile_serves_its_own_tenant_without_the_store(store, profiles):
    version = store.add("a", end_token_ids=(5,))
    profiles.remember("acme", store.profiles.pop("a"))
    assert (await profiles.find(version)).end_token_ids == {5}
    with pytest.raises(NotFound):
        await profiles.find(version._replace(tenant="other"))

"""What the front keeps in memory for adapters' text profiles."""

import asyncio
import gc

import pytest

from gpu_executor.adapters.record import ResolvedVersion
from gpu_executor.text.handling import TextHandling
from gpu_executor.text.profiles import Profiles
from gpu_executor.text.tokenizer import Tokenizer
from loradock.errors import NotFound
from loradock.text.profile import AddedToken, TextProfile, TokenizerChange, profile_digest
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
    return Profiles(BASE, store.fetch)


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


async def test_a_thousand_vocabularies_are_not_all_kept(store, profiles):
    for number in range(1000):
        text = await profiles.find(store.add(str(number), tokenizer=adding(f"<{number}>")))
        assert text.tokenizer.encode(f"<{number}>") == [268]
        assert text.tokenizer.piece(268) == f"<{number}>"
    gc.collect()
    assert len(profiles.tokenizers) <= 256
    assert BASE.tokenizer.piece(268) == ""


async def test_few_tokenizers_with_thousands_of_added_tokens_are_kept(store, monkeypatch):
    monkeypatch.setattr("gpu_executor.text.profiles._HANDLINGS", 8)
    profiles = Profiles(BASE, store.fetch)
    for number in range(4):
        tokens = tuple(AddedToken(268 + n, f"<{number}-{n}>") for n in range(1500))
        await profiles.find(store.add(str(number), tokenizer=TokenizerChange(tokens)))
    gc.collect()
    assert len(profiles.tokenizers) == 2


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

"""An adapter's large tokenizer lives in a worker, and works as it would in the front."""

import json
import random

import psutil
import pytest

from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.profiles import Profiles
from gpu_executor.front.text.remote_tokenizers import MAX_LOCAL_ADDED_TOKENS, RemoteTokenizer
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.formats.profile import RULES, AddedToken, ModelChange, TextProfile, TokenizerChange, profile_digest
from loradock.text import tokenizer_change
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.tokenizers import byte_level, sentencepiece

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEMPLATE = "{% for message in messages %}<s>{{ message.content }}{% endfor %}"
WORDS = ["a", " a", "c", " c", "b", "语言", "🦜", "<s>", "<0>", "<new>", "own", " ", "é"]


class Adapters:
    def __init__(self, backend):
        self.base = TextHandling(Tokenizer(backend), 5000, {"default": TEMPLATE}, {"bos_token": "<s>"})
        self.written = json.loads(backend.to_str())
        self.size = backend.get_vocab_size()
        self.profiles = Profiles(self.base, None)
        self.reader = Reader(self.base, 100_000)

    def own_model(self, token="own", options=None):
        """It loses the last merge, has another token in place of that merge's, and one more."""
        model = self.written["model"]
        options = options or {key: value for key, value in model.items() if key not in ("vocab", "merges")}
        entries = [[self.size - 1, token], [self.size, "<b>"]]
        return ModelChange(self.size + 1, entries, len(model["merges"]) - 1, [], options)

    def rules(self, **changed):
        return {name: self.written[name] for name in RULES} | changed

    async def load(self, tenant="acme", **change):
        stored = TextProfile(tokenizer=TokenizerChange(**change)).encode()
        self.profiles.remember(tenant, stored)
        return await self.profiles.find(ResolvedVersion(tenant, "a", 1, "digest", 0, profile_digest(stored)))

    def in_front(self, **change):
        change = TokenizerChange(**change)
        return self.base.with_profile(TextProfile(tokenizer=change), self.base.tokenizer.changed(change))

    async def ids(self, prompt, text):
        return (await self.reader.read(GenerateRequest(prompt=prompt), text)).prompt


@pytest.fixture(scope="module")
def both():
    both = {"bytes": Adapters(byte_level()), "pieces": Adapters(sentencepiece())}
    yield both
    for adapters in both.values():
        adapters.profiles.close()
        adapters.reader.sandboxes.close()


@pytest.fixture
def adapters(both):
    return both["bytes"]


@pytest.mark.parametrize("base", ["bytes", "pieces"])
@pytest.mark.parametrize("kind", ["model", "model and rules", "many tokens"])
async def test_it_encodes_and_decodes_as_the_librarys_tokenizer_does(both, base, kind):
    adapters = both[base]
    new = (AddedToken(adapters.size + 1, "<new>", special=True), AddedToken(adapters.size + 2, "Up", normalized=True))
    many = tuple(AddedToken(adapters.size + n, f"<{n}>") for n in range(MAX_LOCAL_ADDED_TOKENS + 1))
    rules = adapters.rules(normalizer={"type": "Lowercase"}, decoder=None)
    change = {
        "model": {"model": adapters.own_model(), "added_tokens": new},
        "model and rules": {"model": adapters.own_model(), "added_tokens": new, "rules": rules},
        "many tokens": {"added_tokens": many},
    }[kind]
    remote, local = await adapters.load(**change), adapters.in_front(**change)
    assert isinstance(remote.tokenizer, RemoteTokenizer)
    assert (remote.hidden_ids, remote.own_tokens) == (local.hidden_ids, local.own_tokens)
    assert remote.tokenizer.fallback_byte_ids == local.tokenizer.fallback_byte_ids
    for token in [*WORDS, "<b>", "Up", *adapters.written["model"]["vocab"]]:
        assert remote.tokenizer.token_to_id(token) == local.tokenizer.token_to_id(token)

    rng = random.Random(0)
    for _ in range(20):
        text = "".join(rng.choices(WORDS, k=6))
        assert await adapters.ids(text, remote) == local.tokenizer.encode(text)
        chat = [{"role": "user", "content": text}]
        assert await adapters.reader.chat(chat, remote) == await adapters.reader.chat(chat, local)
        ids = rng.choices(range(adapters.size + 5), k=3) + rng.choices(range(adapters.size - 3, adapters.size + 5), k=3)
        rng.shuffle(ids)
        for at_start in (False, True):
            assert remote.tokenizer.decode(ids, at_start) == local.tokenizer.decode(ids, at_start)
        assert list(map(remote.tokenizer.piece_bytes, ids)) == list(map(local.tokenizer.piece_bytes, ids))


async def test_twenty_vocabularies_in_turn_are_built_once_and_never_in_the_front(adapters, monkeypatch):
    monkeypatch.setattr(tokenizer_change, "apply", lambda *_: pytest.fail("built in the front"))
    workers = adapters.profiles._workers
    builds = []
    build = workers._build
    monkeypatch.setattr(workers, "_build", lambda *arguments: builds.append(None) or build(*arguments))
    for number in list(range(20)) * 2:
        text = await adapters.load(model=adapters.own_model(f"own{number}"))
        assert text.tokenizer.decode(await adapters.ids("a b", text)) == "a b"
        assert text.tokenizer.piece(adapters.size - 1) == f"own{number}"
    assert len(builds) == 20


async def test_a_worker_that_dies_is_replaced_and_another_tenants_goes_on(adapters):
    ours = await adapters.load("doomed", model=adapters.own_model())
    theirs = await adapters.load(model=adapters.own_model())
    expected = await adapters.ids("a b", theirs)
    await adapters.ids("a", ours)
    idle = adapters.profiles._workers._workers._idle
    their_process, our_process = idle[-2]._process, idle[-1]._process
    our_process.kill()
    our_process.wait()
    assert await adapters.ids("a b", ours) == await adapters.ids("a b", theirs) == expected
    assert idle[-1]._process is their_process and psutil.pid_exists(their_process.pid)


async def test_its_refusals_are_those_of_the_front(adapters):
    grow = {"type": "Replace", "pattern": {"String": "z"}, "content": "z" * 1000}
    text = await adapters.load(model=adapters.own_model(), rules=adapters.rules(normalizer=grow))
    with pytest.raises(InvalidArgument, match="times as long"):
        await adapters.ids("z" * 100, text)
    with pytest.raises(InvalidArgument, match="more tokens than the context"):
        await adapters.ids("a" * 300_000, await adapters.load(model=adapters.own_model()))
    with pytest.raises(FailedPrecondition, match="does not fit"):
        await adapters.load(model=adapters.own_model(options={"type": "Other"}))

"""The engine in the caller's own process, with the least front that it needs. Tests and benchmarks drive it."""

import hashlib
import itertools
import mmap
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

from adapter_store.validation import PackOptions, pack
from gpu_executor import protocol
from gpu_executor.core.constraints.compiler import GrammarCompiler
from gpu_executor.core.parallel.team import Team
from gpu_executor.core.scheduler.loop import Engine
from gpu_executor.front.adapters.host_cache import open_anonymous_file
from gpu_executor.protocol import AdapterKey, Sampling
from gpu_executor.settings import EngineSettings
from loradock.formats.device_adapter import DeviceAdapterMaker
from loradock.formats.packed import read_packed
from loradock.formats.profile import TextProfile
from loradock.settings import MIB

# A kernel that fails must fail the test or the benchmark, and not be replaced. Drafts follow measured times, so with
# them neither the steps nor the last bits of a result would repeat. Those who want them ask for them.
_DEFAULTS = {"device": "cpu", "dtype": "float32", "kernels": "triton", "speculation": False}


@dataclass
class Answer:
    id: int
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    prompt_candidates: list | None = None
    pooled: object = None
    drafted: int = 0
    accepted: int = 0
    started: protocol.Started | None = None
    reason: str | None = None
    error: Exception | None = None


class Driver:
    """Answers each Fetch at once from `offers`, and gathers each request's events into its Answer."""

    def __init__(self, engine):
        self.engine = engine
        self.offers = {}
        self.heads = {}  # of the adapters that have a task head
        self.inbox = []
        self.open = {}
        self._ids = itertools.count()

    def submit(
        self,
        prompt,
        adapter=None,
        max_tokens=8,
        tenant="default",
        prompt_id=None,
        constraint=None,
        adapter_from=0,
        cache_salt="",
        priority=0,
        pooling=None,
        save_at=(),
        cache_answer=True,
        images=(),
        **sampling,
    ):
        answer = Answer(next(self._ids), list(prompt))
        key = None if adapter is None else self.offers[adapter].key
        submit = protocol.Submit(answer.id, tenant, key, answer.prompt, Sampling(max_tokens, **sampling))
        submit = replace(submit, prompt_id=prompt_id, constraint=constraint, adapter_from=adapter_from)
        submit = replace(submit, save_at=save_at, cache_answer=cache_answer, images=images)
        self.inbox.append(replace(submit, cache_salt=cache_salt, priority=priority, pooling=pooling))
        self.open[answer.id] = answer
        return answer

    def submit_pooled(self, prompt, adapter, mode=None, first=0, **options):
        """As the front sends an input of a task head. `mode` replaces the head's own."""
        head = self.heads[adapter]
        mode = mode or head.pooling
        positions = range(len(prompt) - 1 if mode == "last" else first, len(prompt))
        return self.submit(prompt, adapter, 0, pooling=protocol.Pooling(mode, head.layers, positions), **options)

    def submit_samples(self, count, *args, prompt_logprobs=False, seed=0, **options):
        """As the front sends a request with `n`: only the first sample scores the prompt. Their seeds count up."""
        prompt_id = next(self._ids)
        return [
            self.submit(
                *args, prompt_id=prompt_id, seed=seed + n, prompt_logprobs=prompt_logprobs and n == 0, **options
            )
            for n in range(count)
        ]

    def turn(self):
        commands = self.inbox
        self.inbox = []
        for event in self.engine.step(commands):
            self.receive(event)

    def receive(self, event):
        match event:
            case protocol.Tokens():
                for request_id, token, logprob in zip(event.request_ids, event.token_ids, event.logprobs, strict=True):
                    self.open[request_id].tokens.append(token)
                    self.open[request_id].logprobs.append(logprob)
                for index, top in event.top.items():
                    self.open[event.request_ids[index]].top.append(top)
            case protocol.Drafted():
                for request_id, drafted, accepted in zip(*event, strict=True):
                    self.open[request_id].drafted += drafted
                    self.open[request_id].accepted += accepted
            case protocol.Fetch():
                self.inbox.append(next(offer for offer in self.offers.values() if offer.key == event.key))
            case protocol.Started():
                self.open[event.request_id].started = event
            case protocol.PromptLogprobs():
                self.open[event.request_id].prompt_logprobs = event.logprobs
                self.open[event.request_id].prompt_candidates = event.candidates
            case protocol.Pooled():
                self.open[event.request_id].pooled = event.values
            case protocol.Ended():
                answer = self.open.pop(event.request_id)
                answer.reason = event.reason
                answer.error = event.error

    def run(self):
        """Until the engine has nothing left to do."""
        while self.inbox or self.engine.timeout is not None:
            self.turn()
        assert not self.open, "the engine went idle with requests that have not ended"

    def generate(self, *args, **kwargs):
        answer = self.submit(*args, **kwargs)
        self.run()
        return answer


class TurnClock:
    """The engine reads its clock once a turn, so with this one its timeouts are counts of turns."""

    def __init__(self, seconds_per_turn):
        self._times = itertools.count(0.0, seconds_per_turn)

    def __call__(self):
        return next(self._times)


class Overlapped:
    """A device whose steps never seem done until they are waited for, as on a busy GPU."""

    def __init__(self, device):
        self.pool = device.pool
        self.states = device.states
        self.limits = device.limits
        self.tower = device.tower
        self.copy_page = device.copy_page
        self.forward = device.forward
        self._device = device

    def sample(self, forwarded, masks=None):
        launched = self._device.sample(forwarded, masks)
        return SimpleNamespace(replayed=launched.replayed, done=lambda: False, result=launched.result)


class LocalEngine(Driver):
    def __init__(
        self,
        model,
        hardware=None,
        host_cache_size=64 * MIB,
        overlap=True,
        seconds_per_turn=None,
        tokenizer_json=None,
        team=Team,
        **settings,
    ):
        from gpu_executor.core.runner.startup import start_runtime
        from gpu_executor.core.self_check.run import run_self_check

        self.settings = EngineSettings(model=str(model), **(_DEFAULTS | settings))
        self.team = team(self.settings, print)
        with open_anonymous_file() as file:
            file.truncate(host_cache_size)
            self.host_cache = mmap.mmap(file.fileno(), 0)
            found, ranks = self.team.gather(file.fileno(), host_cache_size)
        self._host_used = 0
        self.runtime = start_runtime(self.settings, self.host_cache, hardware or found, ranks)
        checks = self.settings.wants_self_check(self.runtime.hardware.gpu)
        self.report = None
        if checks:
            self.runtime, self.report = run_self_check(self.runtime, self.host_cache)
        self.runner = self.runtime.runner
        overlap = overlap and not self.runtime.hardware.gpu
        clock = TurnClock(seconds_per_turn) if seconds_per_turn else time.monotonic
        device = self.team.lead(self.runner, self.host_cache)
        device = Overlapped(device) if overlap else device
        constraints = GrammarCompiler(tokenizer_json, self.runner.sampler.max_vocab_size)
        super().__init__(Engine(self.settings, device, clock, grammars=constraints))

    def add(self, name, folder, **options):
        """Packs a PEFT folder as the store would."""
        files = {file: Path(folder) / file for file in ("adapter_config.json", "adapter_model.safetensors")}
        with tempfile.NamedTemporaryFile() as packed:
            pack(files, self.settings.model, Path(packed.name), PackOptions(**options))
            self.add_packed(name, read_packed(packed.read()))

    def add_packed(self, name, packed):
        from gpu_executor.core.self_check.loading import device_target

        runtime = self.runtime
        target = replace(device_target(runtime), model=runtime.whole, max_rank=self.settings.max_rank)
        on_device = DeviceAdapterMaker(target, runtime.ranks.size)(packed)
        on_device.write(memoryview(self.host_cache)[self._host_used :])
        key = AdapterKey("default", hashlib.sha256(str(name).encode()).hexdigest())
        changes = (on_device.extras, on_device.experts, on_device.tower)
        self.offers[name] = protocol.Offer(key, self._host_used, on_device.size, *changes)
        self.heads[name] = TextProfile.decode(packed.profile).task_head if packed.profile else None
        self._host_used += on_device.size

    def close(self):
        """CUDA must let go of the host cache before its addresses are used again."""
        import torch

        self.team.close()
        if self.runtime.host_cache_pinned:
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(torch.frombuffer(self.host_cache, dtype=torch.uint8).data_ptr())

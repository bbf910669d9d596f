"""8 requests with an image each on 8 adapters, on a CPU in fp32, with SmolVLM-256M-Instruct.

Each adapter has random factors of rank 16 on every linear layer of the tower, the connector and the text model. Each
image is a JPEG of 1280 by 720 pixels that neither side has seen, and each answer has 64 tokens. Our side is a real
server, so its time includes gRPC, decoding and the processor. PEFT's includes the last two.

The model's own processor cuts such an image into 13 tiles. The other rows use adapters whose folders turn that off.
PEFT runs request by request with `set_adapter`. It cannot mix tower adapters in one batch, since the tower's batch
counts tiles and not requests, unless each image is one tile. It takes about 12 minutes on two cores.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import torch
from peft import PeftModel

from benchmarks.report import Row, finish, seconds
from loradock.client import Client
from loradock.model_files import ModelFiles
from testkit.clients import SMOLVLM
from testkit.images import ask, load_processor, picture
from testkit.models import load_model, make_adapter
from testkit.stack import Serve

REQUESTS, TOKENS = 8, 64
GREEDY = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
_seeds = count()


def new_chats(number: int = REQUESTS) -> list[list[dict]]:
    return [[ask(picture(next(_seeds), (1280, 720), "JPEG"), "Describe this picture.")] for _ in range(number)]


def with_one_tile(folder: Path, base: Path) -> Path:
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-small"))
    settings = json.loads((base / "preprocessor_config.json").read_text()) | {"do_image_splitting": False}
    (copy / "preprocessor_config.json").write_text(json.dumps(settings))
    shutil.copy(base / "processor_config.json", copy)
    return copy


def run_ours(client: Client, names: Sequence[str], chats: list[list[dict]]) -> list[list[int]]:
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = pool.map(lambda name, chat: client.generate(chat, adapter=name, **GREEDY), names, chats)
        return [list(answer.token_ids) for answer in answers]


@torch.inference_mode()
def run_peft(model: PeftModel, processor, chats: list[list[dict]], mixed: bool = False) -> list[list[int]]:
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    generate = partial(model.generate, do_sample=False, max_new_tokens=TOKENS, eos_token_id=None)
    names = [f"a{number}" for number in range(len(chats))]
    if mixed:
        return generate(**processor.apply_chat_template(chats, **options), adapter_names=names)[:, -TOKENS:].tolist()
    answers = []
    for name, chat in zip(names, chats, strict=True):
        model.set_adapter(name)
        answers.append(generate(**processor.apply_chat_template(chat, **options))[0, -TOKENS:].tolist())
    return answers


def longest_wait(client: Client, names: Sequence[str]) -> tuple[float, float]:
    """Returns a stream's longest pause while the requests arrive, and the time of one such request's prefill alone."""
    alone = seconds(partial(client.generate, new_chats(1)[0], adapter=names[0], max_tokens=1))
    times = []
    with ThreadPoolExecutor(1) as pool, client.stream("Once", max_tokens=4000, ignore_eos=True) as stream:
        others = None
        for _ in stream:
            times.append(time.perf_counter())
            others = others or pool.submit(run_ours, client, names, new_chats())
            if others.done():
                break
    return max(after - before for before, after in pairwise(times)), alone


def rows(folder: Path) -> Iterator[Row]:
    files = ModelFiles.open(SMOLVLM)
    base = files.weight_files()[0].parent
    tiled = [
        make_adapter(folder / f"a{n}", base, seed=n, std=0.005, target_modules="all-linear") for n in range(REQUESTS)
    ]
    small = [with_one_tile(adapter, base) for adapter in tiled]
    peft = PeftModel.from_pretrained(load_model(base), tiled[0], "a0")
    for adapter in tiled[1:]:
        peft.load_adapter(adapter, adapter.name)
    server = Serve(base, images="on", pool_size="1GiB", kv_cache_size="1GiB", host_cache_size="1GiB")
    server.env = {}
    with server, server.client() as client:
        for adapter in (*tiled, *small):
            client.upload(adapter.name, adapter)
        for what, adapters in (("one tile", small), ("13 tiles", tiled)):
            names, processor = [adapter.name for adapter in adapters], load_processor(base, adapters[0])
            run_ours(client, names, new_chats() if adapters is small else [[ask("Hello")]] * REQUESTS)  # a warm-up
            run_peft(peft, processor, [[ask("Hello")]])
            chats = new_chats()
            runs = {
                "": partial(run_ours, client, names, chats),
                "one by one": partial(run_peft, peft, processor, chats),
            }
            if adapters is small:
                runs["in one mixed batch"] = partial(run_peft, peft, processor, chats, mixed=True)
            for method, run in runs.items():
                start = time.perf_counter()
                answers = run()
                taken = time.perf_counter() - start
                if not method:
                    ours, our_answers = taken, answers
                    continue
                same = sum(map(list.__eq__, answers, our_answers))
                remark = f"{ours:.1f} against {taken:.1f} s; {same} of {REQUESTS} answers are the same"
                yield Row(
                    f"Images of {what}, against PEFT {method}", taken / ours, "times as fast", at_least=2, remark=remark
                )
        pause, alone = longest_wait(client, [adapter.name for adapter in small])
        remark = f"{pause:.2f} against {alone:.2f} s"
        yield Row(
            "A stream's longest pause, over one image's prefill", pause / alone, "times", at_most=1.5, remark=remark
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))

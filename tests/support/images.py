"""The front's reading of chats with images, for engines in the test's own process, and adapters of towers."""

import asyncio
from functools import cache, partial

from gpu_executor.front.images.reader import ImageLimits, ImageReader, ServedVision
from gpu_executor.front.service.prompts import PromptReader
from gpu_executor.front.text.base import read_base_text
from gpu_executor.front.text.sandboxes import Sandboxes
from loradock.client.prompts import input_field
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.sandbox import Sandbox
from loradock.settings import GIB, MIB
from loradock.v1 import executor_pb2 as pb
from testkit.models import make_adapter

_GEMMA4_TOWER = r".*\.linear|.*input_proj|.*patch_dense"
# Every linear layer and convolution of the tower, the text model's projections, and what each connector allows.
TARGETS = {
    "idefics3": r".*(_proj|fc\d|patch_embedding|modality_projection\.proj)",
    "qwen": r".*(_proj|qkv|\.proj|linear_fc\d)",
    "gemma3": r".*(_proj|fc\d|patch_embedding)",
    "gemma4": rf"{_GEMMA4_TOWER}|.*embedding_projection|.*language_model.*_proj",
}
CONNECTORS = {
    "idefics3": "connector",
    "qwen": "merger",
    "gemma3": "multi_modal_projector",
    "gemma4": "embedding_projection",
}


def _kind(base):
    model_type = ModelFiles.open(str(base)).config()["model_type"].replace("smolvlm", "idefics3")
    return next(kind for kind in TARGETS if model_type.startswith(kind))


def tower_adapter(folder, base, **config):
    return make_adapter(folder, base, **{"r": 4, "lora_alpha": 6, "target_modules": TARGETS[_kind(base)]} | config)


def connector_adapter(folder, base, **config):
    """A saved connector, beside factors in the text model."""
    saved = [CONNECTORS[_kind(base)]]
    return make_adapter(
        folder, base, r=4, target_modules=r".*(language|text)_model.*v_proj", modules_to_save=saved, **config
    )


@cache
def _sandboxes():
    """One process for all tests, since it takes seconds to start."""
    return Sandboxes(1, 1, partial(Sandbox, 60, 6 * GIB), stop_abandoned=False)


class ChatReader:
    def __init__(self, base, context=1024, **limits):
        files = ModelFiles.open(str(base))
        limits = {"count": 32, "size": 20 * MIB, "pixels": 10**8, "buffer_size": GIB, "workers": 1} | limits
        self.handling = read_base_text(files)
        self.images = ImageReader(ServedVision.read(files, describe(files.config()), False), ImageLimits(**limits), ())
        self.images._sandboxes = _sandboxes()
        self._prompts = PromptReader(context, None, _sandboxes(), images=self.images)

    async def read_async(self, messages, tenant="default", **fields):
        chat = pb.Chat(**input_field(messages, fields)["chat"])
        return await self._prompts.read_chat(chat, tenant, self.handling, False, True)

    def read(self, messages, **options):
        return asyncio.run(self.read_async(messages, **options))

    def submit(self, engine, messages, *arguments, **options):
        prompt = self.read(messages)
        return engine.submit(prompt.token_ids, *arguments, images=prompt.images, **options)

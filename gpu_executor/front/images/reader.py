"""Checks a chat's images, has them processed with its adapter's settings, and finds their tokens in its prompt."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_executor.front.adapters.host_cache import open_anonymous_file
from gpu_executor.front.images.prepared import ImageBuffer, PreparedImage, path_of
from gpu_executor.front.images.processing import process_image
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.sandboxes import Sandboxes
from gpu_executor.protocol import Image
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.image_settings import base_image_settings
from loradock.model.description import Model, Vision
from loradock.model_files import ModelFiles
from loradock.names import quote
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox
from loradock.serving.lanes import Lane
from loradock.settings import GIB, format_bytes
from loradock.tower_weights import tower_fingerprint, tower_tensors

_SECONDS = 60.0  # of processor time for one image, with a new sandbox's imports
_MEMORY = 6 * GIB


@dataclass(frozen=True)
class ImageLimits:
    count: int
    size: int
    pixels: int
    buffer_size: int
    workers: int
    tokens: int | None = None


@dataclass(frozen=True)
class ServedVision:
    """Describes how the base model reads images."""

    vision: Vision
    model_folder: str
    settings: dict[str, Any]
    fingerprint: str  # of its tower; empty with random weights

    @classmethod
    def read(cls, files: ModelFiles, model: Model, random_weights: bool) -> "ServedVision":
        assert model.vision is not None
        settings = base_image_settings(files, model.vision.processor)
        fingerprint = "" if random_weights else tower_fingerprint(files, tower_tensors(files, model))
        return cls(model.vision, str(files.folder.absolute()), settings, fingerprint)


class ImageReader:
    def __init__(self, served: ServedVision, limits: ImageLimits, accepted_bases: Sequence[str]) -> None:
        self.buffer = ImageBuffer(limits.buffer_size)
        self._served = served
        self._limits = limits
        self._accepted_towers = ("", served.fingerprint, *accepted_bases)
        self._hashers = Lane("hash-image", 2, max_per_tenant=1)
        new_sandbox = partial(Sandbox, _SECONDS, _MEMORY)
        self._sandboxes = Sandboxes(limits.workers, max(limits.workers - 1, 1), new_sandbox, stop_abandoned=False)

    def check(self, images: Sequence[bytes], handling: TextHandling) -> str:
        """Refuses what needs no decoding to be refused. Returns what the chat template is to write for an image."""
        limits = self._limits
        if len(images) > limits.count:
            message = f"The chat has {len(images)} images, and the limit is {limits.count} (--max-images)."
            raise InvalidArgument(message, "TOO_MANY_IMAGES")
        for number, image in enumerate(images, 1):
            if len(image) > limits.size:
                limit = f"{format_bytes(limits.size)} (--max-image-size)"
                message = f"Image {number} has {format_bytes(len(image))}, and the limit is {limit}."
                raise InvalidArgument(message, "IMAGE_TOO_LARGE")
        trained_on = handling.profile.tower_fingerprint
        if self._served.fingerprint and trained_on not in self._accepted_towers:
            raise FailedPrecondition(
                f"The adapter was uploaded for the vision tower {trained_on}, but this executor serves "
                f"{self._served.fingerprint}. Serve the weights that it was trained on, or start the executor with "
                f"--accept-base {trained_on} to run it all the same.",
                "BASE_MISMATCH",
            )
        return _text_of(self._served.vision.placeholder_id, handling)

    async def prepare(
        self, images: Sequence[bytes], tenant: str, cache_salt: str, handling: TextHandling, context: int
    ) -> list[PreparedImage]:
        """Returns the processed images, which stay open until the RPC ends. It stops once they fill the `context`."""
        settings = self._served.settings | handling.profile.image_settings
        self.buffer.charge(tenant, sum(map(len, images)))
        prepared = []
        tokens = 0
        for number, content in enumerate(images, 1):
            key = await self._hashers.start_for(tenant, _key_of, content, settings)
            name = f"{key.hex()}/{cache_salt}"
            if (image := self.buffer.find(tenant, name)) is None:
                image = await self._sandboxes.run(tenant, partial(self._process, number, content, key, settings))
            own_tokens = self._count_tokens(image, handling)
            if (limit := self._limits.tokens) and own_tokens > limit:
                message = f"Image {number} takes {own_tokens} tokens, and the limit is {limit} (--max-image-tokens)."
                raise InvalidArgument(f"{message} Make it smaller.", "IMAGE_TOO_LARGE")
            tokens += own_tokens
            if tokens >= context:
                raise InvalidArgument(
                    f"Up to image {number}, the images alone take {tokens} tokens, and the context has {context}. Send "
                    "fewer or smaller ones.",
                    "TOO_LONG",
                )
            prepared.append(self.buffer.hold(tenant, name, image))
        return prepared

    def placed(self, images: Sequence[PreparedImage], ids: list[int], handling: TextHandling) -> tuple[Image, ...]:
        """Takes the images in the prompt's order, and returns them with their positions."""
        positions = np.flatnonzero(np.array(ids) == self._served.vision.token_id)
        counts = [self._count_tokens(image, handling) for image in images]
        if len(positions) != sum(counts) or not all(counts):
            message = "The tokenizer does not give the tokens that the image processor writes for an image."
            raise FailedPrecondition(message, "BAD_TOKENIZER")
        placed = []
        for image, own in zip(images, np.split(positions, np.cumsum(counts[:-1], dtype=int)), strict=True):
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            placed.append(
                Image(image.key, image.pixels, tuple(range(run[0], run[-1] + 1) for run in runs), image.columns)
            )
        return tuple(placed)

    def close(self) -> None:
        self._sandboxes.close()
        self._hashers.close()

    def _count_tokens(self, image: PreparedImage, handling: TextHandling) -> int:
        return image.text.count(_text_of(self._served.vision.token_id, handling))

    def _process(
        self, number: int, content: bytes, key: bytes, settings: dict[str, Any], sandbox: Sandbox
    ) -> PreparedImage:
        """Runs in a thread. The file must stay open while the sandbox has its path, even if the caller has left."""
        processor = self._served.vision.processor
        arguments = (self._served.model_folder, processor.family, processor.pixels, settings, self._limits.pixels)
        file = open_anonymous_file()
        try:
            file.write(content)
            result = sandbox.call(process_image, path_of(file), *arguments)
        except LimitReached as error:
            result = {"refusal": f"cannot be processed, since that {error}", "reason": "IMAGE_TOO_LARGE"}
        except ProgramFailed as error:
            result = {"refusal": f"fails in the model's image processor: {error}", "reason": "BAD_IMAGE"}
        if "refusal" in result:
            file.close()
            raise InvalidArgument(
                f"Image {number} {quote(result['refusal'], 400)[1:-1].rstrip('.')}.", result["reason"]
            )
        return PreparedImage(key, file, result["text"], result["columns"])


def _key_of(content: bytes, settings: dict[str, Any]) -> bytes:
    return hashlib.sha256(hashlib.sha256(content).digest() + json.dumps(settings, sort_keys=True).encode()).digest()


def _text_of(token_id: int, handling: TextHandling) -> str:
    token = handling.need_tokenizer("images").added_tokens.get(token_id)
    if token is None:
        raise FailedPrecondition(f"The tokenizer lacks the token {token_id}, which stands for images.", "BAD_TOKENIZER")
    return token.content

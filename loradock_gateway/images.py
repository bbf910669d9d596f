"""Reads the image parts of the three APIs, and measures a body apart from its images."""

import re
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator
from pydantic_core import PydanticCustomError

from loradock.client.content import DATA_URL, NO_URLS
from loradock.rpc import MAX_REQUEST_BYTES
from loradock_gateway.parsing import MAX_ITEMS, Json, Shape

MAX_IMAGE_BYTES = MAX_REQUEST_BYTES * 4 // 3  # of one body, in base64
CACHE_HINTS = {"cache_control", "prompt_cache_breakpoint"}
_IMAGE_START = re.compile(rb';base64,|"data"\s{0,8}:\s{0,8}"')


def count_image_bytes(body: bytes) -> int:
    """Returns how many of a body's bytes are the data of images. Such strings cost little to parse."""
    found = 0
    end = 0
    for start in islice(_IMAGE_START.finditer(body), MAX_ITEMS):
        if start.end() > end:
            end = body.find(b'"', start.end())
            if end < 0:
                break
            found += end - start.end()
    return found


def _inline(url: str) -> str:
    if not DATA_URL.match(url):
        raise PydanticCustomError("unsupported_url", NO_URLS.rstrip("."))
    return url


def _as_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


class _ImageUrl(Shape):
    LABELS: ClassVar = {"detail", "format"}  # the model's own processor decides the resolution

    url: Annotated[str, AfterValidator(_inline)]


class ImagePart(Shape):
    """Stands for an image of a chat or of `/v1/responses`."""

    LABELS: ClassVar = CACHE_HINTS | {"detail", "uuid"}

    type: Literal["image_url", "input_image"]
    image_url: Annotated[_ImageUrl, BeforeValidator(_as_object)]

    @property
    def url(self) -> str:
        return self.image_url.url


def _only_inline(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") != "base64":
        raise PydanticCustomError("unsupported_url", "loradock fetches no URL or file. Send a source of type base64")
    return source


class _Source(Shape):
    LABELS: ClassVar = {"type", "media_type"}  # the file itself says what it is

    data: str


class ImageBlock(Shape):
    """Stands for an image of `/v1/messages`."""

    LABELS: ClassVar = {"cache_control"}

    type: Literal["image"]
    source: Annotated[_Source, BeforeValidator(_only_inline)]

    @property
    def url(self) -> str:
        return f"data:;base64,{self.source.data}"


def plain_content(parts: Sequence[Any]) -> str | list[Json]:
    """Returns texts and images as a message's content. Each part is an image, or has a `text`."""
    plain: list[Json] = []
    for are_images, run in groupby(parts, lambda part: isinstance(part, ImagePart | ImageBlock)):
        if are_images:
            plain += [{"type": "image", "url": part.url} for part in run]
        else:
            plain.append({"type": "text", "text": "\n".join(part.text for part in run)})
    return plain if any(part["type"] == "image" for part in plain) else "".join(part["text"] for part in plain)

"""Converts a message's list of texts and images into parts for an executor. It fetches no URL."""

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.rpc import MAX_REQUEST_BYTES

DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
NO_URLS = "loradock fetches no URL and opens no path on the server. Send the image as data:image/png;base64,..."


def content_part(part: Any) -> dict[str, Any]:
    """Takes a part in transformers' form or in OpenAI's."""
    match part:
        case {"type": "text", "text": text}:
            return {"text": text}
        case {"type": "image", "image": image} | {"type": "image", "url": image}:
            return {"image": _image_bytes(image)}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"image": _image_bytes(url)}
        case {"type": str(kind)} if "audio" in kind or "video" in kind:
            raise refusal(f"A part has the type {quote(kind, 40)}. loradock reads neither sound nor video.")
    raise refusal("A part of a message is {'type': 'text', 'text': TEXT} or {'type': 'image', 'image': IMAGE}.")


def has_images(prompt: Any) -> bool:
    contents = (message.get("content") for message in prompt if isinstance(message, Mapping))
    return any(part["type"] != "text" for parts in contents if isinstance(parts, list | tuple) for part in parts)


def _image_bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, os.PathLike):
        return _read(image)
    if isinstance(image, str):
        if not (start := DATA_URL.match(image)):
            raise refusal(f"{NO_URLS}, as bytes, or as a pathlib.Path.")
        try:
            return base64.b64decode(image[start.end() :] + "==")  # some encoders leave the padding out
        except (binascii.Error, ValueError) as error:
            raise refusal(f"An image's data is not base64: {error}.") from None
    if hasattr(image, "getexif"):  # Pillow's
        file = io.BytesIO()
        image.convert("RGB").save(file, "PNG", exif=image.getexif(), compress_level=1)
        return file.getvalue()
    raise refusal("An image is bytes, a pathlib.Path, a data URL or an image of Pillow.")


def _read(path: os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        raise refusal(f"Cannot read the image {quote(os.fspath(path))}: {error.strerror}.") from None


def refusal(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_REQUEST")

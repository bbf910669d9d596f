"""Which requests go to a canary. It never changes, so that each key keeps its version across an upgrade."""

import hashlib

from loradock.errors import InvalidArgument

MAX_KEY_LENGTH = 256


def check_key(key: str) -> str:
    if len(key) > MAX_KEY_LENGTH:
        raise InvalidArgument(f"canary_key has at most {MAX_KEY_LENGTH} characters, not {len(key)}.", "OUT_OF_RANGE")
    return key


def goes_to_canary(key: str, name: str, number: int, share: float) -> bool:
    """A key that is within a share is within every larger one. Each version of the name draws its keys anew."""
    hashed = hashlib.sha256(f"{name}@{number}\0{key}".encode()).digest()
    return int.from_bytes(hashed[:8]) < share * 2**64

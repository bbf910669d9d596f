"""Signs that an adapter was trained on another base than it will be served on."""

import re
from collections.abc import Iterator

from adapter_store.reading.base_model import BaseModel
from loradock.names import quote


def warnings(base_hint: str, base: BaseModel) -> Iterator[str]:
    ours = {
        name.rpartition("/")[2].lower() for name in (base.id, base.files.hub_id or base.files.folder.resolve().name)
    }
    if base_hint and not ours & {*re.split(r"[/\\]|--", base_hint.lower()), base_hint.rpartition("/")[2].lower()}:
        yield f"The adapter was trained on {quote(base_hint)}, and will be served on {quote(base.id)}."

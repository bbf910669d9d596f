"""Stores responses, and puts what a request refers to in the place of its references.

A response is three records of JSON, each with the format's `version`: the response without its output, the messages
that it answered, and its output. An item's id holds its response's id, so items need no records of their own.
"""

import json
import re
from typing import Any

from pydantic import TypeAdapter

from loradock.errors import Unavailable
from loradock.names import quote
from loradock_gateway.errors import ApiError
from loradock_gateway.parsing import Json, invalid, parsed
from loradock_gateway.responses.request import InputItem, ItemReference, ResponsesBody, with_items
from loradock_gateway.responses.store import RecordStore
from loradock_gateway.settings import GatewaySettings

FORMAT_VERSION = 2  # unlike in format 1, a message's content may be a list of texts and images
_PARTS = ("response", "messages", "output")
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_[0-9]+")
_OUTPUTS_AT_ONCE = 64  # so that references to a tenant's whole room are refused before it is all read
_ITEMS = TypeAdapter(list[InputItem])


class StoredResponses:
    """Gives access to one tenant's responses."""

    def __init__(self, store: RecordStore, tenant: str, settings: GatewaySettings) -> None:
        self._store = store
        self._tenant = tenant
        self._settings = settings

    async def save(self, response: Json, messages: list[Json]) -> None:
        """Stores the response. If that fails, the answer still goes out, and its `store` is false."""
        parts = {"response": response | {"output": []}, "messages": messages, "output": response["output"]}
        records = {
            f"{response['id']}:{part}": json.dumps({"version": FORMAT_VERSION, part: value}).encode()
            for part, value in parts.items()
        }
        if sum(map(len, records.values())) > self._settings.response_store_size:
            response["store"] = False
            return
        try:
            await self._store.put(self._tenant, records)
        except Unavailable:
            response["store"] = False

    async def retrieve(self, response_id: str) -> Json:
        parts = await self._read(response_id, 404, "response_not_found", None)
        return parts["response"] | {"output": parts["output"]}

    async def delete(self, response_id: str) -> None:
        names = _record_names(response_id)
        if not any(await self._store.get(self._tenant, names)):
            raise ApiError(404, self._not_found("response", response_id), "response_not_found")
        await self._store.delete(self._tenant, names)

    async def resolve(self, body: ResponsesBody) -> None:
        """Gives the body the previous response's messages, and replaces its references with their items."""
        if body.previous_response_id is not None:
            parts = await self._read(
                body.previous_response_id, 400, "previous_response_not_found", "previous_response_id"
            )
            body.follow(with_items(parts["messages"], _ITEMS.validate_python(parts["output"])))
        references = {index: item.id for index, item in enumerate(body.input) if isinstance(item, ItemReference)}
        if not references:
            return
        items = await self._items_beside(list(references.values()))
        for index, item_id in references.items():
            if item_id not in items:
                raise ApiError(404, self._not_found("item", item_id), "item_not_found", f"input[{index}].id")
            (body.input[index],) = _ITEMS.validate_python([items[item_id]])

    async def _items_beside(self, item_ids: list[str]) -> dict[str, Json]:
        """Returns all items of the responses that these items belong to, by id."""
        if len(set(item_ids)) < len(item_ids):
            raise invalid("input", "input refers to the same item twice.")
        names = list({f"resp_{found[1]}:output" for found in map(_ITEM_ID.fullmatch, item_ids) if found})
        records: list[bytes] = []
        for start in range(0, len(names), _OUTPUTS_AT_ONCE):
            records += filter(None, await self._store.get(self._tenant, names[start : start + _OUTPUTS_AT_ONCE]))
            if sum(map(len, records)) > self._settings.max_body_size:
                message = "The items that input refers to are larger than a body may be (--max-body-size)."
                raise invalid("input", message)
        return {item["id"]: item for record in await _opened_all(records) for item in record["output"]}

    async def _read(self, response_id: str, status: int, code: str, param: str | None) -> Json:
        records = list(filter(None, await self._store.get(self._tenant, _record_names(response_id))))
        parts = {name: value for record in await _opened_all(records) for name, value in record.items()}
        if not parts.keys() >= set(_PARTS):
            raise ApiError(status, self._not_found("response", response_id), code, param)
        return parts

    def _not_found(self, kind: str, name: str) -> str:
        settings = self._settings
        where = "" if settings.redis_url else ", and only by the gateway that made it, until that restarts"
        return (
            f"The {kind} {quote(name)} is not stored. A response is kept for {settings.response_lifetime} s after its "
            f"last use while there is room{where}. Send the history itself in input."
        )


def _record_names(response_id: str) -> list[str]:
    return [f"{response_id}:{part}" for part in _PARTS] if _RESPONSE_ID.fullmatch(response_id) else []


async def _opened_all(records: list[bytes]) -> list[Json]:
    """Opens the records as a body of their size is parsed, since a tiny request can name megabytes of them."""
    return await parsed(sum(map(len, records)), lambda: [_opened(record) for record in records])


def _opened(record: bytes) -> Any:
    fields = json.loads(record)
    if fields["version"] > FORMAT_VERSION:
        message = f"A newer gateway has stored this response, in format {fields['version']}. Upgrade this one."
        raise ApiError(503, message, "newer_format")
    return fields

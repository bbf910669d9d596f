"""Defines vLLM's routes for tokens and for loading adapters."""

from contextlib import suppress
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from loradock.errors import NotFound
from loradock.names import check_name, quote
from loradock_gateway.errors import ApiError, json_response
from loradock_gateway.messages import ChatMessage, ChatTool, TemplateOptions, plain_messages, plain_tools
from loradock_gateway.models import base_of, client_of
from loradock_gateway.parsing import Items, Shape, TokenIds, invalid

routes = APIRouter()


class TokenizeBody(TemplateOptions):
    model: str | None = None
    prompt: str | None = None
    messages: Items[ChatMessage] | None = None
    tools: Items[ChatTool] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    canary_key: str | None = None


class DetokenizeBody(Shape):
    model: str | None = None
    tokens: TokenIds
    skip_special_tokens: bool = False
    canary_key: str | None = None


class LoadBody(Shape):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None


class UnloadBody(Shape):
    LABELS: ClassVar = {"lora_int_id"}

    lora_name: str


@routes.post("/tokenize")
async def tokenize(request: Request) -> Response:
    body = await TokenizeBody.read(await request.body())
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "Give either prompt or messages.")
    found = await client_of(request).tokenize(
        plain_messages(body.messages or []) if body.prompt is None else body.prompt,
        adapter=(await base_of(request)).adapter(body.model),
        add_special_tokens=body.add_special_tokens,
        token_texts=body.return_token_strs,
        canary_key=body.canary_key,
        tools=plain_tools([tool.function for tool in body.tools]),
        **body.template_arguments(),
    )
    return json_response(
        {
            "count": len(found.token_ids),
            "max_model_len": found.max_model_len,
            "tokens": found.token_ids,
            "token_strs": found.token_texts if body.return_token_strs else None,
        }
    )


@routes.post("/detokenize")
async def detokenize(request: Request) -> Response:
    body = await DetokenizeBody.read(await request.body())
    adapter = (await base_of(request)).adapter(body.model)
    text = await client_of(request).detokenize(
        body.tokens, adapter=adapter, skip_special_tokens=body.skip_special_tokens, canary_key=body.canary_key
    )
    return json_response({"prompt": text})


@routes.post("/v1/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    body = await LoadBody.read(await _json_body(request))
    name = check_name(body.lora_name)
    # The client hands an s3:// source to the store. Any other it would open itself, on the gateway's machine.
    if not body.lora_path.startswith("s3://"):
        raise invalid(
            "lora_path",
            f"lora_path must be s3://BUCKET/PREFIX, under a prefix that the store imports from, not "
            f"{quote(body.lora_path)}. Send a folder, an archive or a hub id with `loradock upload`.",
        )
    client = client_of(request)
    base = await base_of(request)
    if base.is_named(name):
        raise invalid("lora_name", f"{quote(name)} names the base model. Choose another lora_name.")
    if body.load_inplace is False:
        with suppress(NotFound):
            await client.resolve(name, model_id=base.id)
            raise invalid(
                "lora_name", f"{quote(name)} is already loaded, or stored. Set load_inplace to add a version."
            )
    # Controllers repeat a load unasked, which must not undo a rollback.
    upload = await client.upload(name, body.lora_path, model_id=base.id, once=not body.load_inplace)
    if not upload.is_current:
        raise invalid(
            "lora_name",
            f"{quote(name)} has already been loaded from these files, as version {upload.version.version}, which has "
            "since been replaced or rolled back. Set load_inplace to make them current again.",
        )
    warnings = [f"Warning: {warning}" for warning in upload.report.warnings]
    return PlainTextResponse("\n".join([f"Success: {name} is at version {upload.version.version}.", *warnings]))


@routes.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    body = await UnloadBody.read(await _json_body(request))
    name = check_name(body.lora_name)
    client = client_of(request)
    slots = await client.unload(name)
    if slots.pinned_versions:
        return PlainTextResponse(f"Success: {name} is pinned, so only its other versions are unloaded.")
    if not slots.unloaded_versions:
        await client.get(name, model_id=(await base_of(request)).id)  # an unknown name is 404, as in vLLM
    return PlainTextResponse(f"Success: {name} is unloaded. Its versions stay stored, and a request loads it again.")


def not_served(method: str, path: str) -> str:
    """Returns the message for a route that the gateway does not have."""
    served = "POST /v1/completions, POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
    return f"{method} {quote(path)} is not supported. Of OpenAI's API, there are {served}."


async def _json_body(request: Request) -> bytes:
    """Returns a body that is declared as JSON. A web page may post other types, and these routes change things."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "Send the header Content-Type: application/json.", "unsupported_media_type")
    return await request.body()

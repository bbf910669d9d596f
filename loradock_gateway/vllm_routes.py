"""Defines vLLM's routes for tokens, adapters and the prefix cache, and gathers its other routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, ClassVar

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from loradock.client import Upload
from loradock.errors import FailedPrecondition, NotFound
from loradock.names import check_name, quote
from loradock_gateway import pausing, vllm_status
from loradock_gateway.errors import ApiError, json_response
from loradock_gateway.folders import MAX_FOLDER_BYTES
from loradock_gateway.messages import ChatMessage, ChatTool, TemplateOptions, plain_messages, plain_tools
from loradock_gateway.models import adapter_of, base_of, client_of, uploading_tenant
from loradock_gateway.parsing import Items, Shape, TokenIds, invalid

_MAX_PATH_LENGTH = 1024  # that of an S3 key

routes = APIRouter()
routes.include_router(pausing.routes)
routes.include_router(vllm_status.routes)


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
    NEUTRAL: ClassVar = {"is_3d_lora_weight": [False]}

    lora_name: str
    lora_path: Annotated[str, Field(max_length=_MAX_PATH_LENGTH)]
    load_inplace: bool = False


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
        adapter=await adapter_of(request, body.model),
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
    adapter = await adapter_of(request, body.model)
    text = await client_of(request).detokenize(
        body.tokens, adapter=adapter, skip_special_tokens=body.skip_special_tokens, canary_key=body.canary_key
    )
    return json_response({"prompt": text})


@routes.post("/v1/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    body = await LoadBody.read(await _json_body(request))
    name = check_name(body.lora_name)
    base = await base_of(request)
    if base.is_named(name):
        raise invalid("lora_name", f"{quote(name)} names the base model. Choose another lora_name.")
    try:
        upload = await _upload(request, body, base.id)
    except NotFound as error:  # TRL takes a 404 to mean that loading is switched off
        raise invalid("lora_path", error.message) from error
    except FailedPrecondition as error:
        if error.reason != "UNEXPECTED_VERSION":
            raise
        advice = "Set load_inplace to add a version, or unload or delete the name first."
        raise invalid("lora_name", f"{quote(name)} is already loaded, or stored. {advice}") from error
    if not upload.is_current:
        raise invalid(
            "lora_name",
            f"{quote(name)} has already been loaded from these files, as version {upload.version.version}, which has "
            "since been replaced or rolled back. Set load_inplace to make them current again.",
        )
    request.app.state.listing.note_load(upload.version, body.lora_path)
    warnings = [f"Warning: {warning}" for warning in upload.report.warnings]
    return PlainTextResponse("\n".join([f"Success: {name} is at version {upload.version.version}.", *warnings]))


@routes.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    body = await UnloadBody.read(await _json_body(request))
    name = check_name(body.lora_name)
    client = client_of(request)
    slots = await client.unload(name)
    try:
        request.app.state.listing.note_unload((await client.get(name, model_id=(await base_of(request)).id)).current)
    except NotFound:
        if not slots.unloaded_versions:  # an unknown name is 404, as in vLLM
            raise
    if slots.pinned_versions:
        return PlainTextResponse(f"Success: {name} is pinned, so only its other versions are unloaded.")
    return PlainTextResponse(f"Success: {name} is unloaded. Its versions stay stored, and a request loads it again.")


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    await client_of(request).reset_prefix_cache()
    return json_response({"success": True})


@routes.post("/v1/responses/render", include_in_schema=False)
async def render() -> Response:
    raise HTTPException(404)  # the path of a stored response matches it too, which would make it a 405


async def _upload(request: Request, body: LoadBody, model_id: str) -> Upload:
    async with _source(request, body.lora_path) as (source, labels):
        return await client_of(request).upload(
            body.lora_name,
            source,
            model_id=model_id,
            labels=labels,
            max_expanded_size=MAX_FOLDER_BYTES,
            expected_version=None if body.load_inplace else await _replaceable(request, body.lora_name, model_id),
            # Controllers repeat a load unasked and on other pods. That must succeed, and must not undo a rollback.
            once=not body.load_inplace,
        )


async def _replaceable(request: Request, name: str, model_id: str) -> int:
    """Returns the version that a plain load may replace, or 0. As in vLLM, it never replaces one that is listed."""
    with suppress(NotFound):
        current = await client_of(request).resolve(name, model_id=model_id)
        if not request.app.state.listing.has(current):
            return current.version
    return 0


@asynccontextmanager
async def _source(request: Request, path: str) -> AsyncIterator[tuple[str | Path, dict[str, str]]]:
    """Yields what to upload, and the labels for it."""
    # The client hands an s3:// source to the store. Any other it would open itself, on the gateway's machine.
    if path.startswith("s3://"):
        yield path, {}
        return
    tenant = await uploading_tenant(request)
    folder = request.app.state.load_root.locate(path, tenant)
    async with request.app.state.load_root.copy(folder, tenant) as copy:
        yield copy, folder.labels()


async def _json_body(request: Request) -> bytes:
    """Returns a body that is declared as JSON. A web page may post other types, and these routes change things."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "Send the header Content-Type: application/json.", "unsupported_media_type")
    return await request.body()

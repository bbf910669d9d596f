"""Assembles the gateway. Each of its routes is made of calls of the gRPC client, with the caller's own key."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from loradock.client import AsyncClient
from loradock.errors import LoradockError, Unavailable
from loradock.names import REQUEST_ID_METADATA
from loradock_gateway import models, vllm_routes
from loradock_gateway.answers import respond
from loradock_gateway.anthropic import routes as anthropic_routes
from loradock_gateway.decisions import routes as decisions_routes
from loradock_gateway.errors import ApiError, api_error, json_response
from loradock_gateway.folders import LoadRoot
from loradock_gateway.gate import Gate, KeylessRules
from loradock_gateway.guard import Guard
from loradock_gateway.listing import Listing
from loradock_gateway.models import BaseCache
from loradock_gateway.pausing import Pauses
from loradock_gateway.replies import ChatReply, CompletionReply, Reply
from loradock_gateway.request_log import RequestLog
from loradock_gateway.requests import ChatBody, ChoicesBody, CompletionBody
from loradock_gateway.responses import routes as responses_routes
from loradock_gateway.responses.store import open_store
from loradock_gateway.scoring import routes as scoring_routes
from loradock_gateway.settings import GatewaySettings
from loradock_gateway.tenants import CheckedTenants
from loradock_gateway.unserved import not_served

_routes = APIRouter()


def make_app(client: AsyncClient, settings: GatewaySettings) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys([ApiError, LoradockError, HTTPException], _refuse))
    app.state.client = client
    app.state.settings = settings
    app.state.tenants = CheckedTenants()
    app.state.base = BaseCache(settings.served_model_name)
    app.state.listing = Listing(lists_stored=settings.list_adapters == "stored")
    app.state.load_root = LoadRoot(settings.load_root)
    app.state.pauses = Pauses(settings.max_pause)
    app.state.responses = open_store(settings)  # whoever runs the app closes it
    app.include_router(_routes)
    app.include_router(responses_routes.routes)
    app.include_router(anthropic_routes.routes)
    app.include_router(scoring_routes.routes)
    app.include_router(decisions_routes.routes)
    app.include_router(models.routes)
    app.include_router(vllm_routes.routes)
    app.add_middleware(Guard, settings)
    entry = KeylessRules.of(settings)
    if entry.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(entry.origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_METADATA],
        )
    app.add_middleware(RequestLog)
    app.add_middleware(Gate, entry)  # the outermost, so that every call for a request has its mark
    return app


@_routes.post("/v1/completions")
async def completions(request: Request) -> Response:
    body = await CompletionBody.read(await request.body())
    return await _answer(request, body, CompletionReply(body))


@_routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    body = await ChatBody.read(await request.body())
    return await _answer(request, body, ChatReply(body))


@_routes.get("/health")
async def health(request: Request) -> Response:
    if not await request.app.state.client.ready():
        raise Unavailable("The executor is starting or draining.")
    return json_response({"status": "ok"})


async def _answer(request: Request, body: ChoicesBody, reply: Reply) -> Response:
    body.logprobs_mode = body.logprobs_mode or request.app.state.settings.logprobs_mode
    return await respond(request, body, reply)


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        message = not_served(request.method, request.url.path)
        return ApiError(error.status_code, message, "unknown_url").response()
    return (api_error(error, request.scope) if isinstance(error, LoradockError) else error).response()

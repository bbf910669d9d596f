"""Lists the routes and request fields of vLLM 0.36 that loradock does not serve. A test holds docs/vllm.md to it."""

import re
from typing import Any

from loradock.names import quote

# By the reason that a caller is given.
ROUTES = {
    "It reads no sound.": "/v1/audio/transcriptions /v1/audio/translations /v1/realtime",
    "Use /reset_prefix_cache, which also hides the tower's cached outputs.": "/reset_mm_cache /reset_encoder_cache",
    "Use /v1/embeddings.": "/v2/embed",
    "Use /v1/decisions.": "/generative_scoring /v1/systemone",
    "The base model's weights never change. Train a LoRA adapter, and send it to /v1/load_lora_adapter.": """
        /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update /start_draft_weight_update
        /update_weights /finish_weight_update /update_weight_version /weight_info /weight_checker /get_world_size""",
    "Tenants share the engine, so no caller controls it.": """
        /sleep /wake_up /is_sleeping /release_kv_cache_memory /collective_rpc /start_profile /stop_profile
        /checkpoint/prepare /checkpoint/restore /checkpoint/status /scale_elastic_ep /is_scaling_elastic_ep
        /v1/fault_tolerance/apply /v1/fault_tolerance/status""",
    "Use /v1/completions or /v1/chat/completions.": """
        /inference/v1/generate /v1/chat/completions/batch /invocations /cohere/v2/chat""",
    "Use /tokenize and /detokenize.": """
        /v1/completions/render /v1/completions/derender /v1/chat/completions/render /v1/chat/completions/derender
        /v1/responses/render /v1/messages/render /cohere/v2/chat/render /inference/v1/render_fingerprint
        /tokenizer_info""",
    "Close a request's connection to cancel it.": "/abort_requests /v1/responses/ID/cancel",
    "Use /health and /metrics.": "/ping /ready /readyz /health_generate /load /kv_event_sources",
    "The routes are described in docs/reference/requests.md.": "/docs /openapi.json",
}

# Of completions and chats, each with the values that ask for nothing. Null never asks for anything.
FIELDS: dict[str, list[Any]] = {
    "use_beam_search": [False],
    "length_penalty": [1],
    "watermarking": [False],
    "spaces_between_special_tokens": [True],
    "truncation_side": ["left"],
    "logprob_token_ids": [[]],
    "repetition_detection": [],
    "thinking_token_budget": [],
    "stream_interval": [1],
    "suffix": [""],
    "prompt_embeds": [],
    "documents": [],
    "chat_template": [],
    "include_reasoning": [True],
    "return_prompt_text": [False],
    "return_token_offsets": [False],
    "return_weight_versions": [False],
    "routed_experts_prompt_start": [0],
    "return_mm_kwargs": [False],
    "mm_payload": ["tensors"],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "kv_transfer_params": [],
    "ec_transfer_params": [],
    "vllm_xargs": [{}],
}

# Of the routes that embed, classify and score, in the same form.
POOLING_FIELDS: dict[str, list[Any]] = {
    "padding": ["do_not_pad"],
    "truncation_side": ["right"],
    "max_tokens_per_query": [0],
    "max_tokens_per_doc": [0],
    "chat_template": [],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
}

_REASONS = {path: reason for reason, paths in ROUTES.items() for path in paths.split()}


def not_served(method: str, path: str) -> str:
    """Returns the message for a route that the gateway does not have."""
    if reason := _REASONS.get(re.sub(r"^/v1/responses/[^/]+/", "/v1/responses/ID/", path)):
        return f"{method} {quote(path)} is a route of vLLM that is not supported by loradock. {reason}"
    served = "POST /v1/completions, /v1/chat/completions, /v1/responses, /v1/embeddings and /v1/decisions"
    return f"{method} {quote(path)} is not supported. Of OpenAI's API, there are {served}, and GET /v1/models."

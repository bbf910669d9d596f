"""Defines what an executor is started with: the engine's settings, the front's, and the way to the store."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from gpu_executor.settings import EngineSettings
from loradock.settings import GIB, MIB, Bytes, setting

ResponseFormatName = Literal[
    "auto", "hermes", "qwen_xml", "llama", "mistral", "mistral_list", "granite", "harmony", "gemma4", "phi"
]


@dataclass(frozen=True, kw_only=True)
class ExecutorSettings(EngineSettings):
    model_id: str | None = setting("The base model's id in the store. Default: its hub id or folder name.", None)
    executor_id: str | None = setting("This executor's name in Redis and in status. Default: HOSTNAME:PORT.", None)
    redis_url: str | None = setting("Keep recency and the fleet's status here, as in redis://HOST:6379/0.", None)
    host_cache_size: Bytes = setting("Shared host memory for adapters.", Bytes(4 * GIB), minimum=4096)
    max_queue: int = setting("Requests that may be open beyond --max-batch; n samples count as n.", 1024, minimum=0)
    max_tenant_requests: int | None = setting(
        "Requests that one tenant may have open; n samples count as n. Default: no limit of its own.", None, minimum=1
    )
    max_prompt_size: Bytes | None = setting(
        "The longest text to tokenise. Default: 32 bytes for each token of the context.", None, minimum=1
    )
    max_images: int = setting("Images in one chat.", 32, minimum=1, maximum=1024)
    max_image_size: Bytes = setting("The largest image file.", Bytes(20 * MIB), minimum=1)
    max_image_pixels: int = setting("An image's width times its height.", 64_000_000, minimum=1)
    image_buffer_size: Bytes = setting(
        "Host memory for the processed images of open requests.", Bytes(4 * GIB), minimum=1
    )
    image_workers: int = setting("Processes that decode images. They start when needed.", 4, minimum=1, maximum=64)
    exact_tokenizer: bool = setting(
        "Follow the base's tokenizer.json, also where transformers replaces its rules.", False
    )
    chat_template: Path | None = setting("A Jinja file with the chat template, for a base that has none.", None)
    ignore: tuple[str, ...] = setting(
        "Serve the base although this FILE or FILE:KEY of its folder is not applied. Repeatable.", ()
    )
    response_format: ResponseFormatName = setting(
        "How the model writes tool calls, where its chat template shows no known way.", "auto"
    )
    accept_base: tuple[str, ...] = setting(
        "Also serve adapters that were uploaded for the base with this fingerprint. Repeatable.", ()
    )
    max_backlog: int = setting("Tokens of a sample that may wait for a slow reader.", 4096, minimum=1)
    max_pulls: int = setting("Adapters pulled from the store at once.", 4, minimum=1, maximum=64)
    pull_timeout: float = setting("Seconds that one attempt to pull an adapter may take.", 300.0, minimum=0.1)
    max_stale: float = setting(
        "Seconds for which a name's last known version serves while the store is unreachable.", 86400.0, minimum=0
    )
    store_timeout: float = setting(
        "Seconds to wait for a slow store. One that answers nothing for this long is unreachable.", 10.0, minimum=0.1
    )
    usage_interval: float = setting("Seconds between reports of usage to the store.", 5.0, minimum=0.1)
    spill_size: Bytes = setting(
        "Disk for adapters that are in use and do not fit the host cache. 0 turns it off.", Bytes(32 * GIB), minimum=0
    )
    spill_dir: Path | None = setting(
        "The folder for adapters that spill from the host cache. It must be on a disk. Default: the system's temporary "
        "folder.",
        None,
    )

    def engine_settings(self) -> EngineSettings:
        return EngineSettings(**{field.name: getattr(self, field.name) for field in fields(EngineSettings)})


@dataclass(frozen=True, kw_only=True)
class RemoteStoreSettings:
    """Says how to reach the store. `executor` takes these as flags; `serve` gets them from `Server.open_local`."""

    store_address: str = setting("The adapter store, as HOST:PORT.")
    store_api_key: str | None = setting(
        "A key with the executor role, where the store has keys. Default: --api-key, unless there is a keys file.", None
    )
    store_tls: bool = setting("Reach the store over TLS, trusting the system's authorities.", False)
    store_tls_ca: Path | None = setting("Reach the store over TLS, trusting this authority (PEM).", None)
    store_tls_cert: Path | None = setting("The client certificate for a store that requires one (PEM).", None)
    store_tls_key: Path | None = setting("That certificate's private key (PEM).", None)

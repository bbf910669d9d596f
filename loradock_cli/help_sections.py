"""Arranges the flags in each command's `--help`: the ones that most people set first, then the rest by subject."""

from collections.abc import Iterable
from dataclasses import fields

import click

from loradock_cli.flags import flag_of
from loradock_gateway.settings import GatewaySettings

_COMMON_FLAGS = {
    "serve": """--model --host --port --http-port --api-key --keys-file --data-dir --s3-url --max-model-len --max-slots
        --max-batch --quantization""",
    "executor": """--model --store-address --host --port --http-port --api-key --keys-file --redis-url --max-model-len
        --max-slots --max-batch --quantization""",
    "store": "--model --host --port --api-key --keys-file --data-dir --s3-url --s3-endpoint",
    "gateway": "--address --store-address --host --port --api-key --served-model-name --allow-origin",
    "check": "--model --json",
    "tune": "--model --time-limit --json",
}

# A command shows the sections in which it has flags. A flag that is common for a command is not repeated here.
_SECTIONS = {
    "Base model": """--model-id --device --dtype --quantization --max-model-len --accept-base --ignore
        --random-weights""",
    "Prompts and tool calls": "--chat-template --response-format --exact-tokenizer",
    "Images": """--images --max-images --max-image-size --max-image-pixels --image-cache-size --image-buffer-size
        --image-workers --max-image-tokens""",
    "Device memory and KV cache": "--gpu-memory-fraction --pool-size --kv-cache-size --kv-cache-dtype --prefix-cache "
    "--state-cache-size",
    "Adapter slots and caches": """--max-slots --max-rank --max-added-tokens --eviction --slot-wait --slot-drain
        --host-cache-size --spill-size --spill-dir""",
    "Batching and request limits": """--max-batch --max-step-tokens --speculation --max-queue --max-tenant-requests
        --max-prompt-size --max-backlog""",
    "Kernels": "--kernels --cuda-graphs --self-check --tuning-dir",
    "Several GPUs": "--tensor-parallel --local-ranks --rendezvous --join-timeout",
    "Storage": """--s3-endpoint --s3-create-bucket --s3-timeout --import-prefix --max-versions --max-tenant-bytes
        --staging-size --min-free-disk --usage-days --commit-deadline""",
    "Upload and download limits": """--max-uploads --max-upload-size --max-upload-rank --max-header-size --max-tensors
        --regex-timeout --max-client-pulls --transfer-timeout""",
    "Calls from the executor to the store": """--store-api-key --store-tls --store-tls-ca --store-tls-cert
        --store-tls-key --store-timeout --max-stale --max-pulls --pull-timeout --usage-interval""",
    "TLS to the server": "--tls --tls-ca --tls-client-cert --tls-client-key",
    "Security": "--keys-file --allow-anonymous --tls-cert --tls-key --tls-client-ca",
    "Monitoring and shutdown": """--metrics-port --log-level --log-format --redis-url --executor-id --step-timeout
        --drain-delay --grace""",
}

_PLACED = " ".join(_SECTIONS.values()).split()
# A new setting of the gateway needs no entry above.
_HTTP_FLAGS = " ".join(flag for field in fields(GatewaySettings) if (flag := flag_of(field.name)) not in _PLACED)

_CONNECTION_FLAGS = "--address --store-address --api-key --tls --tls-ca --tls-client-cert --tls-client-key"


class ServerCommand(click.Command):
    """A command that takes a server's settings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        remaining = _by_flag(self.get_params(ctx))
        sections = {"Common options": _COMMON_FLAGS[str(self.name)], "OpenAI API": _HTTP_FLAGS, **_SECTIONS}
        for title, flags in sections.items():
            _write_section(ctx, formatter, title, _take(remaining, flags))
        _write_section(ctx, formatter, "Other options", remaining.values())
        formatter.write_paragraph()
        formatter.write_text("Each setting is also an environment variable: --some-flag is LORADOCK_SOME_FLAG.")


class ClientCommand(click.Command):
    """A command that calls a running server."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        remaining = _by_flag(self.get_params(ctx))
        connection = _take(remaining, _CONNECTION_FLAGS)
        _write_section(ctx, formatter, "Options", remaining.values())
        _write_section(ctx, formatter, "Connection (also as variables, such as LORADOCK_ADDRESS)", connection)


def _by_flag(parameters: Iterable[click.Parameter]) -> dict[str, click.Parameter]:
    return {parameter.opts[0]: parameter for parameter in parameters if isinstance(parameter, click.Option)}


def _take(remaining: dict[str, click.Parameter], flags: str) -> list[click.Parameter]:
    return [remaining.pop(flag) for flag in flags.split() if flag in remaining]


def _write_section(
    ctx: click.Context, formatter: click.HelpFormatter, title: str, parameters: Iterable[click.Parameter]
) -> None:
    if rows := [row for parameter in parameters if (row := parameter.get_help_record(ctx))]:
        with formatter.section(title):
            formatter.write_dl(rows)

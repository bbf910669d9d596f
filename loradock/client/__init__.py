"""The Python client, blocking and asyncio. Failures are raised as the classes of `loradock.errors`."""

from loradock.client.aio import AsyncClient
from loradock.client.blocking import Client
from loradock.client.calls import Message
from loradock.client.results import (
    Adapter,
    AdapterPage,
    AdapterVersion,
    Candidate,
    Choice,
    ExecutorStatus,
    Garbage,
    Generation,
    Prompt,
    SlotStatus,
    Status,
    Tokenized,
    ToolCall,
    Upload,
    UploadReport,
    Usage,
)
from loradock.client.streams import AsyncStream, Stream
from loradock.rpc import ChannelSecurity

__all__ = [
    "Adapter",
    "AdapterPage",
    "AdapterVersion",
    "AsyncClient",
    "AsyncStream",
    "Candidate",
    "ChannelSecurity",
    "Choice",
    "Client",
    "ExecutorStatus",
    "Garbage",
    "Generation",
    "Message",
    "Prompt",
    "SlotStatus",
    "Status",
    "Stream",
    "Tokenized",
    "ToolCall",
    "Upload",
    "UploadReport",
    "Usage",
]

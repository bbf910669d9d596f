"""The Python client, blocking and asyncio. Failures are raised as the classes of `loradock.errors`."""

from loradock.client.aio import AsyncClient
from loradock.client.blocking import Client
from loradock.client.calls import Message
from loradock.client.comparing import Comparison, Difference
from loradock.client.folders import FolderUpload
from loradock.client.results import (
    Adapter,
    AdapterPage,
    AdapterVersion,
    Canary,
    Candidate,
    Choice,
    ExecutorStatus,
    Export,
    Garbage,
    Generation,
    Original,
    OriginalFile,
    Prompt,
    ReleaseEvent,
    ReplacedKernel,
    SlotStatus,
    Status,
    Tokenized,
    ToolCall,
    Unloaded,
    Upload,
    UploadReport,
    Usage,
    UsageRecord,
    UsageReport,
)
from loradock.client.streams import AsyncStream, Stream
from loradock.rpc import ChannelSecurity

__all__ = [
    "Adapter",
    "AdapterPage",
    "AdapterVersion",
    "AsyncClient",
    "AsyncStream",
    "Canary",
    "Candidate",
    "ChannelSecurity",
    "Choice",
    "Client",
    "Comparison",
    "Difference",
    "ExecutorStatus",
    "Export",
    "FolderUpload",
    "Garbage",
    "Generation",
    "Message",
    "Original",
    "OriginalFile",
    "Prompt",
    "ReleaseEvent",
    "ReplacedKernel",
    "SlotStatus",
    "Status",
    "Stream",
    "Tokenized",
    "ToolCall",
    "Unloaded",
    "Upload",
    "UploadReport",
    "Usage",
    "UsageRecord",
    "UsageReport",
]

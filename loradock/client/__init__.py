"""The Python client, blocking and asyncio. Failures are raised as the classes of `loradock.errors`.

Each method is written once, in a `*_methods.py` file, where it builds its request and names its RPC and its result.
`transport.py` sends the call, and `clients.py` joins the two into `Client` and `AsyncClient`.
"""

from loradock.client.calls import Message
from loradock.client.clients import AsyncClient, Client
from loradock.client.comparing import Comparison, Difference
from loradock.client.folders import FolderUpload
from loradock.client.results import (
    Adapter,
    AdapterPage,
    AdapterVersion,
    AsyncStream,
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
    Stream,
    Tokenized,
    ToolCall,
    ToolCallDelta,
    Unloaded,
    Upload,
    UploadReport,
    Usage,
    UsageRecord,
    UsageReport,
    WaitingAdapter,
)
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
    "ToolCallDelta",
    "Unloaded",
    "Upload",
    "UploadReport",
    "Usage",
    "UsageRecord",
    "UsageReport",
    "WaitingAdapter",
]

"""A client for the Anyshard inference server.

with anyshard.Client("127.0.0.1:50051") as client:
    print(client.chat([{"role": "user", "content": "Hello"}]).text)
"""

from anyshard._async import AsyncClient, AsyncStream
from anyshard._completion import Completion, ToolCall
from anyshard._errors import (
    AbortedError,
    AnyshardError,
    AuthenticationError,
    CancelledError,
    DeadlineError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from anyshard._requests import Chat, EmbedParams, Message, Params, Prompt
from anyshard._sync import Client, Stream
from anyshard._tls import Tls
from anyshard.v1.admin_pb2 import AdapterStatus, ClusterStatus
from anyshard.v1.inference_pb2 import ModelInfo, ScoredToken, Usage

__all__ = [
    "AbortedError",
    "AdapterStatus",
    "AnyshardError",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "CancelledError",
    "Chat",
    "Client",
    "ClusterStatus",
    "Completion",
    "DeadlineError",
    "EmbedParams",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "OverloadedError",
    "Params",
    "Prompt",
    "ScoredToken",
    "Stream",
    "Tls",
    "ToolCall",
    "UnavailableError",
    "Usage",
]

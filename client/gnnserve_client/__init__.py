"""The Python SDK for gnnserve.

with Client("127.0.0.1:50051") as client:
    print(client.predict([7, 3]).outputs)
"""

from gnnserve_client._clients import AsyncClient, Client
from gnnserve_client._description import Attribute, Description, EdgeType, Limits, NodeType
from gnnserve_client._errors import (
    AuthError,
    DeadlineExceededError,
    GnnServeError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownNodeError,
)
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._security import Tls
from gnnserve_client._timing import Latency, Timing

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Attribute",
    "AuthError",
    "Client",
    "DeadlineExceededError",
    "Description",
    "EdgeType",
    "GnnServeError",
    "InvalidRequestError",
    "Latency",
    "Limits",
    "NodeType",
    "OutputSpec",
    "OverloadedError",
    "Prediction",
    "Timing",
    "Tls",
    "UnavailableError",
    "UnknownNodeError",
]

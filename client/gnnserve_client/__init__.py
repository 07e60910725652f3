"""This package is the Python SDK for gnnserve.

For example, this prints the model's outputs for the nodes with ids 7 and 3:

    with Client("127.0.0.1:50051") as client:
        print(client.predict([7, 3]).outputs)
"""

from gnnserve_client._async_client import AsyncClient
from gnnserve_client._change import Change
from gnnserve_client._client import Client
from gnnserve_client._comparison import Comparison, Move
from gnnserve_client._description import (
    Attribute,
    Description,
    EdgeType,
    Limits,
    LinkType,
    NodeType,
)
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
from gnnserve_client._queries import Links, Nodes
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client._security import Tls
from gnnserve_client._seeing import Edge, EdgeEffect, Edges, Explanation, FeatureEffect, NodeRecords
from gnnserve_client._timing import Latency, Timing

__version__ = "0.2.0"

__all__ = [
    "AsyncClient",
    "Attribute",
    "AuthError",
    "Change",
    "Client",
    "Comparison",
    "DeadlineExceededError",
    "Description",
    "Edge",
    "EdgeEffect",
    "EdgeType",
    "Edges",
    "Explanation",
    "FeatureEffect",
    "GnnServeError",
    "InvalidRequestError",
    "Latency",
    "Limits",
    "LinkScores",
    "LinkType",
    "Links",
    "Move",
    "NodeRecords",
    "NodeType",
    "Nodes",
    "OutputSpec",
    "OverloadedError",
    "Prediction",
    "Timing",
    "Tls",
    "TopLinks",
    "UnavailableError",
    "UnknownNodeError",
]

"""The Open Inference Protocol (KServe v2), as an adapter in front of `Predict`."""

from gnnserve.frontend.kserve.adapter import (
    model_infer,
    model_metadata,
    model_ready,
    server_live,
    server_metadata,
    server_ready,
)

SERVICE = "inference.GRPCInferenceService"

__all__ = [
    "SERVICE",
    "model_infer",
    "model_metadata",
    "model_ready",
    "server_live",
    "server_metadata",
    "server_ready",
]

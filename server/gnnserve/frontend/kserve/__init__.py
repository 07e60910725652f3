"""This package serves the Open Inference Protocol (KServe v2), by translating it to `Predict`."""

SERVICE = "inference.GRPCInferenceService"

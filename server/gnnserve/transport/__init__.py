"""gRPC and the metrics endpoint. Protobuf types go no further in than this package."""

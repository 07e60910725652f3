"""This package turns gRPC's bytes into messages for the service, and errors into statuses."""

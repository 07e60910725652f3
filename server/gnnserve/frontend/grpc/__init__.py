"""The gRPC front end: it turns bytes into messages for the service, and errors into statuses."""

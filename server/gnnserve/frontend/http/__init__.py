"""This package serves HTTP: the service as JSON, KServe's REST protocol, and the console."""

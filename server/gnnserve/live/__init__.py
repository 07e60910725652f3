"""This package is the write path: the live graph, its version lock, and its background tasks."""

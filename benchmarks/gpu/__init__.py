"""This package checks and times gnnserve on a GPU. It needs only gnnserve's own dependencies."""

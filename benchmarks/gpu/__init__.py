"""Checks and measures gnnserve on a GPU, with only the package's own dependencies."""

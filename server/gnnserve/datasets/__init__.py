"""This package builds a PyG graph from a user's files, which are tables or a saved graph."""

"""Makes a PyG graph from users' files: tables, or a graph that was saved."""

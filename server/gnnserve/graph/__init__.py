"""The graph: ids, the store, and extracting neighbourhoods from it."""

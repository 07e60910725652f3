"""This package holds the graph: its ids, store, overlays, features, views and changes."""

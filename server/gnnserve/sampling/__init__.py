"""This package finds the part of the graph that some nodes depend on, or that a change affects."""

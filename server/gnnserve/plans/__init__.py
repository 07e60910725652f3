"""This package holds the three ways to compute outputs, and decides where arrays are kept."""

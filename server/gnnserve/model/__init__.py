"""This package builds the user's model, binds its inputs, runs it and hooks its layers."""

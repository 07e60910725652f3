"""Turns a user's model and data into a bundle. Nothing that serves imports this package."""

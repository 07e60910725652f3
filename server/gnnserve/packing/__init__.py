"""This package turns a user's model and data into a bundle. The serving code never imports it."""

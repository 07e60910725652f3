"""This package finds which plan is exact for a model, and which changes the model accepts."""

"""Finds out at start-up which plan is exact for a model, and which changes it can take."""

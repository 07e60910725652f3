"""The ways to compute answers, and the probe that finds which are exact for a model."""

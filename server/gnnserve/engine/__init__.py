"""This package is the read path: the output cache, the scheduler and the model's thread."""

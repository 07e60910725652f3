"""The read path: the output cache, the scheduler, and the thread that runs the model."""

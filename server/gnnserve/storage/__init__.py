"""What is kept on disk: bundles, and the user's checkpoints."""

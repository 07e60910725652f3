"""Answers calls: the answer table, admission, batching, and the one thread that computes."""

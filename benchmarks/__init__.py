"""These benchmarks compare gnnserve with other ways to serve a model, which are its *peers*.

All of them run the same workload. docs/benchmarks.md gives the method.
"""

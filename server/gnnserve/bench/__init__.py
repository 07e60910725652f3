"""The load generator behind `gnnserve bench` and `make bench`. It needs no torch."""
